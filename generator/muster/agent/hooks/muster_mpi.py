"""Shows the agent when a rank that uses mpi4py waits for the others, which it does in C, with no frame of Python.

While a process waits in MPI_Finalize, the rank's folder has its file `leaving.PID`.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import posix  # tests mock the functions of `os`, and leave these alone
import sys
import time
from collections.abc import Callable
from select import select
from types import FrameType, SimpleNamespace
from typing import Any

# Not as globals of their own, which freezegun would find and replace.
_unmocked = SimpleNamespace(select=select, now=time.monotonic, spent=time.process_time)
_SECONDS_BETWEEN_PROBES = 0.002
# A probe that finds a message makes no progress, so this is the last tag that every MPI has.
_UNUSED_TAG = 32767
# A waiting rank spins, which tells its `recv` from a socket's.
_LEAST_BUSY = 0.02


class MpiWatch:
    """Watches one process from its import of mpi4py.MPI."""

    def __init__(self, mpi: Any, folder: str, write: Callable[[str, str], None]) -> None:
        self._mpi, self._folder, self._write, self._pid = mpi, folder, write, posix.getpid()
        self._finalize = mpi.Finalize
        mpi.Finalize = functools.wraps(mpi.Finalize)(lambda: self._finalize_watched())
        self._call: object = None
        self._moved, self._callback = True, None
        self._looked_at = self._spent = 0.0
        atexit.register(self._at_exit)

    def wait_for(self, descriptor: int) -> None:
        """Returns when the descriptor can be read. Meanwhile MPI goes on with what this rank has yet to send."""
        while self._is_running() and not _unmocked.select([descriptor], [], [], _SECONDS_BETWEEN_PROBES)[0]:
            self._mpi.COMM_WORLD.Iprobe(self._mpi.ANY_SOURCE, _UNUSED_TAG)

    def lasting_call(self, frame: FrameType | None) -> object:
        """Returns an object that stays the same while the main thread stays in one call of MPI, or else None."""
        now, spent = _unmocked.now(), _unmocked.spent()
        spins = spent - self._spent >= _LEAST_BUSY * (now - self._looked_at)
        self._looked_at, self._spent = now, spent
        if not (frame and spins and self._calls_mpi(frame)):
            return None
        if self._moved:
            self._call, self._moved = object(), False
            self._notice_next_move()
        return self._call

    def _notice_next_move(self) -> None:
        """Has the main thread set `_moved` as soon as it runs Python again, which tells a wait from a loop."""
        ctypes = importlib.import_module("ctypes")

        def moved(_: object) -> int:
            self._moved = True
            return 0

        self._callback = self._callback or ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(moved)
        if ctypes.pythonapi.Py_AddPendingCall(self._callback, None):
            self._moved = True

    def _calls_mpi(self, frame: FrameType) -> bool:
        """Says whether the frame's line names a method of mpi4py's, or a variable that holds one."""
        line = 0
        names: set[object] = set()
        for each in importlib.import_module("dis").get_instructions(frame.f_code):
            line = getattr(each, "line_number", each.starts_line) or line
            if line == frame.f_lineno and each.opname.startswith("LOAD_"):
                names.update(each.argval if type(each.argval) is tuple else [each.argval])
        kinds = (self._mpi.Intracomm, self._mpi.Prequest, self._mpi.Win, self._mpi.File, self._mpi.Message)
        return any(
            any(hasattr(kind, name) for kind in kinds)
            or isinstance(getattr(frame.f_locals.get(name), "__self__", None), (*kinds, self._mpi.Comm))
            for name in names
            if isinstance(name, str)
        )

    def _is_running(self) -> bool:
        return bool(posix.getpid() == self._pid and self._mpi.Is_initialized() and not self._mpi.Is_finalized())

    def _finalize_watched(self) -> None:
        self._mark("leaving")
        try:
            self._finalize()
        finally:
            self._remove("leaving")

    def _at_exit(self) -> None:
        """Marks the process, whose MPI_Finalize comes when Python is gone and can answer no question."""
        if self._is_running():
            # pytest keeps a failed test's exception in the same place.
            self._mark("raised" if hasattr(sys, "last_value") and "_pytest.main" not in sys.modules else "leaving")
            self._remove("ask")

    def _mark(self, state: str) -> None:
        with contextlib.suppress(OSError):
            self._write(f"{self._folder}/leaving.{self._pid}", state)

    def _remove(self, kind: str) -> None:
        with contextlib.suppress(OSError):
            posix.unlink(f"{self._folder}/{kind}.{self._pid}")
