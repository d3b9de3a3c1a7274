"""Shows what a lane would send, what is running, and a job's logs or shell. Nothing here changes a cluster."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from muster.core import console, ownership
from muster.core.console.job_output import JobOutput
from muster.core.console.text import duration, one_line
from muster.core.context import RunContext
from muster.core.errors import BadInput
from muster.core.ownership import Owner, Tags
from muster.core.retry import polls, with_retries
from muster.core.secrets import unset_secrets
from muster.model.backend import Backend, Launch, Placement
from muster.model.config import LOCAL_CLUSTER
from muster.model.plan import Lane
from muster.model.provider import Access, ClusterGone, Owned, Provider
from muster.model.registry import open_provider
from muster.plan.worst_case import lane_shape
from muster.run.deletion.by_tags import lane_of, lanes_no_longer_kept
from muster.run.lane import LaneRun, downloads_name, runs_on_runner
from muster.run.launches import build_launch, job_name, job_secrets, owner_of
from muster.run.mirror import label
from muster.run.state import LaneState

# Names are hashes, so a pool or a job is matched to its lane by trying this many of the names that it could have.
_GENERATIONS = 20
_MAX_SUBMISSIONS = 1000


def show_inventory(lanes: Sequence[Lane], repo: str, run: str | None) -> None:
    """Prints the repository's pools and jobs with their nodes, for `muster pool list`."""
    tags = ownership.repo_tags(repo) | ({ownership.RUN: ownership.tag_value(run)} if run else {})
    by_cluster = {repr(lane.cluster): lane.cluster for lane in lanes}
    by_tag = {ownership.tag_value(lane.id): lane for lane in lanes}
    rows = [row for cluster in by_cluster.values() for row in _rows(open_provider(cluster), tags, by_tag)]
    if rows:
        console.show(console.table(rows, ["what", "name", "run", "lane", "state"]))
    else:
        console.info("this repository has no pools and no jobs")


def _rows(provider: Provider, tags: Tags, lanes: dict[str, Lane]) -> Iterator[list[str]]:
    try:
        access = with_retries(provider.cluster.connect, seconds=20)
    except ClusterGone:
        return
    pools = with_retries(functools.partial(provider.pools.find, tags), seconds=20) if provider.pools else []
    found = with_retries(functools.partial(access.find, tags), seconds=20)
    for pool in pools:
        yield _row(pool.kind, pool.name, pool, found)
        lane = lanes.get(pool.tags.get(ownership.LANE, ""))
        if lane and (placement := _placement_of(pool, provider, lane)):
            yield from _nodes(access, placement)
    by_job = {each.tags.get(ownership.JOB, each.name): each for each in found}
    for name, job in by_job.items():
        yield _row("job" if ownership.JOB in job.tags else job.kind, name, job, found)
        if (lane := lanes.get(job.tags.get(ownership.LANE, ""))) and not lane.node_type.has_pool:
            yield from _nodes(access, provider.existing_nodes(lane.node_type))


def _placement_of(pool: Owned, provider: Provider, lane: Lane) -> Placement | None:
    """Returns a pool's placement, by finding the request that has its name."""
    assert provider.pools
    repo, run, attempt = (pool.tags.get(key, "") for key in (ownership.REPO, ownership.RUN, ownership.ATTEMPT))
    shape, owner = lane_shape(lane), Owner(repo, run, attempt, lane.suite, lane.id)
    requests = (each for number in range(_GENERATIONS) for each in provider.pools.requests(shape, owner, 0, number))
    return next((request.placement for request in requests if request.name == pool.name), None)


def _nodes(access: Access, placement: Placement) -> Iterator[list[str]]:
    for node in with_retries(functools.partial(access.nodes, placement), seconds=20):
        yield ["  node", node.name, "", "", f"{node.address}, {'ready' if node.ready else 'not ready'}"]


def _row(what: str, name: str, owned: Owned, jobs: list[Owned]) -> list[str]:
    """Returns the row of a pool or a job. A kept job holds all that its lane has, so `jobs` decide for how long."""
    now, tags = time.time(), owned.tags
    of_its_lane = [job for job in jobs if lane_of(job) == lane_of(owned)]
    kept = max((ownership.seconds_kept(job.tags) for job in of_its_lane), default=0)
    expires = ownership.epoch(tags, ownership.EXPIRES) or 0
    if owned.deleting:
        state = "being deleted"
    elif kept:
        state = f"kept for {duration(kept)} more"
    elif lanes_no_longer_kept(of_its_lane):
        state = "no longer kept; goes with the next sweep"
    else:
        state = f"expires in {duration(expires - now)}" if expires > now else "expired"
    return [what, name, tags.get(ownership.RUN, ""), tags.get(ownership.LANE, ""), state]


