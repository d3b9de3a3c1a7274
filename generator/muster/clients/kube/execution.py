"""Runs a command in a container, over a WebSocket of its own. Nothing is held in memory but the current frame."""

from __future__ import annotations

import json
import os
import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import websocket

from muster.clients.kube.client import (
    CONNECT_SECONDS,
    Client,
    connection_failure,
    encode_query,
    proxy_for,
    refusal,
)
from muster.clients.kube.endpoint import Credentials
from muster.clients.kube.resources import PODS
from muster.core.errors import TryAgain
from muster.core.threads import Stop

STDIN, STDOUT, STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_CAN_CLOSE_STDIN = "v5.channel.k8s.io"
# Just under the 32 KiB in which the cluster passes a stream on. Both 8 KB and 256 KB are slower.
_FRAME_BYTES = 32_000
# From this length on, a frame's header gives it in two further bytes.
_LONG_FRAME_BYTES = 126
_KEPT_ERROR_BYTES = 4096


class Execution:
    """A command that runs in a container. Every method raises TryAgain if the stream is cut, or silent for too long."""

    def __init__(self, connection: websocket.WebSocket) -> None:
        self._connection = connection
        self.exit_code: int | None = None
        self._errors = b""

    @property
    def errors(self) -> str:
        """The end of what the command wrote to stderr."""
        return self._errors.decode(errors="replace").strip()

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            self._send(STDIN, data[start : start + _FRAME_BYTES])

    def close_stdin(self) -> None:
        if self._connection.getsubprotocol() == _CAN_CLOSE_STDIN:
            self._send(_CLOSE, bytes([STDIN]))

    def resize(self, columns: int, rows: int) -> None:
        self._send(_RESIZE, json.dumps({"Width": columns, "Height": rows}).encode())

    def output(self) -> Iterator[bytes]:
        """Yields stdout as it comes, until the command has ended and `exit_code` is set."""
        while self.exit_code is None:
            channel, data = self.receive()
            if channel == STDOUT and data:
                yield data

    def receive(self) -> tuple[int, bytes]:
        """Waits for one frame, and returns its channel and its data."""
        with _cut_as_try_again():
            opcode, frame = self._connection.recv_data(control_frame=True)
        if opcode == websocket.ABNF.OPCODE_CLOSE:
            raise TryAgain("the stream from the container ended before its command did")
        if opcode != websocket.ABNF.OPCODE_BINARY or not frame:
            return STDOUT, b""
        channel, data = frame[0], bytes(frame[1:])
        if channel == STDERR:
            self._errors = (self._errors + data)[-_KEPT_ERROR_BYTES:]
        elif channel == _STATUS and data:
            self.exit_code = _exit_code(json.loads(data))
        return channel, data

    def fileno(self) -> int:
        return int(self._connection.fileno())  # type: ignore[no-untyped-call]

    def has_buffered(self) -> bool:
        """Returns whether TLS holds data that `select` cannot see."""
        return bool(getattr(self._connection.sock, "pending", int)())

    def _send(self, channel: int, data: bytes) -> None:
        message = bytes([channel]) + data
        with _cut_as_try_again():
            if len(message) >= _LONG_FRAME_BYTES and (raw := self._connection.sock):
                raw.sendall(_long_frame(message))
            else:
                self._connection.send_binary(message)


@contextmanager
def execute(
    client: Client,
    pod: str,
    container: str,
    command: Sequence[str],
    *,
    stop: Stop | None = None,
    silence: float | None = 30,
    terminal: bool = False,
) -> Iterator[Execution]:
    """Starts a command in a container. It appears in the cluster's audit log, so send secrets through `write`."""
    streams = {"stdin": True, "stdout": True, "stderr": not terminal, "tty": terminal}
    path = client.path(PODS, pod, "exec") + encode_query({"container": container, "command": command, **streams})
    connection = _connect(client, path)
    connection.settimeout(silence)

    def interrupt() -> None:
        if raw := connection.sock:
            with suppress(OSError):
                socket.socket.shutdown(raw, socket.SHUT_RDWR)  # not TLS's own, which a reading thread would trip over

    try:
        with (stop or Stop()).interrupting(interrupt):
            yield Execution(connection)
    finally:
        connection.shutdown()  # type: ignore[no-untyped-call]


def _connect(client: Client, path: str, refused: Credentials | None = None) -> websocket.WebSocket:
    credentials = client.endpoint.credentials(refused)
    server = urlsplit(credentials.server)
    options: dict[str, Any] = {"http_no_proxy": ["*"]}
    if address := proxy_for(credentials):
        proxy = urlsplit(address)
        login = (unquote(proxy.username), unquote(proxy.password or "")) if proxy.username else None
        options = {"http_proxy_host": proxy.hostname, "http_proxy_port": proxy.port or 80, "http_proxy_auth": login}
    try:
        return websocket.create_connection(
            "ws" + credentials.server.removeprefix("http") + path,
            timeout=CONNECT_SECONDS,
            header=[f"{name}: {value}" for name, value in credentials.headers()],
            subprotocols=[_CAN_CLOSE_STDIN, "v4.channel.k8s.io"],
            sslopt={"context": credentials.tls, "server_hostname": credentials.server_name or server.hostname},
            suppress_origin=True,
            redirect_limit=0,
            **options,
        )
    except websocket.WebSocketBadStatusException as error:
        if error.status_code == 401 and refused is None:
            return _connect(client, path, credentials)
        raise refusal(error.status_code, error.resp_body or b"") from error
    except (websocket.WebSocketException, OSError) as error:
        raise connection_failure(credentials.server, error) from error


def _long_frame(message: bytes) -> bytes:
    """Returns a binary frame of 126 to 65,535 bytes, with a new random mask, as RFC 6455 demands.

    websocket-client masks with big integers, which takes about twice as long, and holds up every upload.
    """
    key, masked = os.urandom(4), bytearray(message)
    for start, byte in enumerate(key):
        masked[start::4] = masked[start::4].translate(_xor_table(byte))
    final_and_binary, masked_and_long = 0x82, 0x80 | _LONG_FRAME_BYTES
    return struct.pack("!BBH", final_and_binary, masked_and_long, len(message)) + key + masked


@cache
def _xor_table(byte: int) -> bytes:
    return bytes(each ^ byte for each in range(256))


def _exit_code(status: dict[str, Any]) -> int:
    if status.get("status") == "Success":
        return 0
    for cause in status.get("details", {}).get("causes", ()):
        if cause.get("reason") == "ExitCode":
            return int(cause["message"])
    raise TryAgain(f"the command could not run in the container: {status.get('message', status)}")


@contextmanager
def _cut_as_try_again() -> Iterator[None]:
    try:
        yield
    except (websocket.WebSocketException, OSError) as error:
        raise TryAgain(f"the stream from the container was cut: {error}") from error
