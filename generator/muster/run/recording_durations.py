"""Writes the durations files for `muster record`. It adds and updates entries, and removes none."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from muster.core import console
from muster.core.console.text import counted
from muster.core.git import try_git
from muster.model.plan import Cell
from muster.model.result import CellResult, TestResult
from muster.plan.parts import runs_pytest
from muster.report.discovery import FoundResults
from muster.report.durations import Durations, is_duration


def has_durations(cell: Cell) -> bool:
    return bool(cell.job.settings.durations) and runs_pytest(cell)


class DurationsUpdate:
    """What a run's results change in the durations files. Making it reads them, and raises BadInput."""

    def __init__(self, root: Path, cells: Mapping[str, Cell], found: FoundResults) -> None:
        self._root = root
        # By the real path, since two names may be links to one file.
        self._files: dict[str, tuple[Durations, list[TestResult]]] = {}
        self._is_whole, self._is_wanted = True, any(map(has_durations, cells.values()))
        results = {result.cell: result for result in found.results}
        for name, cell in cells.items():
            if not (has_durations(cell) and (file := cell.job.settings.durations)):
                continue
            if name in found.outdated:
                console.warning(f"{name} gives no durations: its result is of an earlier run, on other code")
            elif obstacle := _obstacle(results.get(name)):
                console.warning(f"{name} gives no durations: {obstacle}")
                self._is_whole = False
            else:
                if (path := os.path.realpath(root / file)) not in self._files:
                    self._files[path] = Durations(root, file), []
                self._files[path][1].extend(_timed(results[name]))

    def write(self) -> bool:
        """Writes the files, and says what has changed. Returns whether every cell that has one gave its durations."""
        for file, tests in self._files.values():
            measured = _new_entries(tests, file.seconds)
            added, kept = len(measured.keys() - file.seconds.keys()), len(file.seconds.keys() - measured.keys())
            file.seconds.update(measured)
            file.write()
            others = f", and {counted(kept, 'other')} kept" if kept else ""
            console.show(f"{counted(len(measured), 'duration')} recorded ({added:,} new){others}. Commit {file.file}.")
            if try_git(self._root, "check-ignore", "--", file.file):
                console.warning(f"git ignores {file.file}, so no other checkout would have it; use `git add --force`")
        return self._is_whole and bool(self._files or not self._is_wanted)


def _obstacle(result: CellResult | None) -> str | None:
    if result is None:
        return "its newest run left no result"
    if result.only_tests:
        return "it ran only the tests of --test, which then paid for all fixtures"
    if result.moved:
        return "it was rehearsed with --local, so its times are not those of its node type"
    if result.verdict != "passed" and not _timed(result):
        return f"it ended as {result.verdict} ({result.reason}) before any test had passed"
    return None


def _timed(result: CellResult) -> list[TestResult]:
    """Returns the tests whose time tells how long they take. A failure cuts it short, or runs into a timeout."""
    tests = (test for test in result.tests if test.outcome != "failed" and is_duration(test.seconds))
    # A module that was skipped as a whole is no test.
    return [test for test in tests if isinstance(test.id, str) and "::" in test.id]


def _new_entries(tests: Sequence[TestResult], old: Mapping[str, float]) -> dict[str, float]:
    """Returns each test's longest time in any cell. A skip shortens no entry, since another cell may run the test."""
    passed = {test.id for test in tests if test.outcome == "passed"}
    entries: dict[str, float] = {}
    for test in tests:
        if test.id in passed or test.seconds >= old.get(test.id, 0):
            entries[test.id] = max(entries.get(test.id, 0.0), round(test.seconds, 4))
    return entries
