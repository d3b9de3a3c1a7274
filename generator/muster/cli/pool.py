"""`muster pool`: the steps that create and delete a lane's nodes, and the list of what exists."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from muster.cli import options

if TYPE_CHECKING:
    from muster.model.plan import Selection


@click.group("pool")
def pool_group() -> None:
    """Create, list and delete the nodes of a lane."""


@pool_group.command()
@options.selecting
@click.option("--no-wait", is_flag=True, help="Return once the pool is requested; `job wait` then waits for it.")
@options.out
@options.state
def create(selection: Selection, inputs: dict[str, str], no_wait: bool, out: Path | None, state: Path | None) -> None:
    """Check what can be checked for free, then request one lane's pool."""
    from muster.cli.planning import plan_new_run
    from muster.core import console
    from muster.core.context import source_digest
    from muster.core.errors import BadInput
    from muster.report.publishing import red_if_stopped
    from muster.run.deletion.on_interrupt import lane_step
    from muster.run.lane import musters_own_paths
    from muster.run.preflight import check_offline, warn_of_missing_includes
    from muster.run.results import claim_cells
    from muster.run.selection import keep_durations, read_durations
    from muster.run.state import state_root
    from muster.run.steps.create_pool import create_pool, open_lane

    root, out = options.root_and_results(out)
    states = state_root(root, state)
    with red_if_stopped(out):
        plan = plan_new_run(selection, inputs, out)
        if len(plan.lanes) > 1:
            names = ", ".join(lane.id for lane in plan.lanes[:5]) + (", ..." if plan.lanes[5:] else "")
            raise BadInput(
                f"a pool serves one lane, and {len(plan.lanes)} are selected ({names}). Add --lane or --only"
            )
        check_offline(plan.config, plan.lanes, plan.context, states, out)
        durations = read_durations(root, plan.lanes[0].cells)
    warn_of_missing_includes(root, plan.lanes[0].cells)
    source = source_digest(root, musters_own_paths(out, states))
    claim_cells(out, plan.lanes[0].cells, plan.context, source)
    run = open_lane(plan.config, plan.lanes[0], selection, plan.context, states, out, source)
    keep_durations(durations, run.state.folder)
    with lane_step(run):
        create_pool(run, wait=not no_wait)
    console.info(f"run {plan.context.run}, lane {run.lane.id}")


@pool_group.command()
@options.selecting
@click.option("--no-wait", is_flag=True, help="Return once the deletion is accepted.")
@click.option("--force", is_flag=True, help="Also delete nodes that `keep` holds.")
@options.run_id
@options.repo_id
@options.out
@options.state
def delete(
    selection: Selection,
    inputs: dict[str, str],
    no_wait: bool,
    force: bool,
    run: str | None,
    repo: str | None,
    out: Path | None,
    state: Path | None,
) -> None:
    """Delete a run's jobs and pools, found by their tags. Safe to repeat."""
    from muster.cli.planning import plan_earlier_run
    from muster.core import console
    from muster.core.context import known_run
    from muster.run import around_lanes
    from muster.run.state import state_root
    from muster.run.steps.delete_pool import delete_lanes, is_narrowed, red_if_undeleted, remove_states

    plan = plan_earlier_run(selection, inputs, run=run, repo=repo, state=state, out=out, deleting=True)
    if not plan.run_is_known:
        console.info("no run is under way here. `muster pool list` shows what exists, and --run names one to delete")
        return
    whole = not is_narrowed(plan.selection)
    with red_if_undeleted(plan.out, plan.context):
        try:
            kept = delete_lanes(plan.lanes, plan.context, plan.out, whole_suites=whole, wait=not no_wait, force=force)
        finally:
            # Only a run that has its id from outside can have lanes elsewhere, which still need the cluster.
            if whole or not (run or known_run()):
                around_lanes.end_run(plan.config.root, plan.lanes, plan.context, wait=not no_wait, force=force)
    if not (kept or no_wait):
        remove_states(plan.lanes, plan.context, state_root(plan.config.root, state), whole_suites=whole)


@pool_group.command("list")
@options.selecting
@options.run_id
@options.repo_id
def list_(selection: Selection, inputs: dict[str, str], run: str | None, repo: str | None) -> None:
    """List this repository's jobs and pools, with each node's name and address."""
    from muster.core.context import detect
    from muster.plan.clusters import config_for_deleting, lanes_for_deleting
    from muster.run.inspection import show_inventory

    context = detect(config_for_deleting(Path.cwd()).root, inputs)
    show_inventory(lanes_for_deleting(Path.cwd(), selection, context), repo or context.repo, run)
