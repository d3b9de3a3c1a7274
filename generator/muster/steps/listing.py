"""What this repository's runs have in their clusters at this moment."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence

from muster import console, ownership
from muster.backends.protocol import Placement
from muster.console.text import duration
from muster.ownership import Owner, Tags
from muster.plan.model import Lane
from muster.providers import open_provider
from muster.providers.protocol import Access, ClusterGone, Owned, Provider, Shape
from muster.steps.launches import existing_nodes
from muster.steps.retrying import patiently

_GENERATIONS = 20


def show_inventory(lanes: Sequence[Lane], repo: str, run: str | None) -> None:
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
        access = patiently(provider.cluster.connect, seconds=20)
    except ClusterGone:
        return
    pools = patiently(functools.partial(provider.pools.find, tags), seconds=20) if provider.pools else []
    for pool in pools:
        yield _row(pool.kind, pool.name, pool)
        if (lane := lanes.get(pool.tags.get(ownership.LANE, ""))) and (place := _place_of(pool, provider, lane)):
            yield from _nodes(access, place)
    found = patiently(functools.partial(access.find, tags), seconds=20)
    for name, job in {each.tags.get(ownership.JOB, each.name): each for each in _kept_last(found)}.items():
        yield _row("job" if ownership.JOB in job.tags else job.kind, name, job)
        if (lane := lanes.get(job.tags.get(ownership.LANE, ""))) and not lane.node_type.machines:
            yield from _nodes(access, existing_nodes(lane.cells[0]))


def _kept_last(found: list[Owned]) -> list[Owned]:
    return sorted(found, key=lambda each: ownership.KEPT_UNTIL in each.tags)


def _place_of(pool: Owned, provider: Provider, lane: Lane) -> Placement | None:
    assert provider.pools
    repo, run, attempt = (pool.tags.get(key, "") for key in (ownership.REPO, ownership.RUN, ownership.ATTEMPT))
    shape, owner = Shape(lane.node_type, lane.cells[0].job.nodes), Owner(repo, run, attempt, lane.suite, lane.id)
    requests = (each for number in range(_GENERATIONS) for each in provider.pools.requests(shape, owner, 0, number))
    return next((request.placement for request in requests if request.name == pool.name), None)


def _nodes(access: Access, placement: Placement) -> Iterator[list[str]]:
    for node in patiently(functools.partial(access.nodes, placement), seconds=20):
        yield ["  node", node.name, "", "", f"{node.address}, {'ready' if node.ready else 'not ready'}"]


def _row(what: str, name: str, owned: Owned) -> list[str]:
    now, tags = time.time(), owned.tags
    kept, expires = ownership.epoch(tags, ownership.KEPT_UNTIL) or 0, ownership.epoch(tags, ownership.EXPIRES) or 0
    if owned.deleting:
        state = "being deleted"
    elif kept > now:
        state = f"kept for {duration(kept - now)} more"
    else:
        state = f"expires in {duration(expires - now)}" if expires > now else "expired"
    return [what, name, tags.get(ownership.RUN, ""), tags.get(ownership.LANE, ""), state]
