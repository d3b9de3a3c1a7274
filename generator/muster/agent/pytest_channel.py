"""Hears a rank's pytest plugin, records its results, and passes on to node 0 what that has to know.

A test costs little only if few processes wake for it. So the plugin's results are read in batches, and it asks node 0
for the next test over a line of its own. It asks through this channel only after a message that has to arrive first.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from typing import Any

from .events import Event, Notice, RankCollected, TestReported, TestStarted, from_dict
from .links import Message
from .recorder import Recorder
from .threads import background

_SECONDS_BETWEEN_BATCHES = 0.02
_SECONDS_TO_CLOSE = 5


class PytestChannel:
    """The agent's end of one rank's channel. `line` is the rank's own to node 0, if it has one."""

    def __init__(
        self,
        orders: Message,
        group: str,
        line: socket.socket | None,
        recorder: Recorder,
        tell: Callable[[Message], None],
        with_short_paths: Callable[[str], str],
    ) -> None:
        self._orders, self._rank, self._group = orders, orders["rank"], group
        self._recorder, self._tell, self._with_short_paths = recorder, tell, with_short_paths
        self._socket, theirs = socket.socketpair()
        self._theirs = {"MUSTER_PYTEST_CHANNEL": theirs, **({"MUSTER_PYTEST_LINE": line} if line else {})}
        self._may_pause = line is not None
        self._events: list[Event] = []
        self._rank_ended = threading.Event()
        self._reader = background(self._read)

    def descriptors(self) -> dict[str, int]:
        """Returns what the rank has to inherit, by the variable in which it finds each."""
        return {variable: each.fileno() for variable, each in self._theirs.items()}

    def handed_over(self) -> None:
        for each in self._theirs.values():
            each.close()

    def send(self, message: Message) -> None:
        """Answers the plugin, which waits for it."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def finish(self) -> None:
        """Reads the rest, once the rank has ended."""
        self._rank_ended.set()
        self._reader.join(_SECONDS_TO_CLOSE)

    def _read(self) -> None:
        unfinished = bytearray()
        # Anything but a message ends the channel, and so the rank, since a result could be lost in it.
        with self._socket, contextlib.suppress(ValueError):
            while data := self._receive():
                whole, ended, rest = data.rpartition(b"\n")
                if ended:
                    self._hear_all(bytes(unfinished + whole).split(b"\n"))
                    unfinished.clear()
                unfinished += rest
        self._record()

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(1 << 20)
        except OSError:
            return b""

    def _hear_all(self, lines: list[bytes]) -> None:
        kind = ""
        for line in lines:
            message = json.loads(line)
            self._hear(kind := message.pop("type"), message)
        self._record()
        if self._may_pause and len(lines) > 1 and kind in ("started", "reported"):
            self._rank_ended.wait(_SECONDS_BETWEEN_BATCHES)

    def _hear(self, kind: str, fields: dict[str, Any]) -> None:
        rank, group = self._rank, self._group
        if kind == "started":
            self._events.append(TestStarted(rank, group, **fields))
        elif kind == "reported":
            fields["text"] = fields["text"] and self._with_short_paths(fields["text"])
            self._events.append(TestReported(rank, group, **fields))
            if fields["outcome"] == "failed":
                self._pass_on({"type": "test-failed", "test": fields["test"]})
        elif kind == "hello":  # twice, from a fork that has started afresh
            self.send(self._orders)
        elif kind == "event":
            self._events.append(from_dict({**fields, "rank": rank, "group": group}))
        elif kind == "notice":
            self._events.append(Notice(**fields))
        else:
            if kind == "collected":
                self._events.append(RankCollected(rank, group))
            self._pass_on({"type": kind, **fields})

    def _pass_on(self, message: Message) -> None:
        self._record()
        self._tell(message)

    def _record(self) -> None:
        if self._events:
            self._recorder.emit(*self._events)
            self._events.clear()
