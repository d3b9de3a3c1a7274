"""`muster job`: the steps that launch and follow a lane's job, and the ways to look into it or end it."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from muster.cli import options


@click.group("job")
def job_group() -> None:
    """Launch, follow, cancel and enter a lane's job."""


@job_group.command()
@options.run_id
@options.state
def launch(run: str | None, state: Path | None) -> None:
    """Pack the checkout and submit the job, after `pool create`."""
    from muster.cli.planning import lane_under_way
    from muster.run.deletion.on_interrupt import lane_step
    from muster.run.lane import LaneRun
    from muster.run.launches import check_secrets
    from muster.run.steps.launch_job import launch_job

    lane = LaneRun.resume(lane_under_way(state, run))
    check_secrets(lane.remaining())
    with lane_step(lane):
        launch_job(lane)


@job_group.command()
@options.run_id
@options.state
def wait(run: str | None, state: Path | None) -> None:
    """Follow the lane's jobs to their results. Attaches again if an earlier muster was killed."""
    from muster.cli.planning import lane_under_way
    from muster.core.errors import MusterError
    from muster.model.result import exit_code
    from muster.run.deletion.on_interrupt import lane_step
    from muster.run.lane import LaneRun
    from muster.run.launches import check_secrets
    from muster.run.results import own_results
    from muster.run.steps.stream_logs import wait_for_jobs

    lane = LaneRun.resume(lane_under_way(state, run))
    check_secrets(lane.remaining())
    with lane_step(lane):
        wait_for_jobs(lane)
    own = own_results(lane.state.out, lane.lane.cells, lane.state.context)
    if own.missing:
        raise MusterError(f"the results of {', '.join(own.missing)} are gone, or another run has replaced them")
    sys.exit(exit_code(own.results))


@job_group.command(hidden=True)
@click.argument("folder", type=click.Path(path_type=Path))
def finish(folder: Path) -> None:
    """What `muster run` starts for each of the lanes that run side by side."""
    from muster.run.lane import LaneRun
    from muster.run.launches import check_secrets
    from muster.run.signals import terminate_at_end_of_input
    from muster.run.state import LaneState
    from muster.run.steps.in_sequence import finish_lane

    terminate_at_end_of_input()
    lane = LaneRun.resume(LaneState.load(folder))
    check_secrets(lane.remaining())
    sys.exit(finish_lane(lane))


@job_group.command()
@click.option("--rank", type=int, help="Only this rank's log.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the lane has ended.")
@options.run_id
@options.state
def logs(rank: int | None, follow: bool, run: str | None, state: Path | None) -> None:
    """Print the logs that `job wait` or `run` has fetched so far. Changes nothing."""
    from muster.cli.planning import lane_under_way
    from muster.run.inspection import show_logs

    show_logs(lane_under_way(state, run), rank, follow)


@job_group.command()
@options.run_id
@options.state
def cancel(run: str | None, state: Path | None) -> None:
    """Cancel the lane that is under way, and delete its nodes."""
    from muster.cli.planning import lane_under_way
    from muster.run.deletion.on_interrupt import cancel_lane

    sys.exit(cancel_lane(lane_under_way(state, run)))


@job_group.command(context_settings={"ignore_unknown_options": True})
@click.argument("rank", type=click.IntRange(min=0))
@click.argument("program", nargs=-1, type=click.UNPROCESSED)
@click.option("--cell", metavar="ID", help="The cell, where several have a job.")
@click.option("--local", is_flag=True, help="The job is a rehearsal on this machine.")
@options.container
@options.run_id
@options.repo_id
@options.state
def shell(
    rank: int,
    program: tuple[str, ...],
    cell: str | None,
    local: bool,
    container: bool,
    run: str | None,
    repo: str | None,
    state: Path | None,
) -> None:
    """Open a shell, or run PROGRAM, on the node of RANK, in a job that runs or is kept."""
    from muster.cli.planning import lanes_with_or_without_shards, plan_earlier_run
    from muster.model.plan import Selection
    from muster.run.inspection import enter_node

    options.check_container(local, container)
    selection = Selection(cells=(cell,) if cell else (), local=local, container=container)
    plan = plan_earlier_run(selection, {}, run=run, repo=repo, state=state)
    lanes = lanes_with_or_without_shards(plan)
    sys.exit(enter_node(lanes, plan.context, plan.config.root, rank, list(program), plan.run_is_known))
