"""From a cell to what a backend is given. Pure, but for reading secrets from the environment."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster import console, ownership
from muster.agent.spec import Role, Spec
from muster.backends.protocol import Launch, Placement
from muster.context import RunContext
from muster.errors import BadInput, Place, Problem
from muster.jobfiles.model import AgentJob, RunnerScript
from muster.ownership import Owner
from muster.plan import deadlines
from muster.plan.model import Cell, Lane
from muster.providers import known
from muster.providers.cloud.logins import secret_keys


def owner_of(lane: Lane, context: RunContext) -> Owner:
    lifetime, keep = deadlines.lane_lifetime(lane), deadlines.lane_keep(lane)
    return Owner(context.repo, context.run, context.attempt, lane.suite, lane.id, lifetime, keep)


def existing_nodes(cell: Cell) -> Placement:
    node_type = cell.node_type
    return Placement(node_type.selector, node_type.tolerations, node_type.gpus, node_type.gpu_resource)


def check_secrets(cells: Sequence[Cell]) -> None:
    """An empty one is missing too: that is what GitHub makes of a secret that does not exist."""
    for cell in cells:
        secret_keys(cell.cluster)
    names = {(name, cell.job.file) for cell in cells for name in cell.job.settings.secrets.values()}
    console.mask(os.environ.get(name, "") for name, _ in names)
    fix = "Export it, or on GitHub add it to the repository's secrets"
    if missing := sorted((name, file or "") for name, file in names if not os.environ.get(name)):
        raise BadInput(
            *(Problem(f"the secret {name} is not set. {fix}", Place(file) if file else None) for name, file in missing)
        )


def job_name(cell: Cell, owner: Owner, submission: int) -> str:
    return owner.name(cell.id, submission, hint=cell.id, limit=40)


def build_launch(
    cell: Cell, owner: Owner, placement: Placement, *, name: str, now: float, token: str, root: Path, folder: Path
) -> Launch:
    tags = owner.tags(now) | {ownership.JOB: name}
    return Launch(name, cell, tags, placement, _spec(cell, token, root), folder)


def with_variables(launch: Launch, variables: Mapping[str, str]) -> Launch:
    return replace(launch, spec=replace(launch.spec, env={**variables, **launch.spec.env}))


def _spec(cell: Cell, token: str, root: Path) -> Spec:
    job, settings, coverage = cell.job, cell.job.settings, cell.job.settings.coverage
    on_runner = isinstance(job.workload, RunnerScript)
    on_this_machine = on_runner or not known()[cell.cluster.provider].remote
    axes = {axis: value for axis, value in cell.matrix.items() if axis not in ("job", "node-type")}
    lone_node = Spec(
        token=token,
        roles=[],
        env=dict(settings.env),
        secrets={variable: os.environ.get(name, "") for variable, name in settings.secrets.items()},
        setup=settings.setup,
        python=settings.python,
        packages=list(settings.packages),
        index_url=settings.index_url,
        pre=settings.pre,
        host_checkout=str(root) if on_this_machine else None,
        versions={axis: value for axis, value in axes.items() if isinstance(value, str)},
        enforce_versions=not cell.rehearsed,
        coverage=coverage is not None and not coverage.after_marker,
        coverage_source=list(coverage.source) if coverage else [],
        coverage_branch=coverage.branch if coverage else None,
        outputs=list(settings.outputs),
        # Later than the supervisor's own, which knows what the platform is waiting for.
        start_timeout=2 * settings.start_timeout + 30,
        timeout=settings.timeout,
        silence_timeout=settings.silence_timeout,
        test_timeout=settings.test_timeout,
        grace=settings.grace,
        linger=deadlines.FETCH_WAIT + settings.keep,
    )
    if isinstance(job.workload, RunnerScript):
        # Unless the job makes an environment here, the matrix's versions are those of what the script starts.
        versions = lone_node.versions if settings.python or settings.packages else {}
        return replace(lone_node, roles=[Role(1, script=job.workload.command)], versions=versions)
    if not isinstance(job.workload, AgentJob):
        return lone_node
    return replace(
        lone_node,
        roles=list(job.workload.roles),
        min_nodes=job.nodes.min,
        max_nodes=job.nodes.max,
        elastic=job.nodes.elastic,
        restarts=job.workload.restarts,
        processes=job.workload.processes or cell.node_type.gpus or 1,
        launcher=job.workload.launcher,
    )
