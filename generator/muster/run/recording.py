"""Implements `muster record`, which writes what a run has measured into the repository's files.

Results may come from anyone's artifacts, so they supply only numbers and the ids of tests. muster.yml says which files,
cells and metrics there are.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster.core import console
from muster.core.console.text import counted, one_line, styled
from muster.core.context import detect
from muster.core.errors import BadInput, Problem
from muster.core.git import try_git
from muster.model.config import Config
from muster.model.plan import Cell, Selection
from muster.model.result import CellResult, Metric, in_full
from muster.plan.lanes import plan_lanes
from muster.plan.matrix import check_inputs
from muster.plan.parts import whole_id
from muster.report.baselines import Baselines
from muster.report.discovery import FoundResults, find_results
from muster.run.recording_durations import DurationsUpdate, has_durations
from muster.verdict.metrics.rules import Rule, baseline_files, rules_of


def record_results(config: Config, folders: Sequence[Path], inputs: Mapping[str, str]) -> int:
    """Records the results in these folders. Returns 1 if a cell had to be left out, and else 0. Raises BadInput."""
    found = find_results(folders, None, any_tree=True)
    for unreadable in found.unreadable:
        console.warning(unreadable)
    if not found.cells:
        raise BadInput(
            f"there are no results in {', '.join(map(str, folders))}; `muster run` makes them, "
            "and `gh run download RUN_ID --dir DIR` fetches a workflow's for --from"
        )
    ids = [*(str(result.cell) for result in found.results), *found.missing, *found.outdated]
    cells = _planned(config, ids, inputs)
    strays = (result for result in found.results if (result.metrics or result.shard) and result.cell not in cells)
    if unknown := [str(result.cell) for result in strays]:
        console.warning(f"not recorded, since {config.file} has no such cell: {one_line(', '.join(unknown), 500)}")
    if not any(baseline_files(cell.job.settings.expect) or has_durations(cell) for cell in cells.values()):
        raise BadInput(
            "there is nothing to record: no cell of these results has `durations`, "
            "or a `baseline` under `expect.metrics`"
        )
    # Read first, so that a malformed file leaves the baselines as they were too.
    durations = DurationsUpdate(config.root, cells, found)
    is_whole = all([_record_baselines(config.root, cells, found), durations.write()])
    return 0 if is_whole and not (unknown or found.unreadable) else 1


def _planned(config: Config, ids: Sequence[str], inputs: Mapping[str, str]) -> dict[str, Cell]:
    """Returns those of these cells that the config has. It plans no other suite, whose mistakes do not matter here."""
    slugs = {each.partition("_")[0] for each in ids}
    suites = [suite for suite in config.suites.values() if suite.slug in slugs]
    check_inputs(suites, inputs)
    context = detect(config.root)
    cells: dict[str, Cell] = {}
    for suite in suites:
        own = replace(context, inputs={name: value for name, value in inputs.items() if name in suite.inputs})
        cells |= {cell.id: cell for lane in plan_lanes(config, Selection(suite.name), own) for cell in lane.cells}
    # A run with another number of shards, or with none, has timed the same tests.
    wholes = {cell.whole_id: cell for cell in cells.values()}
    return {each: cell for each in ids if (cell := cells.get(each) or wholes.get(whole_id(each)))}


def _record_baselines(root: Path, cells: Mapping[str, Cell], found: FoundResults) -> bool:
    """Writes the baselines of the cells that can give them. Returns whether all could."""
    wanted = {name: cell for name, cell in cells.items() if baseline_files(cell.job.settings.expect)}
    if not wanted:
        return True
    results = {result.cell: result for result in found.results}
    changes: list[tuple[str, str, Rule, Metric]] = []
    is_whole = True
    for name, cell in wanted.items():
        rules = {metric: rule for metric, rule in rules_of(cell.job.settings.expect).items() if rule.baseline}
        if name in found.outdated:
            console.warning(f"{name} is not recorded: its result is of an earlier run, on other code")
        elif obstacle := _obstacle(results.get(name), rules):
            console.warning(f"{name} is not recorded: {obstacle}")
            is_whole = False
        else:
            changes += [(name, metric, rule, results[name].metrics[metric]) for metric, rule in rules.items()]
    if changes:
        _write(root, changes)
        commits = dict.fromkeys(str(results[cell].commit)[:7] for cell, *_ in changes)
        files = ", ".join(dict.fromkeys(rule.baseline for _, _, rule, _ in changes))
        console.show(f"\n{counted(len(changes), 'baseline')} of commit {', '.join(commits)} recorded. Commit {files}.")
    return is_whole and bool(changes)


def _obstacle(result: CellResult | None, rules: Mapping[str, Rule]) -> str | None:
    """Says why a cell's result cannot give its baselines, if it cannot."""
    if result is None:
        return "its newest run left no result"
    if result.only_tests:
        return "it ran only the tests of --test"
    if result.moved:
        return "it was rehearsed with --local, so its numbers are not those of its node type"
    if not result.recordable and result.verdict != "passed":
        return f"it ended as {result.verdict} ({result.reason}): {one_line(str(result.message), 300)}"
    for name, rule in rules.items():
        metric = result.metrics.get(name)
        if metric is None or metric.lowest is None or metric.highest is None:
            return f"its result has no {name}; run it again"
        if metric.baseline_file not in ("", rule.baseline):
            return (
                f"its run had {name} in {one_line(metric.baseline_file)}, and here that is {rule.baseline}; "
                "give the run's --input, or run it again"
            )
    return None


def _write(root: Path, changes: Sequence[tuple[str, str, Rule, Metric]]) -> None:
    """Sets these entries and shows them. It reads all files first, so that a malformed one leaves each as it was."""
    # By the real path, since two names may be links to one file.
    files: dict[Path, Baselines] = {}
    rows = []
    for cell, name, rule, metric in changes:
        assert metric.lowest is not None and metric.highest is not None
        if (path := Path(os.path.realpath(root / rule.baseline))) not in files:
            files[path] = _opened(root, rule.baseline)
        new, old = rule.baseline_for(metric.lowest, metric.highest), files[path].get(cell, name)
        files[path].set(cell, name, new)
        rows.append([cell, name, in_full(old) or "none", in_full(new), Metric(value=new, baseline=old).change()])
        if rule.room_in_tolerance(metric.lowest, new) < 0 or rule.room_in_tolerance(metric.highest, new) < 0:
            console.warning(
                f"{cell}: {name} ranges from {in_full(metric.lowest)} to {in_full(metric.highest)} over the ranks, so "
                f"no baseline has them all within {rule.within}. Report one number for the job, or widen `within`"
            )
    for each in files.values():
        each.write()
        if try_git(root, "check-ignore", "--", each.file):
            console.warning(f"git ignores {each.file}, so no other checkout would have it; use `git add --force`")
    console.show(console.table(rows, [styled(title, "bold") for title in ("cell", "metric", "was", "now", "change")]))


def _opened(root: Path, file: str) -> Baselines:
    try:
        return Baselines(root, file)
    except BadInput as error:
        advice = "; repair or delete it, and run `muster record` again. Nothing was written"
        raise BadInput(*(Problem(each.message + advice, each.place) for each in error.problems)) from error
