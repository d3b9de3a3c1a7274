"""Node 0's view of one launch on all nodes: when it is over, and when its remaining ranks must be stopped."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from .events import Event, GroupStopped, Notice
from .links import Message
from .reasons import Reason
from .spec import Spec

_SECONDS_TO_FREEZE = 12
_SECONDS_TO_KILL = 30


@dataclass
class Crew:
    """The nodes that take part, and are not lost."""

    spec: Spec
    emit: Callable[[Event], None]
    nodes: dict[int, Callable[[Message], None]] = field(default_factory=dict)

    def tell_all(self, message: Message) -> None:
        for tell in self.nodes.values():
            tell(message)


class Launch:
    """Stopping has two phases. No rank is killed until all have given their stacks, or they would show its death."""

    def __init__(self, crew: Crew, group: str) -> None:
        self.crew, self.group = crew, group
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
            self.crew.emit(GroupStopped(self.group, reason, message, self.current_test()))
            self._enter("freeze", _SECONDS_TO_FREEZE)

    def stop_after_grace(self, reason: Reason, message: str) -> None:
        if not self.stopping and not self._pending_stop:
            self._pending_stop = (reason, message)
            self._deadline = time.monotonic() + self.crew.spec.grace

    def cancel_stop(self) -> None:
        if not self.stopping:
            self._pending_stop, self._deadline = None, math.inf

    def hear(self, node: int, message: Message) -> None:
        if message["type"] == "did" and message["phase"] == self._phase:
            self._answered.add(node)

    def tick(self) -> None:
        due = time.monotonic() >= self._deadline
        if not self.stopping:
            if due and self._pending_stop:
                self.stop(*self._pending_stop)
        elif due or self._answered >= set(self.crew.nodes):
            if self._phase == "freeze":
                self._enter("kill", _SECONDS_TO_KILL)
            else:
                self.over = True

    def _enter(self, phase: str, seconds: float) -> None:
        self._phase, self._answered, self._deadline = phase, set(), time.monotonic() + seconds
        self.crew.tell_all({"type": phase})


class FixedLaunch(Launch):
    def __init__(self, crew: Crew, group: str) -> None:
        super().__init__(crew, group)
        self.everyone = set(range(crew.spec.world_size))
        self.ended: set[int] = set()
        self._blocked: dict[int, float] = {}
        self._next_question = 0.0

    def absent(self) -> set[int]:
        """Ranks that will join no collective that is under way."""
        return self.ended

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        if message["type"] == "rank-ended":
            self.ended.add(message["rank"])
            if not message["passed"]:
                self.stop_after_grace(Reason.EXIT_CODE, f"rank {message['rank']} failed")
            self.over |= self.ended == self.everyone
        elif message["type"] == "blocked":
            self._blocked[message["rank"]] = message["seconds"]

    def tick(self) -> None:
        super().tick()
        absent = self.absent()
        busy = self.everyone - absent
        now = time.monotonic()
        if not absent or not busy or self.stopping:
            self._blocked.clear()
            self._next_question = now + 0.5
        elif all(self._blocked.get(rank, 0) >= max(self.crew.spec.grace, 1) for rank in busy):
            self.stop(Reason.EARLY_EXIT, "the other ranks wait in a collective for one that has left")
        elif now >= self._next_question:
            self._next_question = now + 1
            self.crew.tell_all({"type": "blocked?", "ranks": sorted(busy)})


class ElasticLaunch(Launch):
    """torchrun regroups and restarts. The launch is over once all ranks of one group have passed."""

    def __init__(self, crew: Crew, group: str) -> None:
        super().__init__(crew, group)
        self._sizes: dict[str, int] = {}
        self._passed: dict[str, int] = {}
        self._last_group: dict[int, str] = {}

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        group = message.get("group", "")
        if message["type"] == "rank-started":
            self._last_group[node] = group
            if group not in self._sizes:
                nodes = message["world_size"] // self.crew.spec.processes
                self.crew.emit(Notice(f"elastic round {len(self._sizes) + 1} runs on {nodes} node(s)"))
                self._sizes[group] = message["world_size"]
        elif message["type"] == "rank-ended" and message["passed"]:
            self._passed[group] = self._passed.get(group, 0) + 1
            self.over |= self._passed[group] == self._sizes[group]

    def regroup_without(self, node: int) -> None:
        """After a silent loss the survivors would wait in their collective for ever."""
        if node in self._last_group:
            self.crew.tell_all({"type": "regroup", "group": self._last_group[node]})
