"""The conductor runs on node 0, and decides for all nodes when to launch, relaunch, stop and end."""

from __future__ import annotations

import functools
import itertools
import shlex
import socket
import time
from collections.abc import Callable

from .events import Event, Fault, Gathered, Launched, PeerLost, Retried
from .links import Message, reserve_port
from .pytest_rounds import PytestRound
from .reasons import Reason
from .retries import Tries
from .rounds import ElasticRound, FixedRound, Participants, Round
from .serving import Serving
from .spec import Spec

Tell = Callable[[Message], None]


class Conductor:
    """Turns the nodes' messages and the passing of time into orders. It never waits: its owner calls `tick`."""

    def __init__(self, spec: Spec, emit: Callable[[Event], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._spec, self._emit, self._clock = spec, emit, clock
        self._participants = Participants(spec, self._emit_of_round, clock)
        self._joined: dict[int, Tell] = {}
        self._addresses: dict[int, str] = {}
        self._created = self._last_output = self._clock()
        # When enough nodes had come, or the latest retry began. `timeout` counts from here.
        self._gathered: float | None = None
        self._round: Round | None = None
        self._serving: Serving | None = None
        self._launch_order: Message = {}
        self._ports: list[socket.socket] = []
        self._service_port: socket.socket | None = None
        self._groups = (f"launch-{number}" for number in itertools.count(1))
        self._tries = Tries(len(spec.role().pytest or [None]), spec.test_retries)
        self._abandoned = False
        self._end_order: Message | None = None

    def join(self, node: int, address: str, tell: Tell) -> None:
        """Takes in a node that has reached node 0. `tell` sends it an order."""
        if self._end_order:
            tell(self._end_order)
        self._joined[node], self._addresses[node] = tell, address
        if self._gathered is None and len(self._joined) >= self._spec.min_nodes:
            self._gathered = self._clock()
            self._emit(Gathered())

    def all_joined(self) -> bool:
        return len(self._addresses) >= self._spec.min_nodes

    def lose(self, node: int) -> None:
        """Drops a node whose link has closed. Only an elastic job with enough other nodes goes on."""
        self._joined.pop(node, None)
        self._participants.nodes.pop(node, None)
        if self._end_order:
            return
        self._emit(PeerLost(0, node))
        if not self._spec.elastic or (self._gathered is not None and len(self._joined) < self._spec.min_nodes):
            self._abandon(Reason.NODE_LOST, f"node {node} was lost")
        elif isinstance(self._round, ElasticRound):
            self._round.regroup_without(node)

    def hear(self, node: int, message: Message) -> None:
        kind = message["type"]
        if self._end_order or node not in self._joined:
            return
        if kind == "output":
            self._last_output = self._clock()
        elif kind == "ready":
            self._participants.nodes[node] = self._joined[node]
            if self._round and not self._abandoned:  # late, to an elastic job
                self._joined[node]({**self._launch_order, "hosts": self._hosts()})
        elif kind == "not-ready":
            self._abandon(Reason.SETUP, f"node {node} could not be set up")
        elif kind == "launcher-failed":
            self._abandon(Reason.LAUNCHER, f"the launcher gave up on node {node}")
        elif kind == "for-launcher":
            self._joined.get(message["to"], lambda _: None)(message)
        elif self._serving and kind.startswith("service-"):
            self._serving.hear(node, message)
        elif self._round and (self._spec.elastic or message.get("group", self._round.group) == self._round.group):
            self._tries.hear(message, in_test=bool(self._round.current_test()), stopping=self._round.stopping)
            self._round.hear(node, message)

    def tick(self) -> None:
        """Does what is due: enforces a deadline, starts the next round, or ends the job."""
        if self._end_order:
            return
        if self._round:
            self._round.tick()
        if self._serving:
            self._serving.tick()
        if self._round and not self._round.over:
            self._check_deadlines()
        elif self._abandoned:
            self._end(finished=False)
        elif self._round:
            self._continue_after(self._round)
        elif 0 not in self._participants.nodes or len(self._participants.nodes) < self._spec.min_nodes:
            self._check_deadlines()
        elif self._spec.serve and not self._serving:
            self._start_services()
        elif self._serving and not self._serving.ready:
            self._check_deadlines()
        else:
            self._start_round()

    def _emit_of_round(self, event: Event) -> None:
        if isinstance(event, Fault):
            self._tries.give_up()  # no retry within this job could make it pass
        self._emit(event)

    def _continue_after(self, ended: Round) -> None:
        retries = self._tries.number
        if (isinstance(ended, PytestRound) and ended.needs_relaunch()) or self._tries.advance():
            if self._tries.number > retries:
                self._gathered = self._clock()
            self._start_round()
        else:
            self._end(finished=True)

    def _start_services(self) -> None:
        self._service_port = reserve_port(self._spec.position.address)
        order = {"hosts": self._hosts(), "spare_port": self._service_port.getsockname()[1]}
        self._serving = Serving(self._participants, order, functools.partial(self._fail, Reason.SERVICE))

    def _start_round(self) -> None:
        spec, group, sessions = self._spec, next(self._groups), self._spec.role().pytest
        tries, session = self._tries, self._tries.session
        tries.begin_launch()
        if spec.elastic:
            self._round = ElasticRound(self._participants, group)
        elif sessions:
            self._round = PytestRound(self._participants, group, session)
            label = shlex.join(sessions[session.index])
            self._emit(Launched(group, spec.world_size, label, session.index))
            if tries.number:
                self._emit(Retried(group, tries.number, tries.why_all))
        else:
            self._round = FixedRound(self._participants, group)
            self._emit(Launched(group, spec.world_size))
        earlier, self._ports = self._ports, [reserve_port(spec.position.address) for _ in range(3)]
        for reservation in earlier:
            reservation.close()
        self._last_output = self._clock()
        self._launch_order = {
            "type": "launch",
            "group": group,
            "hosts": self._hosts(),
            "port": self._ports[0].getsockname()[1],
            "spare_port": self._ports[1].getsockname()[1],
            "store_port": self._ports[2].getsockname()[1],
            "session": session.index,
            "done": list(session.done),
            **(self._serving.order if self._serving else {}),
        }
        self._participants.tell_all(self._launch_order)

    def _hosts(self) -> list[str]:
        return [self._addresses[node] for node in sorted(self._participants.nodes)]

    def _check_deadlines(self) -> None:
        spec, now = self._spec, self._clock()
        if self._gathered is None:
            if now - self._created >= spec.start_timeout:
                came = f"only {len(self._joined)} of {spec.min_nodes} nodes reached node 0"
                self._fail(Reason.START_TIMEOUT, f"{came} within `start-timeout` ({spec.start_timeout:g}s)")
        elif now - self._gathered >= spec.timeout:
            what = "the job" if self._round else "the wait for `ready`" if self._serving else "the nodes' set-up"
            self._fail(Reason.TIMEOUT, f"{what} did not end within `timeout` ({spec.timeout:g}s)")
        elif self._round and spec.silence_timeout and now - self._last_output >= spec.silence_timeout:
            self._fail(Reason.SILENCE, f"no rank printed anything for `silence-timeout` ({spec.silence_timeout:g}s)")

    def _fail(self, reason: Reason, message: str, node: int | None = None) -> None:
        if not self._abandoned:
            self._emit(Fault(reason, message, node))
            self._abandon(reason, message)

    def _abandon(self, reason: Reason, message: str) -> None:
        self._abandoned = True
        if self._round:
            self._round.stop(reason, message)

    def _end(self, finished: bool) -> None:
        if self._serving and not self._serving.freeze(with_stacks=not finished):
            return
        self._end_order = {"type": "end", "finished": finished}
        for tell in self._joined.values():
            tell(self._end_order)
