"""Carries what a rank and mpirun's daemon say to each other, by which the ranks find their peers.

A line through the agent shows that a rank of any language has joined the world, or has aborted. mpirun hears neither of
an abort nor of a death, which it would answer by killing every rank before it has given its stack and its coverage.
"""

from __future__ import annotations

import contextlib
import re
import socket
import struct
from collections.abc import Callable, Mapping

from ..links import Link, Message, listen_on
from ..threads import background

_PMIX_SERVER = re.compile(r"(?<=tcp4://)([\d.]+):(\d+)")
_PMI_ABORT = re.compile(rb"cmd=abort\b")
# A message of PMIx has its size in the header, and begins with a count of 1, in one of two encodings, and its command.
_PMIX_HEADER = struct.Struct("!8xI4x")
_PMIX_ABORT = (b"\0\0\0\1\1", b"\2\1")
_BLOCK = 1 << 16


class Line:
    """One rank's line. `env` and `descriptors` are what the rank needs to reach it.

    This base class is for an mpirun that offers neither of the two kinds: the rank is on its own, and is not seen.
    """

    sees_joining = False

    def __init__(self, env: Mapping[str, str], on_join: Callable[[], None]) -> None:
        self.env = dict(env)
        self.descriptors: list[int] = []
        self.joined = False
        # It has joined, and is known not to have called MPI_Finalize.
        self.unfinalized = False
        self._on_join = on_join
        self._sockets: list[socket.socket] = []

    def hear(self, message: Message) -> None:
        """Takes a message from the rank's stub."""

    def finish(self) -> None:
        """Reads what a rank that has ended has left on the line."""

    def close(self) -> None:
        _close(self._sockets)

    def _join(self) -> None:
        if not self.joined:
            self.joined = True
            self._on_join()


class PmiLine(Line):
    """MPICH's line, which is a descriptor that only the stub has."""

    sees_joining = True

    def __init__(
        self, env: Mapping[str, str], on_join: Callable[[], None], on_abort: Callable[[], None], stub: Link
    ) -> None:
        super().__init__(env, on_join)
        self._ours, self._theirs = self._sockets = list(socket.socketpair())
        self.descriptors = [self._theirs.fileno()]
        self.env["PMI_FD"] = str(self._theirs.fileno())
        self._passing = background(self._pass_on, stub, on_abort)

    def finish(self) -> None:
        # MPICH's MPI_Abort waits for no answer, so it may still be on the line when its rank has exited with 0.
        _close([self._theirs])
        self._passing.join()

    def hear(self, message: Message) -> None:
        with contextlib.suppress(OSError):
            if message["pmi"]:
                self._ours.sendall(message["pmi"].encode("latin-1"))
            else:  # as after MPI_Finalize, upon which a second program would wait for ever
                self._ours.shutdown(socket.SHUT_WR)

    def _pass_on(self, stub: Link, on_abort: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):
            while data := self._ours.recv(_BLOCK):
                self._join()
                self.unfinalized = b"cmd=finalize" not in data
                if _PMI_ABORT.search(data):
                    on_abort()
                else:
                    stub.send({"pmi": data.decode("latin-1")})


class PmixLine(Line):
    """Open MPI's line, which is a TCP port of its daemon."""

    sees_joining = True

    def __init__(
        self, env: Mapping[str, str], on_join: Callable[[], None], on_abort: Callable[[], None], server: tuple[str, int]
    ) -> None:
        super().__init__(env, on_join)
        self._on_abort = on_abort
        listener = listen_on("127.0.0.1", 0)
        self._sockets = [listener]
        for name in _pmix_variables(env):
            self.env[name] = _PMIX_SERVER.sub(f"127.0.0.1:{listener.getsockname()[1]}", env[name])
        background(self._accept, listener, server)

    def _accept(self, listener: socket.socket, server: tuple[str, int]) -> None:
        finished: list[socket.socket] = []
        with contextlib.suppress(OSError):
            while rank := listener.accept()[0]:
                _close(finished)  # the daemon has to know that an earlier program of this rank is gone
                self._sockets += [rank, daemon := socket.create_connection(server)]
                self._join()
                background(self._pass_on, rank, daemon, finished)
                background(_copy, daemon, rank, lambda _: False)

    def _pass_on(self, rank: socket.socket, daemon: socket.socket, finished: list[socket.socket]) -> None:
        if _copy(rank, daemon, _holds_pmix_abort):
            self._on_abort()
        else:
            finished.append(daemon)


def open_line(env: Mapping[str, str], stub: Link, on_join: Callable[[], None], on_abort: Callable[[], None]) -> Line:
    """Returns the line that a rank with these variables will use."""
    if "PMI_FD" in env:
        return PmiLine(env, on_join, on_abort, stub)
    for name in _pmix_variables(env):
        if server := _PMIX_SERVER.search(env[name]):
            return PmixLine(env, on_join, on_abort, (server[1], int(server[2])))
    return Line(env, on_join)


def _pmix_variables(env: Mapping[str, str]) -> list[str]:
    return [name for name in env if name.startswith("PMIX_SERVER_URI")]


def _holds_pmix_abort(data: bytes) -> bool:
    """Says whether these bytes are whole messages, of which the last is an abort. A rank waits for its answer."""
    body = end = 0
    while end + _PMIX_HEADER.size < len(data):
        body = end + _PMIX_HEADER.size
        end = body + _PMIX_HEADER.unpack_from(data, end)[0]
    return end == len(data) and data.startswith(_PMIX_ABORT, body)


def _copy(source: socket.socket, target: socket.socket, stops_at: Callable[[bytes], bool]) -> bool:
    """Copies until the source ends, or until it sends what `stops_at` picks out. Returns whether it did that."""
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_BLOCK):
            if stops_at(data):
                return True
            target.sendall(data)
    return False


def _close(sockets: list[socket.socket]) -> None:
    while sockets:
        each = sockets.pop()
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)  # wakes the thread that waits on it
        each.close()
