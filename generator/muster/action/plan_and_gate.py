"""Implements the plan job, which chooses the lanes, and the gate job, which judges the run."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster.action import earlier_verdict, event
from muster.action.inputs import Inputs
from muster.action.install import add_extras
from muster.cli.options import root_and_results
from muster.config.load import load_config
from muster.core import console, context
from muster.core.console.github import append_summary, set_outputs
from muster.core.durations import parse_duration
from muster.core.errors import BadInput, Place, Problem
from muster.model.config import Config
from muster.model.plan import Cell, Lane, Selection
from muster.model.result import exit_code
from muster.plan import needs
from muster.plan.changes import affected_cells, warn_of_unmatched_paths
from muster.plan.checking import check_jobs, extras_to_check
from muster.plan.lanes import plan_lanes
from muster.plan.worst_case import MAX_LANE_SECONDS, check_budget, lane_seconds, running_seconds
from muster.report.discovery import StoredCell, find_results
from muster.report.publishing import red_if_stopped, report_artifacts, without_result
from muster.run.results import with_cleanup
from muster.run.selection import read_durations
from muster.workflows.forks import check_open_to_forks
from muster.workflows.github import NO_RUN
from muster.workflows.runners import LaneRunners
from muster.workflows.suite import check_size, generated_for
from muster.workflows.triggers import KEEP, Form

# Around the job itself: the checkout, the user's own steps, deletion and uploads.
_OTHER_STEPS_MINUTES = 45

_CONSEQUENCES = {
    "plan": "so nothing was tested",
    "cleanup": "so nodes may still be running: re-run it, or run muster sweep",
}
_NO_CELLS = "Nothing was tested: against its base, the pull request changes no file that the suite's `paths` select."
_LOST_OUTPUTS = (
    "An output of the plan job did not arrive. GitHub drops one that holds a secret's text, and names it in that job's "
    "warnings: change the secret, or the name or input that holds its text."
)


def plan(inputs: Inputs) -> int:
    """Chooses the lanes to run, and sets the step's outputs for the jobs that follow."""
    config, selection = load_config(Path.cwd()), inputs.selection()
    all_cells = _cells(plan_lanes(config, Selection(suite=selection.suite), NO_RUN))
    if len({cell.suite for cell in all_cells}) > 1:
        raise BadInput(f"give the action a `suite`: one of {', '.join(config.suites)}")
    suite = config.suites[all_cells[0].suite]
    event.refuse_untested_change(config.root)
    check_open_to_forks(config, all_cells)
    runners = LaneRunners(config, suite, all_cells)
    if listed := inputs.lines("generated-for"):
        event.refuse_enterprise_server()
        _check_current(config, listed, generated_for(suite, all_cells, runners))
        if suite.triggers.forks == "run":
            event.refuse_merge_of_another_head(config.root)
    marker = earlier_verdict.marker_name(suite, config.root) if inputs.text("token") else ""
    if marker and (earlier := earlier_verdict.verdict_to_repeat(suite, marker, inputs.text("token"))):
        return _repeat(earlier, runners)

    form, answers = Form.of(suite, all_cells), dict(inputs.pairs("form"))
    given = form.given_inputs(answers) | dict(inputs.pairs("inputs"))
    selection = replace(selection, only=selection.only + form.only(answers), keep=_parse_keep(answers.get(KEEP, "")))
    run = context.detect(config.root, given)
    lanes = plan_lanes(config, selection, run)
    changed = event.changed_files(config.root) if suite.paths is not None else None
    warn_of_unmatched_paths(config, _cells(lanes), changed or ())
    if changed is not None:
        affected = tuple(cell.id for cell in affected_cells(config, _cells(lanes), changed))
        lanes = plan_lanes(config, replace(selection, cells=affected), run) if affected else []
    ids = [cell.id for cell in _cells(lanes)]
    check_size(suite, lanes)
    check_budget(config, lanes)
    add_extras(extras_to_check(lanes))
    check_jobs(lanes)
    read_durations(config.root, _cells(lanes))

    for lane in lanes:
        console.info(f"{lane.id}: {', '.join(cell.id for cell in lane.cells)}")
    console.info(f"{len(ids)} of {len(all_cells)} cell(s), in {len(lanes)} job(s)")
    _set_plan(lanes, runners, given, partial=len(ids) < len(all_cells))
    if marker:
        earlier_verdict.write_marker(marker)
        set_outputs({"marker": marker})
    return 0


def _set_plan(lanes: Sequence[Lane], runners: LaneRunners, given: Mapping[str, str], *, partial: bool) -> None:
    cells = _cells(lanes)
    outputs = {
        "count": len(cells),
        "matrix": {"include": [_matrix_entry(lane) | runners.matrix_fields(lane.cells[0]) for lane in lanes]},
        "images": [build.key for build in needs.builds_of(cells)],
        "inputs": given,
        "partial": partial,
    }
    ids = " ".join(cell.id for cell in cells)
    set_outputs({"cells": ids} | {name: json.dumps(value) for name, value in outputs.items()})


def _repeat(earlier: earlier_verdict.EarlierVerdict, runners: LaneRunners) -> int:
    """Plans no cell, and ends as the earlier run did.

    A failure is this job's own, so that "Re-run failed jobs" plans again, and then runs the tests.
    """
    _set_plan([], runners, {}, partial=True)
    set_outputs({"repeats": earlier.run})
    (console.info if earlier.passed else console.error)(_repetition(earlier.run, passed=earlier.passed))
    return 0 if earlier.passed else 1


