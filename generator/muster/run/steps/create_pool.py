"""The create-pool step: checks what can be checked for free, and then asks for the nodes."""

from __future__ import annotations

import functools
import time
from dataclasses import replace
from pathlib import Path

from muster.agent.reasons import Reason
from muster.core import console
from muster.core.context import RunContext, known_run
from muster.core.errors import InfrastructureError
from muster.core.files import remove_path
from muster.core.retry import Pending, polls, until_done, with_retries
from muster.core.threads import in_background
from muster.model.config import Config
from muster.model.plan import Cell, Lane, Selection
from muster.run import around_lanes
from muster.run.deletion.by_tags import delete_older_jobs
from muster.run.deletion.sweep import sweep_expired
from muster.run.lane import LaneRun, providers_of, runs_on_runner
from muster.run.results import earlier_pass
from muster.run.state import SUPERVISOR, LaneState, lane_folder, lane_lock


def open_lane(
    config: Config, lane: Lane, selection: Selection, context: RunContext, states: Path, out: Path, source: str
) -> LaneRun:
    """Writes a fresh state for a lane whose cells the run has claimed, and creates nothing else. Raises LaneIsBusy."""
    to_run = [cell.id for cell in lane.cells if not earlier_pass(out, cell, context)]
    narrowed = replace(selection, suite=lane.suite, lane=lane.id, only=(), cells=tuple(cell.id for cell in lane.cells))
    state = LaneState(lane_folder(states, context, lane.id), config.root, out, narrowed, context, to_run, source)
    state.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    with lane_lock(state.folder, interruptible=False):
        for left in (each for each in state.folder.iterdir() if each.name != SUPERVISOR):
            remove_path(left)
        state.save()
    return LaneRun(config, lane, state)


def create_pool(run: LaneRun, *, wait: bool) -> None:
    """Gets the cluster ready, has it check the jobs, and requests the pool. Meanwhile it sweeps what has expired."""
    if not run.remaining():
        return
    run.pin_images()
    until_done(lambda: run.provider.cluster.ensure(run.owner))
    around_lanes.ready_lane(run.state.root, run.lane, run.provider, run.state.context, run.owner)
    for cell in run.remaining():
        _check(run, cell)
    if known_run():
        one_for_each_place = {runs_on_runner(cell): cell for cell in run.remaining()}
        for cell in one_for_each_place.values():
            delete_older_jobs(run.access_for(cell), run.owner)
    run.state.progress.phase_began = time.time()
    run.state.save()
    if run.pool:
        console.info(f"requesting {run.pool.request.description}")
        run.pool.begin()
    providers = providers_of(run.lane, run.provider)
    sweeps = [in_background(sweep_expired, provider, run.state.context.repo) for provider in providers]
    if wait:
        await_pool(run)
    for sweep in sweeps:
        sweep.result()


def _check(run: LaneRun, cell: Cell) -> None:
    """Has the cluster check a cell's job. Where an operator is missing, it goes on to the job's fallback."""
    try:
        with_retries(functools.partial(run.backend_for(cell).check, run.launch_of(cell)))
    except InfrastructureError as error:
        if error.reason is not Reason.NO_OPERATOR or not cell.job.fallback:
            raise
        run.state.fallbacks.append(cell.id)
        _check(run, cell.as_fallback())


def pool_is_ready(run: LaneRun) -> bool:
    """Returns whether the nodes are there. It may fall back to another pool, and raises after `start-timeout`."""
    progress = run.state.progress
    if run.pool and isinstance(state := run.pool.poll(), Pending):
        what, limit = run.pool.request.description, run.remaining()[0].job.settings.start_timeout
        why = f": {state.message}" if state.message else ""
        if time.time() - progress.phase_began > limit:
            raise InfrastructureError(
                Reason.START_TIMEOUT, f"{what} was not ready within `start-timeout` ({limit:g}s){why}"
            )
        console.phase(f"waiting for {what}{why}")
        return False
    return True


def await_pool(run: LaneRun) -> None:
    for _ in polls(0.1):
        if pool_is_ready(run):
            return
