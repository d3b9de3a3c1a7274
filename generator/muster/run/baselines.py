"""Looks up the cells' baselines before their jobs start."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from muster.config.matrix import NODE_TYPE
from muster.core import console
from muster.core.errors import BadInput
from muster.model.config import LOCAL_NODE_TYPE
from muster.model.plan import Cell
from muster.report.baselines import Baselines
from muster.verdict.metrics.limits import Baseline
from muster.verdict.metrics.rules import baseline_files


def is_moved(cell: Cell) -> bool:
    """Says whether `--local` has taken the cell off its own node type, whose numbers it then does not give."""
    return cell.rehearsed and cell.matrix.get(NODE_TYPE, LOCAL_NODE_TYPE.name) != LOCAL_NODE_TYPE.name


def look_up(root: Path, cells: Sequence[Cell]) -> dict[str, dict[str, Baseline]]:
    """Returns {cell: {metric: baseline}}. A lack is no error yet, since a first baseline is made from such a run."""
    files: dict[str, Baselines | BadInput] = {}
    found: dict[str, dict[str, Baseline]] = {}
    for cell in cells:
        for metric, file in baseline_files(cell.job.settings.expect).items():
            if file not in files:
                try:
                    files[file] = Baselines(root, file)
                except BadInput as error:
                    files[file] = error
            found.setdefault(cell.id, {})[metric] = _baseline(files[file], cell, metric)
    return found


def _baseline(file: Baselines | BadInput, cell: Cell, metric: str) -> Baseline:
    source = "a run without --local" if is_moved(cell) else "this run's results"
    advice = f"`muster record` writes it from {source}"
    if isinstance(file, BadInput):
        return f"{file}. Repair or delete the file; then {advice}"
    if (value := file.get(cell.id, metric)) is not None:
        return value
    lack = f"has no number for it under {cell.id}" if file.exists else "does not exist"
    return f"{file.file} {lack}. {advice}"


def warn_of_missing_baselines(root: Path, cells: Sequence[Cell]) -> None:
    """Says before the nodes are paid for that these cells cannot pass."""
    found = look_up(root, cells)
    lacks = [(cell, name, why) for cell in found for name, why in found[cell].items() if isinstance(why, str)]
    if lacks:
        (cell, name, why), others = lacks[0], len({each[0] for each in lacks}) - 1
        more = f" and {others} more" if others else ""
        console.warning(f"{cell}{more} will run, but cannot pass. {name} has no baseline: {why}")
