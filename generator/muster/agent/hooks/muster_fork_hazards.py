"""Finds what an import has left in this process that its forks would lack or would share, and mends what it can."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

STARTS_MPI = "starts MPI when it is imported, which each launch has to do for itself"
_MPI_LIBRARY = re.compile(r"/\S*/libmpi[\w.-]*\.so[\d.]*$", re.MULTILINE)
_GPU = re.compile(r"/dev/(nvidia|kfd|dri/|dxg)")
_CONNECTION = re.compile(r"socket:|pipe:|anon_inode:")
# jemalloc, which comes with Apache Arrow, does without its thread in a fork.
_HARMLESS_THREADS = ("jemalloc_bg_thd",)
# /proc lists a thread for a moment after its end.
_SECONDS_TO_VANISH = 0.2


class StartsMpi(BaseException):
    """An import was stopped before it could start MPI. `except ImportError` must not take it for a missing module."""


class Hazards:
    """Compares this process with what it was when the object was made."""

    def __init__(self) -> None:
        self._open_before = _open_files()

    @contextlib.contextmanager
    def refusing_mpi(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "mpi4py.MPI":
            raise StartsMpi

    def find(self) -> str:
        """Says why the module that was just imported must not be forked, or nothing if it may be."""
        opened = _open_files() - self._open_before
        if any(map(_GPU.match, opened)):
            return "opens the GPU when it is imported, and a fork could then not use it"
        if _has_started_mpi():
            return STARTS_MPI
        if _has_lasting_threads():
            return "starts a thread when it is imported, which a fork would lack"
        if any(map(_CONNECTION.match, opened)):
            return "opens a socket or a pipe when it is imported, which all launches would share"
        return ""


def make_independent() -> None:
    """Gives a fork random numbers of its own, as a fresh process has. Python's `random` does that by itself."""
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    # Not torch.seed(), which would also seed the GPUs once they start.
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _open_files() -> set[str]:
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return found


def _has_started_mpi() -> bool:
    with open("/proc/self/maps", errors="replace") as maps:
        libraries = set(_MPI_LIBRARY.findall(maps.read()))
    started = ctypes.c_int()
    for path in libraries:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path).MPI_Initialized(ctypes.byref(started))
        if started:
            return True
    return False


def _has_lasting_threads() -> bool:
    """Says whether other threads remain after a trial fork. A library that expects forks ends its own for one."""
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _SECONDS_TO_VANISH
    while _other_threads() and time.monotonic() < deadline:
        time.sleep(0.005)
    return bool(_other_threads())


def _other_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read().strip())
    return [name for name in names if name not in _HARMLESS_THREADS]
