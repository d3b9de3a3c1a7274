"""Bringing a run's clusters up, and ending the run in them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from muster import console, ownership, providers
from muster.agent.reasons import Reason
from muster.config.model import ClusterConfig
from muster.context import RunContext
from muster.errors import InfrastructureError, MusterError
from muster.images.model import Build
from muster.ownership import Owner
from muster.pipeline import needs
from muster.pipeline.model import steps_of
from muster.pipeline.scripts import secret_values
from muster.plan.deadlines import lane_keep, lane_lifetime
from muster.plan.model import Cell, Lane
from muster.providers.per_run import is_per_run
from muster.providers.protocol import ClusterGone, Pending, Provider
from muster.steps import cleanup
from muster.steps.retrying import patiently, until_done

if TYPE_CHECKING:
    from muster.kube.client import Client

# A lane that prepares knows only its own lifetime, and the other lanes still need the record of it.
_LEAST_LIFETIME = 12 * 3600


@dataclass
class RunCluster:
    """One cluster, and the lanes of one suite that use it."""

    config: ClusterConfig
    lanes: list[Lane]
    context: RunContext
    # How many of the lanes are sure to run at once.
    parallel: int = 1

    @cached_property
    def provider(self) -> Provider:
        return providers.open_provider(self.config)

    @property
    def cells(self) -> list[Cell]:
        return [cell for lane in self.lanes for cell in lane.cells]

    @property
    def owner(self) -> Owner:
        lifetimes = [lane_lifetime(lane) for lane in self.lanes]
        before = needs.CLUSTER_SECONDS + needs.BUILD_SECONDS + needs.seconds(self.cells, "prepare")
        lifetime = before + min(sum(lifetimes), sum(lifetimes) // self.parallel + max(lifetimes))
        run = self.context
        return Owner(
            run.repo, run.run, run.attempt, self.lanes[0].suite, "cluster", lifetime, max(map(lane_keep, self.lanes))
        )

    @property
    def has_ending(self) -> bool:
        return is_per_run(self.config) or bool(steps_of(self.config, "prepare") or steps_of(self.config, "teardown"))

    def check_secrets(self) -> None:
        """Before a cluster is paid for."""
        for step in steps_of(self.config, "prepare"):
            secret_values(step.secrets, step.name)

    def advance(self) -> Pending | None:
        return self.provider.cluster.ensure(self.owner)

    def prepare(self, root: Path, built: Iterable[Build], *, again_if_failed: bool) -> None:
        if not steps_of(self.config, "prepare"):
            return
        from muster.pipeline.preparing import prepare

        own = {build.key for build in needs.builds(self.cells) if build.prepares}
        builds = [build for build in built if build.key in own]
        owner = replace(self.owner, lifetime=max(self.owner.lifetime, _LEAST_LIFETIME))
        client = kubernetes_client(self.provider)
        assert client, "only providers of Kubernetes clusters have `prepare` among their keys"
        prepare(root, self.config, client, builds, owner, owner.tags(time.time()), again_if_failed=again_if_failed)

    def end(self, root: Path, *, wait: bool, force: bool) -> None:
        """Runs `teardown`, and deletes a cluster that was made for the run, in any attempt, whatever came of that."""
        tags = {
            key: value for key, value in self.owner.selector().items() if key not in (ownership.ATTEMPT, ownership.LANE)
        }

        def tear_down() -> None:
            from muster.pipeline.preparing import tear_down

            try:
                if not force and cleanup.kept_lanes(patiently(lambda: self.provider.cluster.connect().find(tags))):
                    console.info("a failed job is kept, so `teardown` waits for: muster cluster down --force")
                elif client := kubernetes_client(self.provider):
                    tear_down(root, self.config, client)
            except ClusterGone:
                console.info(f"cluster {self.config.name} is not there, so there is nothing to tear down")

        def remove() -> None:
            if is_per_run(self.config):
                if cleanup.remove_clusters(self.provider, tags, wait=wait, force=force) == "deleted":
                    console.info(f"cluster {self.config.name} is gone")
            else:
                cleanup.remove(self.provider, tags, wait=wait, force=force)

        all_of([tear_down, remove] if steps_of(self.config, "teardown") else [remove])


def run_clusters(lanes: Sequence[Lane], context: RunContext) -> list[RunCluster]:
    """Placeholders can make several clusters of one name."""
    found: list[RunCluster] = []
    for lane in lanes:
        same = (each for each in found if each.config == lane.cluster and each.lanes[0].suite == lane.suite)
        if cluster := next(same, None):
            cluster.lanes.append(lane)
        else:
            found.append(RunCluster(lane.cluster, [lane], context))
    return found


def bring_up(clusters: Sequence[RunCluster], interrupt: Callable[[], None] = lambda: None) -> None:
    """Side by side. `interrupt` is called meanwhile, and stops the wait by raising."""
    waiting = list(clusters)

    def advance() -> Pending | None:
        interrupt()
        states = [(cluster, cluster.advance()) for cluster in waiting]
        waiting[:] = [cluster for cluster, pending in states if pending]
        return next((pending for _, pending in states if pending), None)

    until_done(advance, seconds=needs.CLUSTER_SECONDS)


def kubernetes_client(provider: Provider) -> Client | None:
    from muster.providers.kubernetes.access import KubernetesAccess

    access = patiently(provider.cluster.connect)
    return access.client if isinstance(access, KubernetesAccess) else None


def all_of(actions: Iterable[Callable[[], None]]) -> None:
    """Runs every one, also after a failure or a cancel, and then raises what went wrong."""
    raised: list[BaseException] = []
    for action in actions:
        try:
            action()
        except BaseException as error:
            raised.append(error)
    failures = [error for error in raised if isinstance(error, MusterError)]
    if len(failures) > 1:
        raise InfrastructureError(Reason.PROVIDER, "\n".join(map(str, failures)))
    if raised:
        raise (failures or raised)[0]
