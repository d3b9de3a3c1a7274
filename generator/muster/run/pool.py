"""Gets a lane its nodes: it takes the first request that has capacity, and deletes each one that failed."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from muster.agent.reasons import Reason
from muster.core import console
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.files import write_atomically
from muster.core.ownership import Owner
from muster.core.retry import Pending, SparingPace, poll_interval
from muster.model.provider import NoCapacity, Pools, Ready, Refused, Request, Revoked, Shape
from muster.run.deletion.by_tags import UNTIL_GONE, Deletion

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0
# The seconds before each further request for a pool that keeps being taken away before any job has had it.
_PAUSES_AFTER_REVOCATION = (0, 2, 8)


@dataclass
class _PoolProgress:
    """Which request the lane has come to, and what became of the earlier ones."""

    # The time in the current request's tags.
    now: float
    generation: int = 0
    choice: int = 0
    sent: bool = False
    # What each earlier choice of this generation was told.
    shortages: list[str] = field(default_factory=list)
    # Pools that were given up and may still exist.
    abandoned: list[str] = field(default_factory=list)
    # Whether one of those may have held quota when the current request was sent.
    crowded: bool = False
    awaiting_quota: bool = False
    # Whether a job has had all its nodes from the current pool.
    served: bool = False
    # How many pools were taken away since a job last had one.
    revocations: int = 0


class LanePool:
    """The pool of one lane, through fallbacks and replacements.

    The next process goes on from what is kept in `folder`.
    """

    def __init__(self, pools: Pools, shape: Shape, owner: Owner, folder: Path) -> None:
        self._pools, self._shape, self._owner = pools, shape, owner
        self._state: Pending | Ready = Pending()
        self._being_deleted: set[str] = set()
        self._next_request = 0.0
        # Lanes share a cloud's rate limit, so refused calls and listings of abandoned pools each back off.
        self._retries, self._listings = SparingPace(), SparingPace()
        self._file = folder / "pool.json"
        stored = json.loads(self._file.read_text()) if self._file.exists() else {"now": time.time()}
        self._progress = _PoolProgress(**stored)
        self._select_request()

    @property
    def request(self) -> Request:
        """The current request, which changes with each fallback and replacement."""
        return self._requests[self._progress.choice]

    def begin(self) -> None:
        """Sends the request. If the cluster is busy, `poll` goes on trying."""
        self._next_poll, self._retries = 0.0, SparingPace()
        self.poll()

    def poll(self) -> Pending | Ready:
        """Returns the pool's state, asking the provider only now and then.

        It may fall back, so never call it during a job.
        """
        if time.monotonic() >= self._next_poll and self._retries.is_due():
            try:
                self._state = self._advance()
                self._retries = SparingPace()
            except TryAgain as error:
                self._retries.note_call()
                self._state = Pending(str(error))
            pause = poll_interval(time.monotonic() - self._since, _LONGEST_PAUSE)
            self._next_poll = time.monotonic() + max(_SHORTEST_PAUSE, pause)
        return self._state

    def mark_in_use(self) -> None:
        """Notes that a job has its nodes. A missing one is then lost and not late, so `poll` replaces the pool."""
        self._progress.served, self._progress.revocations, self._next_poll = True, 0, 0.0
        self._save()
        # Nobody polls during the job, and a failed pool can hold some nodes while its cloud refuses to delete it.
        if names := set(self._progress.abandoned) - self._being_deleted:
            self._being_deleted |= names
            Deletion(
                "the failed pools",
                lambda: self._pools,
                self._owner.selector(),
                lambda found: [each for each in found if each.name in names],
                wait=False,
                seconds=UNTIL_GONE,
                in_cloud=True,
            )

    def replace(self) -> None:
        """Gives up the pool, and asks for a new one."""
        self._start_again()
        self.begin()

    def _start_again(self) -> None:
        """Gives up the current pool, and goes back to the first choice."""
        self._abandon()
        self._progress.generation += 1
        self._progress.choice, self._progress.shortages = 0, []
        self._select_request()
        self._save()

    def _advance(self) -> Pending | Ready:
        progress = self._progress
        while True:
            self._delete_abandoned()
            if progress.awaiting_quota and progress.abandoned:
                return Pending("waiting for the previous pool to give back its quota")
            if not progress.sent:
                if time.monotonic() < self._next_request:
                    return Pending("pausing, since the previous pool was taken away")
                self._send()
            state = self._pools.poll(self.request)
            if isinstance(state, Revoked) or (progress.served and not isinstance(state, Ready)):
                self._replace_lost(state.message)
            elif isinstance(state, Pending | Ready):
                return state
            elif isinstance(state, NoCapacity):
                self._fall_back(state)
            else:
                self._refused(state)

    def _replace_lost(self, why: str) -> None:
        """Starts again after a pause. Raises InfrastructureError if too many pools in a row have come to nothing."""
        progress = self._progress
        earlier = progress.revocations
        progress.revocations += not progress.served
        self._start_again()
        if earlier >= len(_PAUSES_AFTER_REVOCATION):
            self._delete_abandoned()
            raise InfrastructureError(Reason.PROVIDER, f"{earlier + 1} pools in a row could not be used: {why}")
        self._next_request = time.monotonic() + _PAUSES_AFTER_REVOCATION[earlier]
        console.warning(f"replacing the pool, which has lost a node: {why}")

    def _send(self) -> None:
        progress = self._progress
        progress.crowded, progress.awaiting_quota = bool(progress.abandoned), False
        self._save()
        self._pools.begin(self.request)
        progress.sent = True
        self._save()

    def _fall_back(self, state: NoCapacity) -> None:
        progress = self._progress
        shortage = f"{self.request.description}: {state.message}"
        self._abandon()
        if progress.choice + 1 == len(self._requests):
            self._delete_abandoned()
            tried = "".join(f"\n  {each}" for each in [*progress.shortages, shortage])
            raise InfrastructureError(
                Reason.NO_CAPACITY,
                f"no capacity for node type {self._shape.node_type.name}; list more machine types or zones{tried}",
            )
        progress.shortages.append(shortage)
        progress.choice += 1
        self._select_request()
        self._save()
        console.warning(f"no capacity for {shortage}\ntrying {self.request.description}")

    def _refused(self, state: Refused) -> None:
        progress = self._progress
        self._abandon()
        if state.reason is not Reason.QUOTA or not progress.crowded:
            self._delete_abandoned()
            raise InfrastructureError(state.reason, state.message)
        # The lane's own earlier pool may be what fills the quota.
        progress.generation += 1
        progress.awaiting_quota = True
        self._select_request()
        self._save()

    def _abandon(self) -> None:
        self._progress.abandoned.append(self.request.name)
        self._progress.sent = self._progress.served = False
        self._progress.now = time.time()
        self._listings = SparingPace()

    def _delete_abandoned(self) -> None:
        """Asks for the deletion of the pools that were given up.

        If that fails, the lane's cleanup finds them by their tags.
        """
        progress = self._progress
        if not progress.abandoned or not self._listings.is_due():
            return
        self._listings.note_call()
        try:
            left = [each for each in self._pools.find(self._owner.selector()) if each.name in progress.abandoned]
        except InfrastructureError:
            return
        progress.abandoned = [each.name for each in left]
        for owned in left:
            try:
                if not owned.deleting:
                    self._pools.begin_delete(owned)
            except InfrastructureError:
                continue

    def _select_request(self) -> None:
        progress = self._progress
        self._requests = self._pools.requests(self._shape, self._owner, progress.now, progress.generation)
        self._state = Pending()
        self._since, self._next_poll = time.monotonic(), 0.0

    def _save(self) -> None:
        write_atomically(self._file, json.dumps(asdict(self._progress)))
