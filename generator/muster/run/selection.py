"""Tells a job which of its tests to run, for a shard or for `--test`.

The entries of `pytest-each` are chosen here. Single tests are chosen by the ranks, since only they can collect.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.agent.hooks.muster_shares import MICROSECONDS, divide
from muster.agent.spec import Spec
from muster.core import console
from muster.core.files import write_atomically
from muster.model.plan import Cell
from muster.plan.entries import Entries
from muster.report.durations import Durations

# {file: {test: seconds}}
DurationFiles = Mapping[str, Mapping[str, float]]

_KEPT = "muster-kept-durations.json"
# About what a fresh launch costs beyond its tests. It also keeps entries of very short tests spread evenly.
_LAUNCH_SECONDS = 1.0


def read_durations(root: Path, cells: Iterable[Cell]) -> DurationFiles:
    """Reads the files by which these cells are split, and says which are absent. Raises BadInput."""
    names = dict.fromkeys(cell.job.settings.durations for cell in cells if cell.shard)
    files = [Durations(root, name) for name in names if name]
    for each in files:
        if not each.exists:
            console.warning(f"there is no {each.file}, so the shards get equally many tests. `muster record` writes it")
    return {each.file: each.seconds for each in files}


def keep_durations(files: DurationFiles, lane_folder: Path) -> None:
    """Stores the durations with a lane's state, so that an edit during the run changes no shard's tests."""
    if files:
        write_atomically(lane_folder / _KEPT, json.dumps(files))


def durations_of(cell: Cell, root: Path, lane_folder: Path) -> Mapping[str, float]:
    """Returns the durations by which the cell is split."""
    if not (file := cell.job.settings.durations):
        return {}
    try:
        kept: DurationFiles = json.loads((lane_folder / _KEPT).read_bytes())
        return kept[file]
    except (FileNotFoundError, KeyError):
        return Durations(root, file).seconds


def with_selection(spec: Spec, cell: Cell, root: Path, lane_folder: Path) -> Spec:
    """Returns the spec for the part of its job that the cell runs."""
    if not (cell.shard or cell.only_tests):
        return spec
    selection: dict[str, Any] = {"tests": list(cell.only_tests)} if cell.only_tests else {}
    if entries := cell.job.workload.pytest_entries():
        chosen, (role,) = chosen_entries(cell, root, lane_folder), spec.roles
        launches = [each for entry, each in zip(entries, role.pytest or (), strict=True) if entry in chosen]
        spec = replace(spec, roles=[replace(role, pytest=launches)])
    elif shard := cell.shard:
        durations = durations_of(cell, root, lane_folder)
        selection = {"shard": {"index": shard.index, "count": shard.count, "durations": durations}}
    return replace(spec, selection={**spec.selection, **selection})


def chosen_entries(cell: Cell, root: Path, lane_folder: Path) -> set[str]:
    """Returns the entries of `pytest-each` that the cell launches."""
    entries = Entries(root, cell.job)
    if not cell.shard:
        return {entry for test in cell.only_tests for entry in entries.holding(test)}
    known: dict[str, int] = {}
    for test, seconds in durations_of(cell, root, lane_folder).items():
        for entry in entries.holding(test):
            known[entry] = known.get(entry, 0) + round(seconds * MICROSECONDS)
    mean, launch = sum(known.values()) // max(len(known), 1), round(_LAUNCH_SECONDS * MICROSECONDS)
    # Entries share no fixture, so they go by names that do not tie those of one file together.
    named = {f"{number:09}": entry for number, entry in enumerate(cell.job.workload.pytest_entries())}
    shares = divide({name: known.get(entry, mean) + launch for name, entry in named.items()}, cell.shard.count)
    return {named[name] for name in shares[cell.shard.index - 1]}
