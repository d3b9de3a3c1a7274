"""Finds what an import has left in this process that its forks would lack or would share, and mends what it can."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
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
        self._open_before, self._shared_before = _open_files(), _shared_memory()
        self._opened: dict[int, str] = {}
        self._folders: list[str] = []

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Keeps the imports inside the block from starting mpi4py's MPI, and notes the folders that they make."""
        mkdir, made, observing = os.mkdir, [], True

        @functools.wraps(mkdir)
        def noting(path: Any, *arguments: Any, **options: Any) -> None:
            mkdir(path, *arguments, **options)
            if observing:
                made.append(os.path.abspath(os.fsdecode(path)))

        sys.meta_path.insert(0, self)
        os.mkdir = noting
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            os.mkdir, observing = mkdir, False
        self._folders += filter(os.path.isdir, made)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "mpi4py.MPI":
            raise StartsMpi

    def find(self) -> str:
        """Says why the module that was just imported must not be forked, or nothing if it may be."""
        self._opened = dict(_open_files().items() - self._open_before.items())
        opened = self._opened.values()
        if any(map(_GPU.match, opened)):
            return "opens the GPU when it is imported, and a fork could then not use it"
        if _has_started_mpi():
            return STARTS_MPI
        if _has_lasting_threads():
            return "starts a thread when it is imported, which a fork would lack"
        if any(map(_CONNECTION.match, opened)):
            return "opens a socket or a pipe when it is imported, which all launches would share"
        if _shared_memory() - self._shared_before:
            return "makes a lock or memory for several processes when it is imported, which all launches would share"
        return ""

    def lost_folder(self) -> str:
        """Returns a folder that an import has made and that is gone, as after an exit handler, or nothing."""
        return next((each for each in self._folders if not os.path.isdir(each)), "")

    def make_independent(self) -> None:
        """Gives a fork its own positions in files and its own random numbers. Python's `random` sees to itself."""
        for descriptor in self._opened:
            with contextlib.suppress(OSError):
                position, inheritable = os.lseek(descriptor, 0, os.SEEK_CUR), os.get_inheritable(descriptor)
                own = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL))
                os.lseek(own, position, os.SEEK_SET)
                os.dup2(own, descriptor, inheritable)
                os.close(own)
        if numpy := sys.modules.get("numpy.random"):
            numpy.seed()
        # Not torch.seed(), which would also seed the GPUs once they start.
        if generator := getattr(sys.modules.get("torch"), "default_generator", None):
            generator.seed()


def _open_files() -> dict[int, str]:
    found = {}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            found[int(descriptor)] = os.readlink(f"/proc/self/fd/{descriptor}")
    return found


def _memory_map() -> str:
    with open("/proc/self/maps", errors="replace") as maps:
        return maps.read()


def _shared_memory() -> set[str]:
    return {line for line in _memory_map().splitlines() if " rw-s " in line}


def _has_started_mpi() -> bool:
    started = ctypes.c_int()
    for path in set(_MPI_LIBRARY.findall(_memory_map())):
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