def show_logs(state: LaneState, rank: int | None, follow: bool) -> None:
    """Prints the logs that the lane's supervisor has fetched so far, for `muster job logs`."""
    if unknown := unset_secrets(job_secrets(LaneRun.resume(state).lane.cells)):
        raise BadInput(f"export {unknown[0]}, so that its value can be masked in the logs")
    shown: dict[Path, int] = {}
    with JobOutput() as output:
        for _ in polls(0.1):
            ended = not follow or _has_ended(state.folder)
            for file in sorted(state.folder.glob("*/nodes/*/logs/*")):
                name = label(f"logs/{file.name}")
                if rank is None or name == f"rank {rank}":
                    with contextlib.suppress(FileNotFoundError), file.open("rb") as log:
                        log.seek(shown.get(file, 0))
                        while data := log.read(1 << 20):
                            output.write(name, data)
                        shown[file] = log.tell()
            if ended:
                return


def _has_ended(folder: Path) -> bool:
    try:
        return not LaneState.load(folder).remaining
    except OSError:
        return True


def enter_node(
    lanes: Sequence[Lane], context: RunContext, root: Path, rank: int, command: list[str], run_is_known: bool
) -> int:
    """Runs a shell or a command on a rank's node, and returns its exit code.

    The job is found by its tags, so this works from any machine that can reach the cluster.
    """
    found = {
        launch.name: (backend, launch) for lane in lanes for backend, launch in _jobs(lane, context, root, run_is_known)
    }
    if not found:
        raise BadInput("no job is running or being kept. Set `keep`, or pass --keep, to hold a failed job's nodes")
    if len(found) > 1:
        choices = "".join(f"\n  --cell {each.cell.id} --run {each.tags[ownership.RUN]}" for _, each in found.values())
        raise BadInput(f"there are several jobs; choose one:{choices}")
    backend, launch = next(iter(found.values()))
    if launch.spec.roles and rank >= launch.spec.world_size:
        raise BadInput(f"there is no rank {rank}; the job has ranks 0 to {launch.spec.world_size - 1}")
    return backend.shell(launch, rank // launch.spec.ranks_per_node, command)


def _jobs(lane: Lane, context: RunContext, root: Path, run_is_known: bool) -> Iterator[tuple[Backend, Launch]]:
    """Yields the lane's jobs that run or are kept, each with the Launch that it was made from."""
    wanted = ownership.repo_tags(context.repo) | {ownership.LANE: ownership.tag_value(lane.id)}
    wanted |= {ownership.RUN: ownership.tag_value(context.run)} if run_is_known else {}
    for cell in lane.cells:
        provider = open_provider(LOCAL_CLUSTER if runs_on_runner(cell) else lane.cluster)
        access = with_retries(provider.cluster.connect)
        for job in (each for each in access.find(wanted) if ownership.JOB in each.tags and not each.deleting):
            run = context.run if run_is_known else job.tags[ownership.RUN]
            owner = owner_of(lane, replace(context, run=run, attempt=job.tags[ownership.ATTEMPT]))
            owner, name = replace(owner, began=job.tags.get(ownership.BEGAN, "")), job.tags[ownership.JOB]
            if any(job_name(cell, owner, submission) == name for submission in range(_MAX_SUBMISSIONS)):
                placement = provider.existing_nodes(cell.node_type)
                launch = build_launch(cell, owner, placement, name=name, now=0, token="", root=root, folder=Path())
                yield access.backend(cell.job.workload), replace(launch, tags=job.tags)


class _Dumper(yaml.SafeDumper):
    """Writes YAML with secrets masked, and scripts as blocks."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", console.masked(data), "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(lane: Lane, context: RunContext, root: Path) -> str:
    """Returns what the lane would send to its cloud and its cluster, as a YAML stream."""
    job_secrets(lane.cells)  # so that they are masked
    parts = []
    for title, document in _documents(lane, context, root):
        plain = json.loads(json.dumps(document, default=str))  # no tuples, and no aliases for shared parts
        parts.append(f"---\n# {one_line(title)}\n{yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=120)}")
    return "".join(parts)


def _documents(lane: Lane, context: RunContext, root: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    provider, owner, now = open_provider(lane.cluster), owner_of(lane, context), time.time()
    placement = provider.existing_nodes(lane.node_type)
    if provider.pools is not None and lane.node_type.has_pool:
        requests = provider.pools.requests(lane_shape(lane), owner, now)
        placement = requests[0].placement
        for number, request in enumerate(requests, 1):
            yield f"{lane.id}: pool, choice {number} of {len(requests)}: {request.description}", request.body
    for submission, cell in enumerate(lane.cells):
        name = job_name(cell, owner, submission)
        launch = build_launch(cell, owner, placement, name=name, now=now, token="", root=root, folder=Path())
        launch = replace(launch, downloads_name=downloads_name(lane, cell, owner))
        for document in (open_provider(LOCAL_CLUSTER) if runs_on_runner(cell) else provider).render(launch):
            yield cell.id, document
