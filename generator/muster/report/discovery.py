"""Finds each cell's newest result in a results folder or among downloaded artifacts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster.core.errors import BadInput
from muster.model.result import FILE_NAME, CellResult
from muster.report.folder import Claim, cell_in, is_cell_folder


@dataclass(frozen=True)
class StoredCell:
    """A cell's result, and the folder that it was read from."""

    result: CellResult
    folder: Path


@dataclass
class FoundResults:
    """What a search for results has found. `unreadable` has a message for each result.json that is damaged."""

    cells: list[StoredCell] = field(default_factory=list)
    # Planned cells without a result.
    missing: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    # Cells whose only results are of another commit or working tree than the newest result's.
    outdated: list[str] = field(default_factory=list)
    # What a workflow's plan has said, for a report that has no result to go by.
    suite: str = ""
    why_no_cells: str = ""

    @property
    def results(self) -> list[CellResult]:
        return [cell.result for cell in self.cells]


@dataclass(frozen=True)
class _Trace:
    """What one run has left of a cell: its result, or only its claim."""

    record: CellResult | Claim
    folder: Path


def find_results(folders: Sequence[Path], planned: Sequence[str] | None, *, any_tree: bool = False) -> FoundResults:
    """Finds the `planned` cells in that order, or else all. A cell whose newest run left no result is missing.

    `any_tree` also takes results of the newest run whose working trees differ.
    """
    findings = FoundResults()
    traces: list[_Trace] = []
    undated: list[Path] = []
    for place in (place for folder in folders for place in _cell_folders(folder.resolve(), planned or ())):
        found = _traces(place, findings.unreadable)
        traces += [each for each in found if planned is None or each.record.cell in planned]
        if not found:
            undated.append(place)
    traces = _oldest_first(traces)
    newest = {each.record.cell: each for each in _of_newest_code(traces, any_tree)}
    findings.outdated = sorted({each.record.cell for each in traces} - newest.keys())
    stored = {
        cell: StoredCell(each.record, each.folder)
        for cell, each in newest.items()
        if isinstance(each.record, CellResult)
    }
    for place in undated:
        if place.name in stored and not _is_earlier_attempt(place, stored[place.name].result):
            del stored[place.name]
    begun = {*newest, *(place.name for place in undated if not (place / FILE_NAME).exists())}
    order = sorted(begun, key=_natural) if planned is None else list(dict.fromkeys(planned))
    # `--test` runs a cell under the id that it has without shards, which is no news beside their results.
    split = {each.result.shard.cell for each in stored.values() if each.result.shard}
    order = [
        cell for cell in order if planned or not (cell in split and cell in stored and stored[cell].result.only_tests)
    ]
    findings.cells = [stored[cell] for cell in order if cell in stored]
    findings.missing = [cell for cell in order if cell not in stored]
    return findings


def _cell_folders(top: Path, planned: Sequence[str]) -> Iterator[Path]:
    """Yields each folder at or below `top` that holds a cell's results, or what is left of them."""
    for path, subfolders, names in os.walk(top):
        folder = Path(path)
        # Results may share the top folder with a user's files, and one of those may be a result.json.
        has_result = FILE_NAME in names and folder != top
        has_logs = "logs" in subfolders and folder.name in planned and any(folder.glob("logs/rank-*.log"))
        if has_result or has_logs or cell_in(folder) or is_cell_folder(folder):
            yield folder
            subfolders.clear()
        # What a job wrote may have any name, and is never a verdict.
        elif folder.name == "outputs" and any(map(_is_node, subfolders)):
            subfolders.clear()
        subfolders.sort()


def _is_node(name: str) -> bool:
    return bool(re.fullmatch(r"node-\d+", name))


def _traces(folder: Path, unreadable: list[str]) -> list[_Trace]:
    """Returns the claim and the result in a folder. If the result is damaged, it says so in `unreadable`."""
    claim, result = Claim.read(folder), None
    if os.path.lexists(folder / FILE_NAME):
        try:
            result = CellResult.read(folder / FILE_NAME)
        except BadInput as error:
            unreadable.append(str(error))
    # Artifacts that are unpacked into one folder can put an old result beside a new claim.
    answered = result and claim and result.began in (0, claim.began)
    if answered:
        claim = None
    return [_Trace(each, folder) for each in (claim, result) if each]


def _oldest_first(traces: list[_Trace]) -> list[_Trace]:
    """Sorts by run and attempt, since GitHub's run ids grow.

    Other runs go by when they began, or by the file's time if the result does not say.
    """
    runs = {str(each.record.run) for each in traces}
    numbered = all(run.isdecimal() for run in runs)

    def age(trace: _Trace) -> tuple[int, int, float, bool]:
        record, finished = trace.record, isinstance(trace.record, CellResult)
        attempt = int(record.attempt) if str(record.attempt).isdecimal() and (numbered or len(runs) == 1) else 0
        began = record.began or (trace.folder / (FILE_NAME if finished else "")).stat().st_mtime
        return int(record.run) if numbered else 0, attempt, began, finished

    return sorted(traces, key=age)


def _of_newest_code(traces: list[_Trace], any_tree: bool) -> list[_Trace]:
    """Keeps the traces that are of the same commit and working tree as the newest one."""
    same_commit = [each for each in traces if each.record.commit == traces[-1].record.commit]
    source = next((each.record.source for each in reversed(same_commit) if each.record.source), "")
    excused = traces[-1].record.run if any_tree and traces else None
    return [each for each in same_commit if each.record.source in ("", source) or each.record.run == excused]


def _is_earlier_attempt(folder: Path, result: CellResult) -> bool:
    """Returns whether what is left of a damaged result shows that a later attempt has replaced it."""
    with contextlib.suppress(OSError):
        text = (folder / FILE_NAME).read_text(errors="replace")
        if found := re.search(r'^  "run": "(.*)",\n  "attempt": (\d+),', text, re.MULTILINE):
            return found[1] == result.run and int(found[2]) < int(result.attempt)
    return False


def _natural(text: str) -> list[str]:
    """Returns a sort key by which cell-2 comes before cell-10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", text)]
