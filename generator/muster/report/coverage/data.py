"""Holds coverage data in memory, where line and branch measurements can be added up."""

from __future__ import annotations

import functools
import json
import sqlite3
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from coverage import CoverageData
from coverage.exceptions import CoverageException

_SQLITE_HEADER = b"SQLite format 3\0"
_JOURNAL_HEADER = b'{"muster-coverage":'[: len(_SQLITE_HEADER)]
_LABEL = "muster:"


class DamagedData(Exception):
    """A data file, or a cell's copy of its sources, cannot be read."""


@dataclass(frozen=True)
class CoverageRequest:
    """What a job asked for, as agent/hooks/muster_coverage.py labels its data.

    The project's plugins may have set `options`, and may measure files in `other_languages`, such as templates.
    """

    source: list[str]
    branch: bool
    options: dict[str, list[str]] = field(default_factory=dict)
    other_languages: bool = False
    # The project's `omit`, as the job's environment made it.
    omit: list[str] = field(default_factory=list)

    def write(self, path: Path) -> None:
        """Writes a data file that holds only this label, to lie beside data that muster's hook did not make."""
        data = CoverageData(str(path))
        try:
            data.set_context(_LABEL + json.dumps(asdict(self)))
            data.add_lines({"": []})
        finally:
            data.close(force=True)


@dataclass
class Measurement:
    """The lines and branches that ran, by the file's path from the checkout's root.

    A file that was looked for and never ran has no lines.
    """

    lines: dict[str, set[int]] = field(default_factory=dict)
    arcs: dict[str, set[tuple[int, int]]] = field(default_factory=dict)
    # Some lines were recorded without branches, so branch figures would be too low.
    lines_only: bool = False
    # None if muster's hook wrote none of the data.
    asked: CoverageRequest | None = None

    @classmethod
    def read(cls, path: Path, rename: Callable[[str], str | None]) -> Measurement:
        """Reads a data file, and leaves out the files for which `rename` gives None. Raises DamagedData."""
        found = cls()
        try:
            with path.open("rb") as file:
                start = file.read(len(_SQLITE_HEADER))
                if start == _JOURNAL_HEADER:
                    found._add_journal(start + file.read(), rename)
                    return found
            # Given anything else, coverage would write a new database over the evidence.
            if start != _SQLITE_HEADER:
                raise DamagedData("it is empty or not a coverage data file")
            data = CoverageData(str(path))
            try:
                data.read()
                for context in data.measured_contexts():
                    found._take_label(context)
                for recorded in data.measured_files():
                    if name := rename(recorded):
                        found._add_file(name, data, recorded)
            finally:
                data.close(force=True)
        except (CoverageException, sqlite3.Error, OSError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise DamagedData(str(error).rpartition(": ")[2]) from error
        return found

    def _take_label(self, context: str) -> None:
        if context.startswith(_LABEL):
            self.asked = CoverageRequest(**json.loads(context.removeprefix(_LABEL)))

    def _add_journal(self, content: bytes, rename: Callable[[str], str | None]) -> None:
        """Adds a file of agent/hooks/muster_store.py. A last line without an end is a save that was cut short."""
        heading, *saves = map(json.loads, content.split(b"\n")[:-1])
        self._take_label(heading["label"])
        rename = functools.cache(rename)
        for save in saves:
            for recorded, pairs in save.get("arcs", {}).items():
                if name := rename(recorded):
                    arcs = [(int(start), int(end)) for start, end in pairs]
                    self.arcs.setdefault(name, set()).update(arcs)
                    self.lines.setdefault(name, set()).update(line for arc in arcs for line in arc if line > 0)
            for recorded, lines in save.get("lines", {}).items():
                if name := rename(recorded):
                    self.lines.setdefault(name, set()).update(map(int, lines))
                    self.lines_only |= bool(lines)

    def _add_file(self, name: str, data: CoverageData, recorded: str) -> None:
        # The file of a child that forked after a save has branches without saying so.
        if (arcs := data.arcs(recorded) or []) or data.has_arcs():
            self.arcs.setdefault(name, set()).update(arcs)
            lines = [line for arc in arcs for line in arc if line > 0]
        else:
            lines = data.lines(recorded) or []
            self.lines_only |= bool(lines)
        self.lines.setdefault(name, set()).update(lines)

    @classmethod
    def total(cls, parts: Iterable[Measurement]) -> Measurement:
        """Adds measurements up. Of their `omit` patterns, only those that all have remain."""
        whole, omits = cls(), []
        for part in parts:
            if part.asked:
                omits.append(set(part.asked.omit))
                # The first label with plugins' options stays.
                if not (whole.asked and whole.asked.options):
                    whole.asked = part.asked
            whole.lines_only |= part.lines_only
            for name, lines in part.lines.items():
                whole.lines.setdefault(name, set()).update(lines)
            for name, arcs in part.arcs.items():
                whole.arcs.setdefault(name, set()).update(arcs)
        if whole.asked:
            whole.asked = replace(whole.asked, omit=sorted(set.intersection(*omits)))
        return whole

    def keep(self, names: Collection[str]) -> None:
        """Drops all files but these."""
        self.lines = {name: lines for name, lines in self.lines.items() if name in names}
        self.arcs = {name: arcs for name, arcs in self.arcs.items() if name in names}

    @property
    def has_branches(self) -> bool:
        return bool(self.arcs) and not self.lines_only

    @property
    def lost_branches(self) -> bool:
        """Says whether branches were measured, but cannot be reported because some data has only lines."""
        return self.lines_only and any(self.arcs.values())

    def fill(self, data: CoverageData, prefix: str = "") -> None:
        """Copies the measurement into coverage's own data object, with `prefix` before each path."""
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
