"""Deleting what earlier runs of this repository left behind."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from muster import console, ownership
from muster.errors import MusterError
from muster.ownership import Tags
from muster.providers.protocol import Inventory, Owned, Provider
from muster.steps.cleanup import KEEP_LOOKUP, kept_lanes, lane_of
from muster.steps.removal import Removal, finish, label

# A run's own sweep must not hold the run up.
_IN_PASSING = 10


class Sweep:
    """Deletes what has expired and, unless it is being kept, what `ended` says belongs to a finished attempt."""

    def __init__(
        self,
        provider: Provider,
        repo: str,
        *,
        ended: Callable[[Tags], bool] = lambda tags: False,
        dry_run: bool = False,
    ) -> None:
        self._provider, self._tags, self._ended, self._dry_run = provider, ownership.repo_tags(repo), ended, dry_run
        self._jobs: Removal | None = None
        # {label: why it goes}, and the labels of what stays.
        self.doomed: dict[str, str] = {}
        self.spared: set[str] = set()

    def run(self, *, wait: bool, seconds: float | None = None) -> None:
        """Goes on past a failure, and then raises InfrastructureError."""

        def start(what: str, inventory: Callable[[], Inventory], kept: Callable[[Owned, list[Owned]], bool]) -> Removal:
            def choose(found: list[Owned]) -> list[Owned]:
                chosen = [each for each in found if self._goes(each, lambda owned: kept(owned, found))]
                return [] if self._dry_run else chosen

            return Removal(what, inventory, self._tags, choose, wait=wait, seconds=seconds)

        cluster, pools = self._provider.cluster, self._provider.pools
        self._jobs = start("the cluster's jobs", cluster.connect, lambda job, jobs: lane_of(job) in kept_lanes(jobs))
        removals = [self._jobs]
        if pools is not None:
            removals.append(start("the pools", lambda: pools, lambda pool, _: self._pool_is_kept(pool)))
        if isinstance(cluster, Inventory):
            # Whether a job in there is kept cannot be seen from outside, so such a cluster stays until it expires.
            removals.append(start("the clusters", lambda: cluster, lambda owned, _: ownership.KEEP in owned.tags))
        finish(removals)

    def _goes(self, owned: Owned, kept: Callable[[Owned], bool]) -> bool:
        name = label(owned)
        if name in self.doomed:
            return True
        expires = ownership.epoch(owned.tags, ownership.EXPIRES)
        if expires is not None and expires < time.time():
            self.doomed[name] = f"expired at {time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime(expires))}"
        elif self._ended(owned.tags) and not kept(owned):
            self.doomed[name] = f"attempt {owned.tags[ownership.ATTEMPT]} of run {owned.tags[ownership.RUN]} is over"
        else:
            self.spared.add(name)
            return False
        self.spared.discard(name)
        return True

    def _pool_is_kept(self, pool: Owned) -> bool:
        if ownership.KEEP not in pool.tags:
            return False
        assert self._jobs is not None
        jobs = self._jobs.first_listing(KEEP_LOOKUP)
        return jobs is None or lane_of(pool) in kept_lanes(jobs)


def sweep_expired(provider: Provider, repo: str) -> None:
    """What each run does in passing. Never raises: a cluster that is out of reach is the run's own to report."""
    sweep = Sweep(provider, repo)

    def work() -> None:
        try:
            sweep.run(wait=False, seconds=_IN_PASSING)
        except MusterError as error:
            if sweep.doomed:
                console.warning(f"while sweeping what earlier runs left behind: {error}")
        else:
            for name, why in sweep.doomed.items():
                console.warning(f"deleting {name}, which an earlier run left behind: it {why}")

    thread = threading.Thread(target=work, name="sweep", daemon=True)
    thread.start()
    thread.join(_IN_PASSING)
