"""Reads and writes a baselines file, which is {cell: {metric: number}} in JSON, sorted, with a number on each line."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text, write_atomically
from muster.model.result import is_finite

_MAX_BYTES = 16 << 20


class Baselines:
    """One baselines file. One that is absent or empty has no entries. Raises BadInput for one that is malformed."""

    def __init__(self, root: Path, file: str) -> None:
        self.file, self._path = file, Path(os.path.realpath(root / file))
        if not self._path.is_relative_to(root.resolve()):
            raise self._refusal("is a link that leads out of the repository")
        self.exists = os.path.lexists(self._path)
        text = read_text(root, file, _MAX_BYTES) if self.exists else ""
        try:
            self._cells = json.loads(text, object_pairs_hook=self._without_repeats) if text.strip() else {}
        except json.JSONDecodeError as error:
            raise self._refusal(f"is not JSON ({error.msg})", error.lineno) from error
        except (ValueError, RecursionError) as error:
            raise self._refusal(f"is not JSON ({error})") from error
        if not isinstance(self._cells, dict) or not all(isinstance(each, dict) for each in self._cells.values()):
            raise self._refusal('is not of the form {"CELL": {"METRIC": NUMBER}}')

    def get(self, cell: str, metric: str) -> float | None:
        """Returns the baseline, or None if the entry is absent or no finite number."""
        value = self._cells.get(cell, {}).get(metric)
        return float(value) if is_finite(value) else None

    def set(self, cell: str, metric: str, value: float) -> None:
        self._cells.setdefault(cell, {})[metric] = int(value) if value == int(value) and abs(value) < 1e15 else value

    def write(self) -> None:
        try:
            write_atomically(self._path, json.dumps(self._cells, indent=2, sort_keys=True, ensure_ascii=False) + "\n")
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}") from error

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Refuses a name that is there twice, as a merge can leave it. JSON would silently take the second."""
        entries: dict[str, Any] = {}
        for name, value in pairs:
            if name in entries:
                raise self._refusal(f"has `{name}` twice")
            entries[name] = value
        return entries

    def _refusal(self, message: str, line: int | None = None) -> BadInput:
        return BadInput(Problem(message, Place(self.file, line)))
