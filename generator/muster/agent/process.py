"""Starts child processes, and finds and ends all that descends from them."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import tty
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from .threads import background, wait_until

_TAIL_BYTES = 32 << 10
# A pipe holds at least this much, so a writer that brought less in one pause has not had to wait.
_FLOOD_BYTES, _SECONDS_TO_GATHER = 4 << 10, 0.01
# Linux no longer enforces this limit, and Python has no name for it.
_RLIMIT_LOCKS = 10
_MPI_SEGMENT = re.compile(rb"/dev/shm/(?:mpich_|sm_segment|vader_segment)\S+$", re.MULTILINE)


def shell(script: str, env: Mapping[str, str]) -> list[str]:
    """Returns the command that runs a script and stops at its first failure, with bash if there is one."""
    bash = shutil.which("bash", path=env.get("PATH"))
    return [bash, "--noprofile", "--norc", "-eo", "pipefail", "-c", script] if bash else ["sh", "-e", "-c", script]


class Child(Protocol):
    """A process that has been started."""

    pid: int

    def wait(self) -> int: ...

    def poll(self) -> int | None: ...


class Starter(Protocol):
    """Another way to start a process."""

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, output: int, descriptors: Sequence[int]
    ) -> Child | None:
        """Returns None if it cannot."""


class Process:
    """A child process in a session of its own. Its stdout and stderr both go to `on_output`.

    They are a pipe, or with `terminal` a pseudo-terminal, on which C and Fortran hold back no line. A `starter` is
    asked first to start it.
    """

    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        on_output: Callable[[bytes], None],
        pass_fds: Sequence[int] = (),
        terminal: bool = False,
        starter: Starter | None = None,
    ) -> None:
        self._on_output = on_output
        self._tail = b""
        self._awaited, self._drained = threading.Event(), threading.Event()
        # Through sh, a command that is missing is an exit code and a message like any other failure.
        if not shutil.which(argv[0], path=env.get("PATH")):
            argv = ["/bin/sh", "-c", 'exec "$@"', "sh", *argv]
        reading, writing = os.openpty() if terminal else os.pipe()
        if terminal:
            tty.setraw(writing)
            env = {**env, "TERM": "dumb"}
        with open(writing, "wb") as output:
            started = starter.start(argv, env, cwd, writing, pass_fds) if starter else None
            self._child: Child = started or subprocess.Popen(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                pass_fds=pass_fds,
            )
        background(self._pump, reading, not terminal)

    @property
    def session(self) -> int:
        return self._child.pid

    def wait(self) -> int:
        return self._child.wait()

    def poll(self) -> int | None:
        return self._child.poll()

    def drain(self, seconds: float) -> bool:
        """Waits for the end of the output. Returns False if something that the child started still holds it open."""
        self._awaited.set()
        return self._drained.wait(seconds)

    def tail(self) -> str:
        """Returns the end of the output in whole lines, so that no secret is cut in two before it is masked."""
        data = self._tail
        return (data.partition(b"\n")[2] if len(data) == _TAIL_BYTES else data).decode(errors="replace")

    def signal(self, number: int) -> None:
        """Sends a signal to the child's whole process group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, number)

    def outside_group(self, pids: Sequence[int]) -> list[int]:
        """Returns those of these processes that `signal` does not reach."""
        outside = []
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) != self._child.pid:
                    outside.append(pid)
        return outside

    def _pump(self, descriptor: int, has_room: bool) -> None:
        """Passes the output on. A trickle is left to gather, which costs far less than a read for each word."""
        last_flood = -math.inf
        while data := _read_some(descriptor):
            self._tail = (self._tail + data)[-_TAIL_BYTES:]
            self._on_output(data)
            if len(data) >= _FLOOD_BYTES:
                last_flood = time.monotonic()
            elif has_room and time.monotonic() - last_flood > 1:
                self._awaited.wait(_SECONDS_TO_GATHER)
        os.close(descriptor)
        self._drained.set()


def _read_some(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 18)
    except OSError:  # which is how a terminal ends
        return b""


def mark_descendants(variable: str, value: str) -> None:
    """Makes `marked` find all that this process starts, whatever becomes of their environment, title or parent.

    The mark is the value of a resource limit that has no effect, which every descendant inherits.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):  # under a lower hard limit the environment is the only mark
            hard = resource.getrlimit(_RLIMIT_LOCKS)[1]
            resource.setrlimit(_RLIMIT_LOCKS, (_as_limit(f"{variable}={value}"), hard))


def _as_limit(mark: str) -> int:
    return 1 << 60 | int.from_bytes(hashlib.sha256(os.fsencode(mark)).digest()[:7], "big")


def marked(variable: str, value: str) -> list[int]:
    """Returns the live processes that were started with this in their environment, or under `mark_descendants`."""
    mark = f"{variable}={value}"
    if not os.path.exists("/proc/self/environ"):
        found = listed_by_ps(variable, value)
    else:
        entry, limit = os.fsencode(mark), b" %d " % _as_limit(mark)
        found = [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _has_mark(pid, entry, limit)]
    return [pid for pid in found if pid != os.getpid()]


def listed_by_ps(variable: str, value: str) -> list[int]:
    """Returns the processes that have this in their environment, on a system without /proc."""
    # With the mark, `ps` would list itself.
    env = {name: each for name, each in os.environ.items() if name != variable}
    listing = subprocess.run(["ps", "-axwwE", "-o", "pid=,command="], env=env, capture_output=True).stdout
    mark = os.fsencode(f" {variable}={value} ")
    return [int(line.split()[0]) for line in listing.splitlines() if mark in line + b" "]


def _has_mark(pid: str, entry: bytes, limit: bytes) -> bool:
    if entry in _read(pid, "environ").split(b"\0"):
        return True
    # A zombie has no environment, but keeps its limits.
    return limit in _read(pid, "limits") and b"\nState:\tZ" not in _read(pid, "status")


def states_in_session(session: int) -> dict[int, str]:
    """Returns the state, such as R, of each live process of a session. It also finds one that is amid an exec."""
    fields = {int(pid): _read(pid, "stat").rpartition(b")")[2].split() for pid in os.listdir("/proc") if pid.isdigit()}
    return {
        pid: each[0].decode() for pid, each in fields.items() if each and int(each[3]) == session and each[0] != b"Z"
    }


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def signal_each(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def remove_mpi_segments(pids: Sequence[int]) -> None:
    """Removes the files in /dev/shm through which these processes talk MPI. Only MPI_Finalize would do that."""
    for path in {each for pid in pids for each in _MPI_SEGMENT.findall(_read(str(pid), "maps"))}:
        with contextlib.suppress(OSError):
            os.unlink(path)


def kill_marked(variable: str, value: str) -> list[int]:
    """Kills all marked processes, and returns those that would not die.

    It looks again after each pass, since one may have forked meanwhile.
    """

    def none_left() -> bool:
        pids = marked(variable, value)
        remove_mpi_segments(pids)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                # The group holds those that have cleared their environment. To kill(2), groups 0 and 1 mean far more.
                if (group := os.getpgid(pid)) not in (0, 1, os.getpgrp()):
                    os.killpg(group, signal.SIGKILL)
        signal_each(pids, signal.SIGKILL)
        return not pids

    return [] if wait_until(none_left, 10, interval=0.002) else marked(variable, value)
