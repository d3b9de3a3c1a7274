"""The launch-job step: submits the cell whose turn it is."""

from __future__ import annotations

from muster.core import console
from muster.core.retry import with_retries
from muster.run import around_lanes
from muster.run.baselines import look_up
from muster.run.lane import LaneRun, runs_on_runner
from muster.run.launches import check_secrets, proof_required, with_variables
from muster.run.mirror import Mirror
from muster.run.retries import launch_with_retries, unused_retry_key
from muster.run.steps.create_pool import await_pool


def launch_job(run: LaneRun) -> None:
    """Submits the job, unless that has been done.

    It does not wait for the pool, so each node pulls its image as it joins.
    """
    progress = run.state.progress
    check_secrets(run.remaining())
    if progress.submitted or not run.remaining():
        return
    cell = run.remaining()[0]
    if run.state.baselines is None:
        # Before any job, since a script on the runner could rewrite them.
        run.state.baselines = look_up(run.state.root, run.remaining())
    payload = run.payload_for(cell)
    if runs_on_runner(cell):
        await_pool(run)
    launch = launch_with_retries(run, cell)
    if runs_on_runner(cell):
        variables = with_retries(lambda: run.access.environment(run.placement, launch.folder))
        launch = with_variables(launch, {"MUSTER_POOL_NODES": str(cell.job.nodes.max), **variables})
    if not progress.earlier_tries:
        for note in [*cell.job.notes, *unused_retry_key(cell)]:
            console.notice(note)

    around_lanes.renew_registry_logins(run.lane, run.provider, run.state.context, run.owner)
    Mirror(launch.folder).emit(proof_required(cell, launch.spec))
    with_retries(lambda: run.backend_for(cell).submit(launch, payload))
    progress.submitted = True
    progress.pool = run.pool.request.name if run.pool else ""
    run.state.save()
