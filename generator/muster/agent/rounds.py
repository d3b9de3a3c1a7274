"""A round is one start of the ranks, as node 0 sees it. It knows when it is over, and when to stop the ranks."""

from __future__ import annotations

import difflib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .events import Event, Fault, GroupStopped, Notice, TestsCollected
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
        self._any_failed = False

    def absent(self) -> set[int]:
        """Returns the ranks that will join no collective that is under way."""
        return self.ended | self.leaving

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        kind, rank = message["type"], message.get("rank", -1)
        if kind == "rank-ended":
            self.ended.add(rank)
            self._any_failed |= not message["passed"]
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
        elif kind == "launch-broke":
            self.stop(Reason.LAUNCHER, message["message"])
        elif kind in ("launcher-started", "launcher-ended"):
            self._launcher_runs = kind == "launcher-started"
            self._all_ended_by = math.inf if self._launcher_runs else self.clock() + _SECONDS_TO_HEAR_OF_ALL
        self.over |= self.ended == self.all_ranks and (self._any_failed or not self._launcher_runs)

    def tick(self) -> None:
        super().tick()
        if self.clock() >= self._all_ended_by:
            self.stop(Reason.LAUNCHER, "the launcher ended before all of its ranks had")
        absent = self.absent()
        busy = self.all_ranks - absent
        now = self.clock()
        if not absent or not busy or self.stopping:
            self._blocked.clear()
            self._next_poll = now + 0.5
        elif all(self._blocked.get(rank, 0) >= max(self.spec.grace, 1) for rank in busy):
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


@dataclass
class Session:
    """One argument list of pytest, over all the launches that it takes."""

    index: int
    done: list[str] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)


class PytestRound(FixedRound):
    """A round of pytest. Each rank reports before each test, and goes on only when all are at the same one."""

    def __init__(self, participants: Participants, group: str, session: Session) -> None:
        super().__init__(participants, group)
        self._session = session
        self._collected: dict[int, list[str]] = {}
        self._maxfail = 0
        # {rank: its report}, of the ranks that wait to be told whether to go on.
        self._between_tests: dict[int, Message] = {}
        self._test = ""
        self._test_deadline = math.inf
        self._tests_begun = 0
        self._complete = False

    def needs_relaunch(self) -> bool:
        """Says whether tests remain that a new start of the ranks should run."""
        remaining = self._tests_begun < len(self._collected.get(0, []))
        gave_up = 0 < self._maxfail <= len(self._session.failed)
        return self._tests_begun > 0 and remaining and not gave_up and not self._complete

    def current_test(self) -> str:
        return self._test

    def absent(self) -> set[int]:
        return super().absent() | set(self._between_tests)

    def hear(self, node: int, message: Message) -> None:
        super().hear(node, message)
        kind = message["type"]
        if kind == "collected":
            self._collected[message["rank"]], self._maxfail = message["tests"], message["maxfail"]
        elif kind == "test-failed":
            self._session.failed.add(message["test"])
            if message["test"] == self._test:
                self.stop_after_grace(Reason.TEST_FAILED, f"the test failed on rank {message['rank']}")
            else:
                self._session.done.append(message["test"])  # a collection error, to be reported once
        elif kind == "at-barrier":
            self._between_tests[message["rank"]] = message
        elif kind == "rank-ended" and self._test:
            self._session.failed.add(self._test)
        if self._between_tests and self.absent() == self.all_ranks and not self.stopping:
            self._decide_next_test()

    def tick(self) -> None:
        super().tick()
        if self.clock() >= self._test_deadline and self._test:
            self.stop(Reason.TIMEOUT, f"did not end within `test-timeout` ({self.spec.test_timeout:g}s)")

    def stop(self, reason: Reason, message: str) -> None:
        if self._test:
            self._session.failed.add(self._test)
        super().stop(reason, message)

    def _decide_next_test(self) -> None:
        reports = list(self._between_tests.values())
        self._between_tests, self._test = {}, ""
        upcoming = {each["test"] for each in reports}
        if self.ended or self.leaving or (not self._tests_begun and not self._collected_alike()):
            self._end_pytest()
        elif upcoming == {None}:
            self._complete = True
            self.cancel_stop()
            self.participants.tell_all({"type": "barrier-open", "go": False})
        # Ranks that failed in different places have left the process group in an unknown state.
        elif len(upcoming) > 1 or len({each["failure"] for each in reports}) > 1:
            self._end_pytest()
        else:
            self._begin_test(upcoming.pop(), own_store=any(each["left_group"] for each in reports))

    def _begin_test(self, test: str, own_store: bool) -> None:
        self.cancel_stop()
        self._test, self._tests_begun = test, self._tests_begun + 1
        self._session.done.append(test)
        self._test_deadline = self.clock() + (self.spec.test_timeout or math.inf)
        self.participants.tell_all({"type": "barrier-open", "go": True, "own_store": own_store})

    def _end_pytest(self) -> None:
        self.cancel_stop()
        self.participants.tell_all({"type": "barrier-open", "go": False})
        self.stop_after_grace(Reason.TEST_FAILED, "pytest did not end")

    def _collected_alike(self) -> bool:
        first = self._collected[0]
        other = next((rank for rank, tests in sorted(self._collected.items()) if tests != first), None)
        if other is None:
            self.emit(TestsCollected(self.group, first))
            return True
        lines = difflib.unified_diff(first, self._collected[other], "rank 0", f"rank {other}", n=1, lineterm="")
        what = "the same tests in another order" if sorted(first) == sorted(self._collected[other]) else "other tests"
        message = f"rank {other} collected {what} than rank 0. Tests and their parameters must not depend on the rank"
        excerpt = "\n".join(itertools.islice(lines, 60))
        self.emit(Fault(Reason.TESTS_DIFFER, message + " or on chance", excerpt=excerpt))
        return False
