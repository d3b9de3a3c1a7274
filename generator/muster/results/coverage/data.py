"""Coverage data in memory, where line and branch measurements can be added up."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from coverage import CoverageData
from coverage.exceptions import CoverageException

_SQLITE_HEADER = b"SQLite format 3\0"


class DamagedData(Exception):
    pass


@dataclass
class Measurement:
    """By path from the checkout's root. A file that was looked for and never ran has no lines."""

    lines: dict[str, set[int]] = field(default_factory=dict)
    arcs: dict[str, set[tuple[int, int]]] = field(default_factory=dict)
    # Some lines were recorded without branches, so branch figures would be too low.
    lines_only: bool = False

    @classmethod
    def read(cls, path: Path, rename: Callable[[str], str | None]) -> Measurement:
        """Files for which `rename` gives None are left out."""
        found = cls()
        try:
            with path.open("rb") as file:
                # Given anything else, coverage would write a new database over the evidence.
                if file.read(len(_SQLITE_HEADER)) != _SQLITE_HEADER:
                    raise DamagedData("it is empty or not a coverage data file")
            data = CoverageData(str(path))
            try:
                data.read()
                for recorded in data.measured_files():
                    if name := rename(recorded):
                        found._add_file(name, data, recorded)
            finally:
                data.close(force=True)
        except (CoverageException, sqlite3.Error, OSError, TypeError) as error:
            raise DamagedData(str(error).rpartition(": ")[2]) from error
        return found

    def _add_file(self, name: str, data: CoverageData, recorded: str) -> None:
        if data.has_arcs():
            arcs = data.arcs(recorded) or []
            self.arcs.setdefault(name, set()).update(arcs)
            lines = [line for arc in arcs for line in arc if line > 0]
        else:
            lines = data.lines(recorded) or []
            self.lines_only |= bool(lines)
        self.lines.setdefault(name, set()).update(lines)

    @classmethod
    def total(cls, parts: Iterable[Measurement]) -> Measurement:
        whole = cls()
        for part in parts:
            whole.lines_only |= part.lines_only
            for name, lines in part.lines.items():
                whole.lines.setdefault(name, set()).update(lines)
            for name, arcs in part.arcs.items():
                whole.arcs.setdefault(name, set()).update(arcs)
        return whole

    @property
    def has_branches(self) -> bool:
        return bool(self.arcs) and not self.lines_only

    @property
    def lost_branches(self) -> bool:
        return self.lines_only and any(self.arcs.values())

    def fill(self, data: CoverageData, prefix: str = "") -> None:
        if self.has_branches:
            data.add_arcs({prefix + name: arcs for name, arcs in self.arcs.items()})
        else:
            data.add_lines({prefix + name: lines for name, lines in self.lines.items()})
        data.touch_files([prefix + name for name in self.lines])

    def write(self, path: Path, prefix: str = "") -> None:
        path.unlink(missing_ok=True)
        data = CoverageData(str(path))
        try:
            self.fill(data, prefix)
        finally:
            data.close(force=True)
