"""Follows a job's services from node 0: their start, their readiness, and the moment before they are stopped."""

from __future__ import annotations

import math
from collections.abc import Callable

from .links import Message
from .reasons import how_it_ended
from .rounds import Participants

_SECONDS_TO_FREEZE = 15


class Serving:
    """The services of all nodes, as node 0 sees them. Making the object orders their start.

    `fail` is called with a message and a node when a service ends by itself, or is not ready in time.
    """

    def __init__(self, participants: Participants, order: Message, fail: Callable[[str, int], None]) -> None:
        self._participants, self._fail = participants, fail
        self._spec, self._clock = participants.spec, participants.clock
        self.order = order
        self.ready = False
        self._began = self._clock()
        self._started: set[int] = set()
        self._frozen: set[int] = set()
        self._freeze_deadline = math.inf
        participants.tell_all({"type": "serve", **order})

    def hear(self, node: int, message: Message) -> None:
        kind = message["type"]
        if kind == "service-started":
            self._started.add(node)
            if len(self._started) == self._spec.max_nodes:
                self._participants.nodes[0]({"type": "await-readiness"})
        elif kind == "service-ready":
            self.ready = True
        elif kind == "service-frozen":
            self._frozen.add(node)
        elif kind == "service-ended":
            when = "while the command ran" if self.ready else "before the command could start"
            advice = "" if message["exit_code"] else ". It has to run until muster stops it, after the command"
            self._fail(f"the service on node {node} {how_it_ended(message['exit_code'])} {when}{advice}", node)

    def tick(self) -> None:
        if not self.ready and self._clock() - self._began >= self._spec.launch_timeout:
            self._fail(f"`ready` did not succeed within `start-timeout` ({self._spec.launch_timeout:g}s)", 0)

    def freeze(self, with_stacks: bool) -> bool:
        """Has every service save its coverage, and returns whether all have. It is called until they have.

        None is stopped before that, since the others would die of its loss.
        """
        if self._freeze_deadline == math.inf:
            self._freeze_deadline = self._clock() + _SECONDS_TO_FREEZE
            self._participants.tell_all({"type": "freeze-service", "with_stacks": with_stacks})
        return self._frozen >= set(self._participants.nodes) or self._clock() >= self._freeze_deadline
