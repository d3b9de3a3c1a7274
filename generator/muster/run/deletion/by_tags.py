"""Deletes what a run made, finding it by its tags alone. The other layers of cleanup are built on this."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable

from muster.agent.reasons import Reason
from muster.core import console, ownership
from muster.core.errors import InfrastructureError, MusterError, Throttled, TryAgain
from muster.core.ownership import Owner, Tags, matches
from muster.core.retry import poll_interval, sparing_pauses
from muster.core.threads import in_background
from muster.model.provider import Access, ClusterGone, Inventory, Owned, PartlyListed, Provider
from muster.model.result import Cleanup

# How long a pool that may be kept waits for the cluster to say whether it is.
KEEP_LOOKUP = 20

# Seconds. A GKE cluster can refuse for 35 minutes, while a pool's creation fails.
UNTIL_GONE = 3600
UNTIL_ACCEPTED = 300
# How long a listing may fail without a break, as a share of the time allowed and at least in seconds.
_OUTAGE_SHARE, _SHORT_OUTAGE = 1 / 15, 90
_LONGEST_PAUSE = 10.0
_REMINDER = 60


def lane_of(owned: Owned) -> tuple[str | None, ...]:
    """Returns the run, attempt, suite and lane that a thing belongs to."""
    return tuple(owned.tags.get(key) for key in (ownership.RUN, ownership.ATTEMPT, ownership.SUITE, ownership.LANE))


def kept_lanes(jobs: Iterable[Owned]) -> set[tuple[str | None, ...]]:
    """Returns the lanes in which one of these jobs has failed, and still holds its nodes."""
    return {lane_of(job) for job in jobs if ownership.seconds_kept(job.tags)}


def lanes_no_longer_kept(jobs: list[Owned]) -> set[tuple[str | None, ...]]:
    """Returns the lanes that one of these jobs has held, and whose `keep` has run out."""
    return {lane_of(job) for job in jobs if ownership.epoch(job.tags, ownership.KEPT_UNTIL)} - kept_lanes(jobs)


def delete_tagged(
    provider: Provider, tags: Tags, *, wait: bool, force: bool = False, seconds: float | None = None
) -> Cleanup:
    """Deletes jobs and pools side by side, going on past a failure, and then raises InfrastructureError.

    A lane whose job is being kept is left alone unless `force`. `seconds` shortens the wait.
    """
    spared: set[str] = set()

    def unless_kept(found: list[Owned], jobs: list[Owned]) -> list[Owned]:
        kept = set() if force else kept_lanes(jobs)
        held = [each for each in found if lane_of(each) in kept]
        spared.update(label(each) for each in held if ownership.KEPT_UNTIL in each.tags or each.kind == "pool")
        return [each for each in found if lane_of(each) not in kept]

    def choose_pools(found: list[Owned]) -> list[Owned]:
        if force or not any(ownership.KEEP in each.tags for each in found):
            return found
        return unless_kept(found, jobs.first_listing(max(0, lookup_ends - time.monotonic())) or [])

    lookup_ends = time.monotonic() + KEEP_LOOKUP
    jobs = Deletion(
        "the cluster's jobs",
        lambda: provider.cluster.connect(),
        tags,
        lambda found: unless_kept(found, found),
        wait=wait,
        seconds=seconds,
    )
    deletions = [jobs]
    if (pools := provider.pools) is not None:
        deletions.append(
            Deletion("the pools", lambda: pools, tags, choose_pools, wait=wait, seconds=seconds, in_cloud=True)
        )
    await_deletions(deletions, f"To try again: {_command(tags)}")
    if spared:
        console.info(f"kept: {', '.join(sorted(spared))}. To end it now: {_command(tags)} --force")
        return "kept"
    return "deleted" if wait or not any(deletion.accepted for deletion in deletions) else "requested"


def delete_job(access: Access, name: str, *, wait: bool, seconds: float = 120) -> None:
    """Deletes all objects of one try of one cell, kept or not."""
    tags = {ownership.VERSION: "1", ownership.JOB: name}
    await_deletions([Deletion(f"job {name}", lambda: access, tags, wait=wait, seconds=seconds)])


def delete_older_jobs(access: Access, owner: Owner) -> None:
    """Deletes the jobs that another run with the same id has left in this lane, where they would hold its nodes."""

    def older(found: list[Owned]) -> list[Owned]:
        return [each for each in found if ownership.JOB in each.tags and each.tags.get(ownership.BEGAN) != owner.began]

    deletion = Deletion("older jobs", lambda: access, owner.selector(), older, wait=True, seconds=UNTIL_ACCEPTED)
    await_deletions([deletion])
    for name in deletion.accepted:
        console.warning(f"deleted {name}, which an earlier run with the id {owner.run} left behind")


def delete_clusters(provider: Provider, tags: Tags, *, wait: bool, force: bool = False) -> Cleanup:
    """Deletes the clusters that were made for a run, with all that is in them, unless a job in there is kept."""
    clusters = provider.cluster
    if not isinstance(clusters, Inventory):
        return "deleted"
    if not force:
        jobs = Deletion("the cluster's jobs", clusters.connect, tags, lambda found: [], wait=False, seconds=KEEP_LOOKUP)
        if kept_lanes(jobs.first_listing(KEEP_LOOKUP) or []):
            console.info("the cluster is kept for a failed job. To end it now: muster cluster down --force")
            return "kept"
    # A cluster may refuse until its pools are gone, so even an accepted request can take that long.
    deletion = Deletion("the clusters", lambda: clusters, tags, wait=wait, seconds=UNTIL_GONE, in_cloud=True)
    await_deletions([deletion], f"To try again: {_command(tags)}")
    return "deleted" if wait or not deletion.accepted else "requested"


def _command(tags: Tags) -> str:
    """Returns the command that deletes what has these tags."""
    named = {"--run": tags.get(ownership.RUN), "--repo": tags.get(ownership.REPO)}
    return " ".join(["muster pool delete", *(f"{option} {value}" for option, value in named.items() if value)])


def label(owned: Owned) -> str:
    return f"{owned.kind} {owned.name}"


class Deletion:
    """Deletes what carries `tags` and is picked by `choose`, in a thread that starts when it is made.

    Each inventory has its own, so that none can hold up another. With `wait` it lasts until all is gone, and otherwise
    until all requests are accepted. An inventory that is `in_cloud` is asked sparingly, as lanes share its calls.
    """

    def __init__(
        self,
        what: str,
        inventory: Callable[[], Inventory],
        tags: Tags,
        choose: Callable[[list[Owned]], list[Owned]] = list,
        *,
        wait: bool,
        seconds: float | None = None,
        in_cloud: bool = False,
    ) -> None:
        self._what, self._open, self._tags, self._choose, self._wait = what, inventory, tags, choose, wait
        self._seconds = (UNTIL_GONE if wait else UNTIL_ACCEPTED) if seconds is None else seconds
        self._in_cloud = in_cloud
        self._inventory: Inventory | None = None
        self._throttled: list[Owned] = []
        self._last_listed = self._last_reminder = time.monotonic()
        self._listed_or_ended = threading.Event()
        self._first: list[Owned] | None = None
        # All by label.
        self.accepted: dict[str, Owned] = {}
        self.failures: dict[str, InfrastructureError] = {}
        self._outstanding: dict[str, str] = {}
        self._work = in_background(self._run)

    def first_listing(self, seconds: float) -> list[Owned] | None:
        """Returns what was there at first, or None if the inventory could not be read within `seconds`."""
        self._listed_or_ended.wait(seconds)
        return self._first

    def join(self) -> None:
        self._work.result()

    def _run(self) -> None:
        began, sparing, is_first = time.monotonic(), sparing_pauses(), True
        try:
            while not self._round():
                waited = time.monotonic() - began
                if waited >= self._seconds:
                    for name, why in self._outstanding.items():
                        self.failures[name] = InfrastructureError(Reason.PROVIDER, f"{why} after {waited:.0f} s")
                    return
                self._remind()
                pause = next(sparing) if self._in_cloud else poll_interval(waited, _LONGEST_PAUSE)
                # On machines and on Slurm, a deletion is over by the time that it has been accepted.
                if not (is_first and self.accepted and not self._throttled):
                    time.sleep(min(pause, self._seconds - waited))
                is_first = False
        except ClusterGone:
            self._first = self._first or []
        except Exception as error:
            self.failures[self._what] = _as_failure(error)
        finally:
            self._listed_or_ended.set()

    def _round(self) -> bool:
        """Lists the inventory and asks for each deletion that is due. Returns whether there is nothing more to do."""
        if self._throttled:
            self._repeat_throttled()
            if self._throttled or not self._outstanding:
                return not self._outstanding
        try:
            found = self._list()
        except TryAgain as error:
            if time.monotonic() - self._last_listed > max(self._seconds * _OUTAGE_SHARE, _SHORT_OUTAGE):
                raise
            self._outstanding = {self._what: str(error)}
            return False
        self._outstanding = {}
        for owned in self._choose(found):
            if label(owned) not in self.failures:
                self._delete(owned)
        return not self._outstanding

    def _repeat_throttled(self) -> None:
        """Asks again for the deletions that were throttled, which come before a listing."""
        throttled, self._throttled = self._throttled, []
        for owned in throttled:
            del self._outstanding[label(owned)]
            self._delete(owned)
        self._last_listed = time.monotonic()

    def _list(self) -> list[Owned]:
        if self._inventory is None:
            self._inventory = self._open()
        try:
            listed = self._inventory.find(self._tags)
            self.failures.pop(self._what, None)
        except PartlyListed as error:
            listed, self.failures[self._what] = error.found, error
        # The last guard between a provider's mistake and a stranger's pool.
        found = [each for each in listed if matches(each.tags, self._tags)]
        self._last_listed = time.monotonic()
        if self._first is None:
            self._first = found
            self._listed_or_ended.set()
        return found

    def _delete(self, owned: Owned) -> None:
        assert self._inventory is not None
        name = label(owned)
        try:
            if not owned.deleting and (self._wait or name not in self.accepted):
                self._inventory.begin_delete(owned)
        except TryAgain as error:
            self._outstanding[name] = f"deletion is still refused ({error})"
            if isinstance(error, Throttled):
                self._throttled.append(owned)
        except Exception as error:
            self.failures[name] = _as_failure(error)
        else:
            self.accepted[name] = owned
            if self._wait:
                self._outstanding[name] = "it is still there"

    def _remind(self) -> None:
        if time.monotonic() - self._last_reminder >= _REMINDER:
            self._last_reminder = time.monotonic()
            for name, why in self._outstanding.items():
                console.info(f"waiting for {name} to go: {why}")


def _as_failure(error: Exception) -> InfrastructureError:
    if isinstance(error, InfrastructureError):
        return error
    return InfrastructureError(Reason.PROVIDER, str(error) if isinstance(error, MusterError) else repr(error))


def await_deletions(deletions: list[Deletion], advice: str = "") -> None:
    """Waits for all of them, and then raises if anything could not be deleted."""
    for deletion in deletions:
        deletion.join()
    failures = [each for deletion in deletions for each in deletion.failures.items()]
    if failures:
        lines = "".join(f"\n  {name}: {error}" for name, error in failures)
        lines += f"\n{advice}" if advice else ""
        raise InfrastructureError(failures[0][1].reason, f"could not delete what may still be running:{lines}")