def _repetition(run: str, *, passed: bool) -> str:
    return (
        f"Only a label changed, so this run repeats the verdict of {earlier_verdict.run_address(run)}, which "
        f"{'passed' if passed else 'failed'} on the same head and base. To test again, re-run all jobs here."
    )


def _cells(lanes: Sequence[Lane]) -> list[Cell]:
    return [cell for lane in lanes for cell in lane.cells]


def _matrix_entry(lane: Lane) -> dict[str, str | int]:
    # Only a self-hosted runner can give a cell more than the limit, and only one that needs it asks for more.
    is_long = any(running_seconds(cell) > MAX_LANE_SECONDS for cell in lane.cells)
    # In a re-run, the lane brings its cluster back itself.
    cluster_seconds = needs.CLUSTER_SECONDS if needs.may_create_cluster(lane.cells) else 0
    seconds = lane_seconds(lane) + cluster_seconds + needs.phase_seconds(lane.cells, "prepare")
    minutes = math.ceil((seconds if is_long else min(seconds, MAX_LANE_SECONDS)) / 60) + 5
    cells = " ".join(cell.id for cell in lane.cells)
    return {"lane": lane.id, "cells": cells, "minutes": minutes, "job-minutes": minutes + _OTHER_STEPS_MINUTES}


def _parse_keep(text: str) -> float | None:
    try:
        return parse_duration(text) if text.strip() else None
    except ValueError as error:
        raise BadInput(f"the form's `{KEEP}`: {error}") from error


def _check_current(config: Config, listed: Sequence[str], current: Sequence[str]) -> None:
    """Raises BadInput if what the workflow lists as generated for differs from what the suite needs now."""
    differences = [f"it lacks {line}" for line in sorted({*current} - {*listed})]
    differences += [f"it still has {line}" for line in sorted({*listed} - {*current})]
    if differences:
        shown = "; ".join(differences[:10]) + ("; ..." if len(differences) > 10 else "")
        message = f"this workflow is stale ({shown}). Run `muster generate`, and commit the result"
        raise BadInput(Problem(message, Place(config.file)))


def report(inputs: Inputs) -> int:
    """Judges the run, publishes its report, and returns the exit code."""
    root, out = root_and_results(Path(inputs.text("out")).resolve() if inputs.text("out") else None)
    with red_if_stopped(out):
        return _judge(inputs, root, out)


def _judge(inputs: Inputs, root: Path, out: Path) -> int:
    jobs, cells = dict(inputs.pairs("jobs")), inputs.words("cells")
    said = dict(inputs.pairs("plan"))
    if said.get("repeats"):
        return _end_as_before(said["repeats"], passed=jobs.get("plan") == "success")
    planned = cells if cells or jobs else None
    # All lanes of a workflow check one commit out. What its own steps then do to the files is part of the test.
    found = find_results([Path(inputs.text("from") or out)], planned, any_tree="test" in jobs)
    if jobs.get("cleanup") == "success":
        beyond = said.get("beyond-cleanup", "").split()
        found.cells = [cell if cell.result.cell in beyond else _as_deleted(cell) for cell in found.cells]
    if jobs.get("test") == "failure" and exit_code(found.results):
        # The cells say why.
        del jobs["test"]
    faults = _job_faults(jobs, any_cells=bool(cells))
    if jobs.get("plan") == "success" and _lost_outputs(said, cells):
        faults[_LOST_OUTPUTS] = 3
    found.suite = said.get("suite", "")
    if jobs.get("plan") == "success" and not (cells or faults):
        found.why_no_cells = _NO_CELLS
        console.info(_NO_CELLS)
    if found.missing and jobs.get("test") == "skipped" and "failure" in (jobs.get("images"), jobs.get("prepare")):
        # That the cells have no result is the build's or the script's doing, not the infrastructure's.
        faults[without_result(found.missing)] = 1
    return report_artifacts(
        root, out, found, planned=planned is not None, partial=inputs.flag("partial"), faults=faults
    )


def _end_as_before(run: str, *, passed: bool) -> int:
    message = _repetition(run, passed=passed)
    (console.info if passed else console.error)(message)
    append_summary(f"## {'✅' if passed else '❌'} The verdict of an earlier run\n\n{message}\n")
    set_outputs({"verdict": "passed" if passed else "failed"})
    return 0 if passed else 1


def _lost_outputs(said: Mapping[str, str], cells: Sequence[str]) -> bool:
    """Returns whether one of the plan's outputs did not arrive. An older workflow has `said` nothing."""
    return said.get("count", str(len(cells))) != str(len(cells)) or said.get("has-inputs") == "false"


def _as_deleted(cell: StoredCell) -> StoredCell:
    """Returns the cell with its nodes marked as deleted, unless they are kept.

    A lane only asks for its nodes' deletion. The cleanup job has seen it through.
    """
    return cell if cell.result.cleanup in ("kept", "deleted") else with_cleanup(cell, "deleted")


def _job_faults(jobs: Mapping[str, str], *, any_cells: bool) -> dict[str, int]:
    """Returns a message, with its exit code, for each job that should have succeeded and did not.

    `jobs` holds each job's result as GitHub names it.
    """
    faults = {}
    for job, result in jobs.items():
        # `images` is skipped where the chosen cells use none. Had it been skipped wrongly, so would `test`.
        had_no_work = result == "skipped" and job != "plan" and (job == "images" or not any_cells)
        if result != "success" and not had_no_work:
            message = f"The {job} job's result is {result or 'unknown'}, {_CONSEQUENCES.get(job, 'not success')}."
            faults[message] = 3 if job in ("cluster", "cleanup") else 1
    return faults
