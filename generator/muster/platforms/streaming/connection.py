"""Connects to one node: the payload goes in once, and the node's files come out until all have been fetched."""

from __future__ import annotations

import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from muster.agent.events import Fault
from muster.agent.follow import HEARTBEAT_SECONDS, Decoder, Heartbeat, Manifest
from muster.agent.reasons import Reason
from muster.agent.spec import Spec
from muster.core.errors import MusterError, TryAgain
from muster.core.threads import Stop
from muster.model.backend import Damaged, Payload
from muster.platforms.streaming.threads import ObserverThreads

# A smaller payload is sent sooner than the other nodes could wait for the first.
_RELAY_FROM_BYTES = 8 << 20

_SILENCE_SECONDS = 5 * HEARTBEAT_SECONDS
_MOST_DAMAGED_TRIES = 8
# More uploads at once would only share the same uplink, and time out together.
_uploads = threading.BoundedSemaphore(8)


class Execution(Protocol):
    """A command that runs on a node. Its methods raise TryAgain if the stream is cut, or silent for too long."""

    exit_code: int | None

    @property
    def errors(self) -> str:
        """The end of what the command wrote to stderr."""

    def write(self, data: bytes) -> None:
        """Sends the bytes to its stdin."""

    def output(self) -> Iterator[bytes]:
        """Yields stdout as it comes, until the command has ended and `exit_code` is set."""


@dataclass
class Relay:
    """Lets a job's nodes take the payload from the first of them, so that it is uploaded only once.

    A connection holds `turn` while it uploads. `source` is the address and port of a node that has the payload.
    """

    turn: threading.Lock = field(default_factory=threading.Lock)
    source: tuple[str, int] | None = None


def relay_for(payload: Payload, nodes: int) -> Relay | None:
    """Returns a Relay where one would save time."""
    return Relay() if nodes > 1 and payload.size >= _RELAY_FROM_BYTES else None


class NodeConnection(ABC):
    """Sends the payload to one node and follows its files, through any outage, until it is `collected` or closed.

    `spec` says which node that is, and `subject` names it in messages. Whether it is lost is for the connection's owner
    to say. The words that the node answers with are those of agent/receiver.py.
    """

    # The exit code with which the receiver itself says that it has failed.
    receiver_failed = 1

    def __init__(
        self,
        threads: ObserverThreads,
        subject: str,
        spec: Spec,
        payload: Payload,
        *,
        follow: bool = True,
        relay: Relay | None = None,
    ) -> None:
        self.node = spec.position.node
        self.collected = False
        # By time.monotonic().
        self.last_heard = time.monotonic()
        # Why the last try failed; empty while the stream works.
        self.failure = ""
        self._threads, self._subject = threads, subject
        self._spec, self._payload, self._follows = spec, payload, follow
        self._relay = relay
        self._stop = Stop()
        self._failures = 0
        self._was_fed = False
        threads.spawn(self._run)

    def close(self) -> None:
        self._stop.set()

    @abstractmethod
    def _start_receiver(self, stop: Stop, silence: float) -> AbstractContextManager[Execution]:
        """Starts the command that receives the payload, and then follows the node's files."""

    @abstractmethod
    def _is_forbidden(self, error: MusterError) -> bool:
        """Says whether the error is for want of a right, which no further try would have."""

    def _run(self) -> None:
        damaged_tries = 0
        with self._threads.stop.interrupting(self.close):
            while not self._stop.is_set():
                try:
                    return self._attach()
                except Damaged as error:
                    damaged_tries += 1
                    self.failure = str(error)
                    if damaged_tries == _MOST_DAMAGED_TRIES:
                        return self._give_up(Reason.NO_EVIDENCE, "cannot exchange files with")
                except MusterError as error:
                    self.failure = str(error)
                    if self._is_forbidden(error):
                        return self._give_up(Reason.PERMISSION, "may not exec into")
                self._failures += 1
                self._stop.back_off(self._failures)
        return None

    def _give_up(self, reason: Reason, what: str) -> None:
        self._threads.emit(Fault(reason, f"muster {what} {self._subject}: {self.failure}", self.node, gone=True))

    def _attach(self) -> None:
        # A node that is merely slow gets longer each time.
        silence = _SILENCE_SECONDS * min(1 + self._failures, 6)
        with self._start_receiver(self._stop, silence) as execution:
            output = execution.output()
            word = self._line(output)
            if word == b"hungry" and self._was_fed:
                # It has been made anew, and would run the command a second time.
                self.failure = "it was restarted before its files were fetched"
                self._give_up(Reason.NO_EVIDENCE, "lost the run in")
                return
            if word == b"hungry":
                word = self._send_payload(execution, output)
            self._was_fed |= word == b"fed"
            if word == b"fed" and not self._follows:
                return
            if word == b"fed":
                execution.write(json.dumps(self._threads.offsets(self.node)).encode() + b"\n")
                self._follow(output)
            if self.collected:
                return
            if execution.exit_code == self.receiver_failed:
                raise Damaged(execution.errors.rpartition("\n")[2])
            raise TryAgain(f"the command on {self._subject} ended with {execution.exit_code}. {execution.errors}")

    def _send_payload(self, execution: Execution, output: Iterator[bytes]) -> bytes:
        """Sends the payload, and returns the receiver's next word.

        Only the first try goes through the relay, so any fault of the relay costs one try.
        """
        relay, self._relay = self._relay, None
        if relay is None:
            self._upload(execution)
            return self._line(output)
        with relay.turn:
            if relay.source is None:
                self._upload(execution, share=True)
                word, _, port = self._line(output).partition(b" ")
                relay.source = (self._spec.position.address, int(port)) if port.isdigit() else None
                return word
        self._send_header(execution, peer=relay.source)
        return self._line(output)

    def _send_header(self, execution: Execution, **more: object) -> None:
        payload, spec = self._payload, self._spec
        header = {"size": payload.size, "sha256": payload.sha256, "spec": spec.to_json().decode(), "token": spec.token}
        execution.write(json.dumps(header | more).encode() + b"\n")

    def _upload(self, execution: Execution, **more: object) -> None:
        with _uploads, self._payload.path.open("rb") as file:
            self._send_header(execution, **more)
            try:
                while block := file.read(1 << 20):
                    execution.write(block)
                    self.last_heard = time.monotonic()
            except TryAgain:
                pass  # if the receiver ended, as on a full disk, the next read says why

    def _follow(self, output: Iterator[bytes]) -> None:
        decoder = Decoder()
        for data in output:
            self.last_heard, self.failure, self._failures = time.monotonic(), "", 0
            try:
                frames = list(decoder.feed(data))
            except ValueError as error:
                raise Damaged(str(error)) from error
            for frame in frames:
                if not isinstance(frame, Heartbeat):
                    self._threads.write(self.node, frame)
                if isinstance(frame, Manifest):
                    self.collected = True
                    return

    def _line(self, output: Iterator[bytes]) -> bytes:
        """Returns the receiver's next line. It writes nothing after a line until it has been answered."""
        line = b""
        for data in output:
            line, self.last_heard = line + data, time.monotonic()
            if line.endswith(b"\n"):
                break
        return line.strip(b".\n")
