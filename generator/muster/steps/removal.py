"""Emptying one inventory, in a thread of its own, so that no inventory can hold up another."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from muster import console
from muster.agent.reasons import Reason
from muster.errors import InfrastructureError, MusterError, TryAgain
from muster.ownership import Tags, matches
from muster.providers.protocol import ClusterGone, Inventory, Owned
from muster.steps.retrying import poll_interval

# Seconds. A GKE cluster can refuse for 35 minutes, while a pool's creation fails.
UNTIL_GONE = 3600
UNTIL_ACCEPTED = 300
# How long a listing may fail without a break, as a share of the time allowed and at least in seconds.
_OUTAGE_SHARE, _SHORT_OUTAGE = 1 / 15, 90
_LONGEST_PAUSE = 10.0
_REMINDER = 60


def label(owned: Owned) -> str:
    return f"{owned.kind} {owned.name}"


class Removal:
    """Deletes what carries `tags` and is picked by `choose`. It has started once it is made."""

    def __init__(
        self,
        what: str,
        inventory: Callable[[], Inventory],
        tags: Tags,
        choose: Callable[[list[Owned]], list[Owned]] = list,
        *,
        wait: bool,
        seconds: float | None = None,
    ) -> None:
        self._what, self._open, self._tags, self._choose, self._wait = what, inventory, tags, choose, wait
        self._seconds = (UNTIL_GONE if wait else UNTIL_ACCEPTED) if seconds is None else seconds
        self._inventory: Inventory | None = None
        self._started = self._last_listed = self._last_reminder = time.monotonic()
        self._asked = threading.Event()
        self._first: list[Owned] | None = None
        # All by label.
        self.accepted: dict[str, Owned] = {}
        self.failures: dict[str, InfrastructureError] = {}
        self._outstanding: dict[str, str] = {}
        self._thread = threading.Thread(target=self._run, name=f"remove {what}", daemon=True)
        self._thread.start()

    def first_listing(self, seconds: float) -> list[Owned] | None:
        """None if the inventory could not be read in time."""
        self._asked.wait(seconds)
        return self._first

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._round():
                elapsed = time.monotonic() - self._started
                if elapsed >= self._seconds:
                    for name, why in self._outstanding.items():
                        self.failures[name] = InfrastructureError(Reason.PROVIDER, f"{why} after {elapsed:.0f} s")
                    return
                self._remind()
                time.sleep(poll_interval(elapsed, _LONGEST_PAUSE))
        except ClusterGone:
            self._first = self._first or []
        except Exception as error:
            self.failures[self._what] = _as_failure(error)
        finally:
            self._asked.set()

    def _round(self) -> bool:
        """Whether there is nothing more to do."""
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

    def _list(self) -> list[Owned]:
        if self._inventory is None:
            self._inventory = self._open()
        # The last guard between a provider's mistake and a stranger's pool.
        found = [each for each in self._inventory.find(self._tags) if matches(each.tags, self._tags)]
        self._last_listed = time.monotonic()
        if self._first is None:
            self._first = found
            self._asked.set()
        return found

    def _delete(self, owned: Owned) -> None:
        assert self._inventory is not None
        name = label(owned)
        try:
            if not owned.deleting and (self._wait or name not in self.accepted):
                self._inventory.begin_delete(owned)
        except TryAgain as error:
            self._outstanding[name] = f"deletion is still refused ({error})"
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


def finish(removals: list[Removal], advice: str = "") -> None:
    """Waits for all of them, and then raises if anything could not be deleted."""
    for removal in removals:
        removal.join()
    failures = [each for removal in removals for each in removal.failures.items()]
    if failures:
        lines = "".join(f"\n  {name}: {error}" for name, error in failures)
        lines += f"\n{advice}" if advice else ""
        raise InfrastructureError(failures[0][1].reason, f"could not delete what may still be running:{lines}")
