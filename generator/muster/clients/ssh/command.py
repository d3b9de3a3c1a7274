"""Talks to a script that runs in a login shell, through its input and output."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from muster.core.errors import TryAgain

# A shell's start-up files may print anything, so a script's own output begins after this line.
MARKER = "muster-output-begins"
_KEPT_ERROR_BYTES = 4096


class Command:
    """A running program, whose `write` and `output` raise TryAgain if it is silent for `silence` seconds.

    `host` names the machine in messages.
    """

    def __init__(self, argv: Sequence[str], host: str, env: Mapping[str, str], cwd: Path, silence: float) -> None:
        self._host, self._silence = host, silence
        self.exit_code: int | None = None
        # Whether the script itself was reached.
        self.began = False
        self._unread = b""
        # A file, since a pipe would have to be drained, and ssh's helpers may hold it open.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            # A Ctrl-C is for muster, which still needs its connections to delete the nodes.
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)

    @property
    def errors(self) -> str:
        """The end of what it wrote to stderr."""
        file = self._errors.fileno()
        start = max(0, os.fstat(file).st_size - _KEPT_ERROR_BYTES)
        return os.pread(file, _KEPT_ERROR_BYTES, start).decode(errors="replace").replace("\r", "").strip()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def write(self, data: bytes) -> None:
        """Sends the bytes to its stdin. If it has ended they are dropped, and `output` tells how it ended."""
        rest = memoryview(data)
        with suppress(BrokenPipeError):
            while rest:
                self._await(self._input.fileno(), select.POLLOUT)
                rest = rest[self._input.write(rest) or 0 :]

    def close_input(self) -> None:
        self._input.close()

    def output(self) -> Iterator[bytes]:
        """Yields the script's stdout as it comes, until it has ended and `exit_code` is set."""
        self.await_beginning()
        while data := self._unread or self._read():
            self._unread = b""
            yield data
        self.exit_code = self._process.wait()

    def await_beginning(self) -> bool:
        """Reads up to the marker, and returns whether it came."""
        self.began = self.began or self.skip_to_marker()
        return self.began

    def skip_to_marker(self) -> bool:
        """Drops the output up to the next marker, and returns whether there was one."""
        while True:
            _, marker, after = self._unread.partition(f"{MARKER}\n".encode())
            if marker or not (data := self._read()):
                self._unread = after
                return bool(marker)
            self._unread += data

    def interrupt(self) -> None:
        """Ends the program, from any thread."""
        if self.is_running():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM)

    def close(self) -> None:
        self.close_input()
        self._output.close()
        self.interrupt()
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._errors.close()

    def _read(self) -> bytes:
        self._await(self._output.fileno(), select.POLLIN)
        return self._output.read(1 << 18)

    def _await(self, descriptor: int, event: int) -> None:
        watched = select.poll()
        watched.register(descriptor, event)
        if not watched.poll(self._silence * 1000):
            said = "".join(f": {line}" for line in self.errors.splitlines()[-1:])
            raise TryAgain(f"{self._host} did not answer for {self._silence:g} s{said}")
