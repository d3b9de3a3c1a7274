"""A round is one start of the ranks, as node 0 sees it. It knows when it is over, and when to stop the ranks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .events import Event, GroupStopped, Notice
from .links import Message
from .reasons import Reason
from .spec import Spec

_SECONDS_TO_FREEZE = 12
_SECONDS_TO_KILL = 30
_SECONDS_TO_HEAR_OF_ALL = 20


@dataclass
class Participants:
    """The nodes that are ready and not lost, with the spec, the event log and the clock that all rounds share."""

    spec: Spec
    emit: Callable[[Event], None]
    clock: Callable[[], float]
    # {node: the function that sends it an order}
    nodes: dict[int, Callable[[Message], None]] = field(default_factory=dict)

    def tell_all(self, message: Message) -> None:
        for tell in self.nodes.values():
            tell(message)


class Round:
    """One start of the ranks, which can be stopped.

    Stopping has two phases, freeze and kill. No rank is killed until all have given their stacks, or they would show
    its death.
    """

    def __init__(self, participants: Participants, group: str) -> None:
        self.participants, self.group = participants, group
        self.spec, self.emit, self.clock = participants.spec, participants.emit, participants.clock
        self.over = False
        self._phase = ""
        self._answered: set[int] = set()
        self._deadline = math.inf
        self._pending_stop: tuple[Reason, str] | None = None

    @property
    def stopping(self) -> bool:
        return bool(self._phase)

    def current_test(self) -> str:
        return ""

    def stop(self, reason: Reason, message: str) -> None:
        if not self.stopping and not self.over:
            self.emit(GroupStopped(self.group, reason, message, self.current_test()))
            self._enter("freeze", _SECONDS_TO_FREEZE)

    def stop_after_grace(self, reason: Reason, message: str) -> None:
        """Stops the ranks unless they end by themselves within `grace`. The first reason that is given stays."""
        if not self.stopping and not self._pending_stop:
            self._pending_stop = (reason, message)
            self._deadline = self.clock() + self.spec.grace

    def cancel_stop(self) -> None:
        if not self.stopping:
            self._pending_stop, self._deadline = None, math.inf

    def hear(self, node: int, message: Message) -> None:
        if message["type"] == "did" and message["phase"] == self._phase:
            self._answered.add(node)

    def tick(self) -> None:
        due = self.clock() >= self._deadline
        if not self.stopping:
            if due and self._pending_stop:
                self.stop(*self._pending_stop)
        elif due or self._answered >= set(self.participants.nodes):
            if self._phase == "freeze":
                self._enter("kill", _SECONDS_TO_KILL)
            else:
                self.over = True

    def _enter(self, phase: str, seconds: float) -> None:
        self._phase, self._answered, self._deadline = phase, set(), self.clock() + seconds
        self.participants.tell_all({"type": phase})


class FixedRound(Round):
    """A round with a fixed number of ranks. It is over when all have ended, and stops those that wait in vain."""

    def __init__(self, participants: Participants, group: str) -> None:
        super().__init__(participants, group)
        self.all_ranks = set(range(participants.spec.world_size))
        self.ended: set[int] = set()
        # {rank: for how many seconds it has been in one collective}
        self._blocked: dict[int, float] = {}
        self._next_poll = 0.0
        # Ranks that wait for the others at their exit, that have begun to form a world, and that ended without.
        self.leaving: set[int] = set()
        self._joined: set[int] = set()
        self._never_joined: set[int] = set()
        # A launcher that says when it starts, as mpirun does, has the last word on its ranks.
        self._launcher_runs = False
        self._all_ended_by = math.inf
        self._launcher_is_moot = False
        self._absent: set[int] = set()
        self._absent_since = self.clock()

    def absent(self) -> set[int]:
        """Returns the ranks that will join no collective that is under way."""
        return self.ended | self.leaving

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        kind, rank = message["type"], message.get("rank", -1)
        if kind == "rank-ended":
            self.ended.add(rank)
            self._launcher_is_moot |= not message["passed"]
            if not message["passed"]:
                self.stop_after_grace(Reason.EXIT_CODE, f"rank {rank} failed")
        elif kind == "blocked":
            self._blocked[rank] = message["seconds"]
        elif kind == "rank-leaving":
            self.leaving = self.leaving | {rank} if message["state"] else self.leaving - {rank}
            if message["state"] == "raised":
                self.stop_after_grace(Reason.EXIT_CODE, f"rank {rank} failed")
        elif kind in ("rank-joined", "rank-never-joined"):
            (self._joined if kind == "rank-joined" else self._never_joined).add(rank)
            if self._joined and self._never_joined:
                self.stop_after_grace(Reason.EARLY_EXIT, "the other ranks wait in MPI_Init for one that has left")
        elif kind == "rank-unfinalized":
            self._launcher_is_moot = True
            self.stop_after_grace(Reason.EARLY_EXIT, f"rank {rank} exited without calling MPI_Finalize")
        elif kind == "launch-broke":
            self.stop(Reason.LAUNCHER, message["message"])
        elif kind in ("launcher-started", "launcher-ended"):
            self._launcher_runs = kind == "launcher-started"
            self._all_ended_by = math.inf if self._launcher_runs else self.clock() + _SECONDS_TO_HEAR_OF_ALL
        self.over |= self.ended == self.all_ranks and (self._launcher_is_moot or not self._launcher_runs)

    def tick(self) -> None:
        super().tick()
        if self.clock() >= self._all_ended_by:
            self.stop(Reason.LAUNCHER, "the launcher ended before all of its ranks had")
        absent = self.absent()
        busy = self.all_ranks - absent
        now = self.clock()
        if absent != self._absent:
            self._absent, self._absent_since = set(absent), now
        # A rank may have waited long for one that has only just done its part, and left.
        waits = (min(self._blocked.get(rank, 0), now - self._absent_since) for rank in busy)
        if not absent or not busy or self.stopping:
            self._blocked.clear()
            self._next_poll = now + 0.5
        elif min(waits) >= max(self.spec.grace, 1):
            self.stop(Reason.EARLY_EXIT, "the other ranks wait in a collective for one that has left")
        elif now >= self._next_poll:
            self._next_poll = now + 1
            self.participants.tell_all({"type": "blocked?", "ranks": sorted(busy)})


class ElasticRound(Round):
    """A round in which torchrun regroups and restarts the ranks. It is over once all of one group have passed."""

    def __init__(self, participants: Participants, group: str) -> None:
        super().__init__(participants, group)
        self._sizes: dict[str, int] = {}
        self._passed: dict[str, int] = {}
        self._last_group: dict[int, str] = {}

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        group = message.get("group", "")
        if message["type"] == "rank-started":
            self._last_group[node] = group
            if group not in self._sizes:
                nodes = message["world_size"] // self.spec.processes
                self.emit(Notice(f"elastic round {len(self._sizes) + 1} runs on {nodes} node(s)"))
                self._sizes[group] = message["world_size"]
        elif message["type"] == "rank-ended" and message["passed"]:
            self._passed[group] = self._passed.get(group, 0) + 1
            self.over |= self._passed[group] == self._sizes[group]

    def regroup_without(self, node: int) -> None:
        """Ends the group of a lost node. After a silent loss the others would wait in their collective for ever."""
        if node in self._last_group:
            self.participants.tell_all({"type": "regroup", "group": self._last_group[node]})
