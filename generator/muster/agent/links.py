"""Carries JSON lines over sockets: between the nodes, and from a rank's helpers to their agent."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import hmac
import itertools
import json
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from .threads import background, pause

Message = dict[str, Any]
# The kernel notices a peer that has gone silent, however busy the two machines are.
_SILENT_LOSS = {"TCP_KEEPIDLE": 3, "TCP_KEEPALIVE": 3, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 6, "TCP_USER_TIMEOUT": 15_000}
# Above the ports that Linux gives to outgoing connections, and those that frameworks and node ports use.
_HUB_PORTS = range(61_000, 65_536)
_PORTS_PER_JOB = 8
_NO_ROUTE, _SECONDS_WITHOUT_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH), 60


class Link:
    """One connection that carries messages both ways. Sending never blocks, since a thread does the writing."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._lines = connection.makefile("rb")
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.closed = threading.Event()
        if connection.family != socket.AF_UNIX:
            _tune(connection)
        background(self._write)

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def answer(self, message: Message) -> None:
        """Sends a short message from this thread, to a peer that waits for it and is sent nothing else."""
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def peer(self) -> tuple[str, int]:
        return self._socket.getpeername()[:2]  # type: ignore[no-any-return]

    def hang_up(self) -> None:
        """Closes the sending side, after all queued messages have gone out."""
        self._outbox.put(None)

    def receive(self, limit: int = -1) -> Message | None:
        """Returns the next message, or None if the connection has ended or carries anything else."""
        try:
            message = json.loads(self._lines.readline(limit))
        except (OSError, ValueError):
            return None
        return message if isinstance(message, dict) else None

    def listen(self, on_message: Callable[[Message], None], on_close: Callable[[], None] = lambda: None) -> None:
        """Starts a thread that passes on each message, and calls `on_close` after the last."""

        def read() -> None:
            while (message := self.receive()) is not None:
                on_message(message)
            self._lines.close()
            self.closed.set()
            on_close()

        background(read)

    def _write(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            while (message := self._outbox.get()) is not None:
                self._socket.sendall(json.dumps(message).encode() + b"\n")
            self._socket.shutdown(socket.SHUT_WR)


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {**_SILENT_LOSS, "TCP_NODELAY": 1}.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def listen_on(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=_family(address), backlog=1024)


def hub_ports(token: str) -> list[int]:
    """Returns the ports that a job's hub may be on. Each job has its own, since pods may share their host's."""
    first = int(_greeting(token)[:8], 16) % (len(_HUB_PORTS) - _PORTS_PER_JOB)
    return list(_HUB_PORTS[first : first + _PORTS_PER_JOB])


def listen_on_any(address: str, ports: Sequence[int]) -> socket.socket:
    """Listens on the first of the ports that is free."""
    for port in ports[:-1]:
        with contextlib.suppress(OSError):
            return listen_on(address, port)
    return listen_on(address, ports[-1])


def serve(listener: socket.socket, token: str, on_link: Callable[[Message, Link], None], greets: bool = False) -> None:
    """Hands over each connection whose first message holds the job's token. `dial` needs a server that `greets`."""

    def greet(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if greets:
                connection.sendall(_greeting(token))
            link = Link(connection)
            hello = link.receive(limit=4 << 20) or {}
            if hmac.compare_digest(json.dumps(hello.get("token")), json.dumps(token)):
                on_link(hello, link)
            else:
                link.hang_up()

    def accept() -> None:
        while listener.fileno() >= 0:
            with contextlib.suppress(OSError):
                background(greet, listener.accept()[0])

    background(accept)


def dial(address: str, ports: Sequence[int], token: str, seconds: float) -> Link:
    """Connects to the job's hub, which is on one of the ports, and keeps trying for this many seconds.

    That time is for a hub that is late. It gives up sooner if the network says all along that there is no way to it.
    """
    began = routed = time.monotonic()
    while True:
        errors = []
        for port in ports:
            try:
                return Link(_greeted(address, port, token))
            except OSError as error:
                errors.append(error)
        if not any(error.errno in _NO_ROUTE for error in errors):
            routed = time.monotonic()
        if time.monotonic() - began >= seconds or time.monotonic() - routed >= _SECONDS_WITHOUT_ROUTE:
            raise errors[0]
        pause(began, 0.01)


def dial_again(hub: Link, token: str, hello: Message) -> socket.socket:
    """Opens another connection to a hub, for another process to use. Raises OSError."""
    connection = _greeted(*hub.peer(), token)
    _tune(connection)
    connection.sendall(json.dumps({**hello, "token": token}).encode() + b"\n")
    return connection


def _greeted(address: str, port: int, token: str) -> socket.socket:
    """Returns a connection to a server that has shown itself to be the job's hub. Any other is told nothing."""
    wanted, heard = _greeting(token), b""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection((address, port), timeout=3))
        while len(heard) < len(wanted) and (more := connection.recv(len(wanted) - len(heard))):
            heard += more
        if heard != wanted:
            raise ConnectionError(f"another program has port {port}")
        on_failure.pop_all()
    connection.settimeout(None)
    return connection


def _greeting(token: str) -> bytes:
    return hashlib.sha256(f"hub {token}".encode()).hexdigest().encode()


def is_listening(port: int) -> bool:
    """Says whether Linux shows a server on this TCP port. Unlike a trial connection, it leaves the server alone."""
    for table in ("tcp6", "tcp"):
        with contextlib.suppress(OSError), open(f"/proc/net/{table}", encoding="ascii") as lines:
            # After the heading, the servers come first.
            servers = itertools.takewhile(lambda row: row[3] in ("st", "0A"), map(str.split, lines))
            if any(row[1].endswith(f":{port:04X}") for row in servers):
                return True
    return False


def reserve_port(address: str) -> socket.socket:
    """Returns a UDP socket whose port number is free for TCP.

    Holding it keeps other jobs on this machine off that number. The range lies below the one that the kernel hands out,
    so no outgoing connection takes the port first.
    """
    while True:
        port = 20_000 + secrets.randbelow(9_000)
        claim = socket.socket(_family(address), socket.SOCK_DGRAM)
        try:
            claim.bind(("", port))
            with socket.socket(_family(address)) as trial:
                trial.bind(("", port))
        except OSError:
            claim.close()
        else:
            return claim


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
