"""Reads and writes a durations file, which is pytest-split's: {test id: seconds} in JSON."""

from __future__ import annotations

import json
import os
from pathlib import Path

from muster.core.console.text import one_line
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text, write_atomically
from muster.model.result import is_finite

_MAX_BYTES = 64 << 20
_MAX_SECONDS = 1e9
_ADVICE = "Repair it, or delete it: `muster record` writes a new one from a run's results"


def is_duration(value: object) -> bool:
    return is_finite(value) and 0 <= value < _MAX_SECONDS


class Durations:
    """One durations file. One that is absent or empty has no entries. Raises BadInput for one that is malformed."""

    def __init__(self, root: Path, file: str) -> None:
        self.file, self._path = file, Path(os.path.realpath(root / file))
        if not self._path.is_relative_to(root.resolve()):
            raise self._refusal("is a link that leads out of the repository")
        self.exists = os.path.lexists(self._path)
        self.seconds = self._parse(read_text(root, file, _MAX_BYTES) if self.exists else "")

    def write(self) -> None:
        try:
            write_atomically(self._path, json.dumps(self.seconds, indent=4, sort_keys=True) + "\n")
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from error

    def _parse(self, text: str) -> dict[str, float]:
        try:
            stored = json.loads(text) if text.strip() else {}
        except json.JSONDecodeError as error:
            raise self._refusal(f"is not JSON ({error.msg}). {_ADVICE}", error.lineno) from error
        except (ValueError, RecursionError) as error:
            raise self._refusal(f"is not JSON ({error}). {_ADVICE}") from error
        # Early releases of pytest-split wrote a list of pairs.
        if isinstance(stored, list) and all(
            isinstance(e, list) and len(e) == 2 and isinstance(e[0], str) for e in stored
        ):
            stored = dict(stored)
        if not isinstance(stored, dict):
            raise self._refusal(f'is not of the form {{"TEST": SECONDS}}. {_ADVICE}')
        for test, seconds in stored.items():
            if not is_duration(seconds):
                raise self._refusal(f"has no number of seconds for `{one_line(test)}`. {_ADVICE}")
        return stored

    def _refusal(self, message: str, line: int | None = None) -> BadInput:
        return BadInput(Problem(message, Place(self.file, line)))
