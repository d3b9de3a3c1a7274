"""Saves a process's coverage before it ends: by exiting, by an exec, or by a signal from another of the rank's.

While a process may have unsaved lines, the rank's folder has its file `unsaved.PID`. One that remains names a gap.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import posix  # tests mock the functions of `os`, and leave these alone
import signal
import sys
from collections.abc import Callable
from select import POLLERR, poll
from typing import Any

_DEADLY = (signal.SIGTERM, signal.SIGKILL)
# A process that holds the GIL in C code, or that is stopped, cannot answer.
_MILLISECONDS_TO_SAVE = 3000
_MILLISECONDS_PER_POLL = 2
_RAY_WORKER = "ray/_private/workers/default_worker.py"


class Endings:
    """Hooks each way in which a process can end or kill another, so that coverage is saved first."""

    def __init__(self, folder: str, store: Any, report_gap: Callable[[str], None]) -> None:
        self._folder, self._store, self._report_gap = folder, store, report_gap
        self._exiting = False
        self._tasks: int | None = None  # how many are running, once a Ray worker has begun its first

    def watch(self, on_sigterm: bool) -> None:
        self._mark_unsaved()
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._after_fork)
        for name in ("_exit", "execv", "execve"):  # the children of multiprocessing end by the first
            setattr(os, name, _Replacement(name, self._end_by))
        os.kill, os.killpg = _Replacement("kill", self._kill), _Replacement("killpg", self._kill_group)
        # Only where the project asks for it, since a handler keeps a blocked process alive.
        if on_sigterm:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._on_sigterm)
        if "".join(getattr(sys, "argv", [])[:1]).endswith(_RAY_WORKER):
            sys.meta_path.insert(0, importlib.import_module("muster_ray").RayTasks(self._begin_task, self._end_task))

    def save_meanwhile(self) -> None:
        """Saves for a process that goes on, perhaps after a signal that it has survived."""
        if not self._store.save(True) and not self._exiting and self._tasks != 0:
            self._mark_unsaved()

    def save_last(self) -> None:
        """Saves for a process that is about to end, and removes its mark."""
        if failure := self._store.save(True):
            self._report_gap(f"its data could not be saved: {failure}")
        self._unmark(posix.getpid())
        self._store.settle(self._folder)

    def _begin_task(self) -> None:
        self._store.hold()
        self._tasks = (self._tasks or 0) + 1
        self._mark_unsaved()
        self._store.release()

    def _end_task(self) -> None:
        self._store.hold()
        self._tasks = max((self._tasks or 0) - 1, 0)
        if not self._store.save(True) and not self._tasks:
            self._unmark(posix.getpid())
        self._store.release()

    def _mark_path(self, pid: int) -> str:
        return f"{self._folder}/unsaved.{pid}"

    def _mark_unsaved(self) -> None:
        with contextlib.suppress(OSError):
            posix.close(posix.open(self._mark_path(posix.getpid()), posix.O_WRONLY | posix.O_CREAT, 0o600))

    def _unmark(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            posix.unlink(self._mark_path(pid))

    def _after_fork(self) -> None:
        # With a `preexec_fn`, subprocess comes by here on its way to an exec that Python does not see.
        caller = sys._getframe().f_back
        if not (caller and caller.f_code.co_name == "_execute_child"):
            self._mark_unsaved()

    def _at_exit(self) -> None:
        self._exiting = True
        self._store.hold()
        self.save_last()

    def _end_by(self, end: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Saves, and then calls a function that ends or replaces the process."""
        self._store.hold()
        try:
            self.save_last()
            return end(*arguments, **options)
        finally:
            self._store.release()  # an exec can fail

    def _on_sigterm(self, number: int, frame: object) -> None:
        self._store.start_over()  # the signal may have interrupted a save
        self.save_last()
        signal.signal(number, self._earlier_handler)
        posix.kill(posix.getpid(), number)

    def _kill(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        saved = number in _DEADLY and self._ask_to_save(pid)
        kill(pid, number)
        if saved:
            self._unmark(pid)  # one that has only just begun may have marked itself meanwhile

    def _kill_group(self, kill: Callable[[int, int], None], group: int, number: int) -> None:
        with contextlib.suppress(OSError):
            names = posix.listdir(self._folder) if number in _DEADLY else []
            for name in names:
                kind, _, pid = name.partition(".")
                with contextlib.suppress(OSError):
                    if kind == "unsaved" and posix.getpgid(int(pid)) == (group or posix.getpgrp()):
                        self._ask_to_save(int(pid))
        kill(group, number)

    def _ask_to_save(self, pid: int) -> bool:
        """Asks a process to save, through the FIFO that its thread reads. Returns whether nothing is left unsaved."""
        if pid == posix.getpid():
            self.save_last()
        if posix.access(self._mark_path(pid), posix.F_OK):
            with contextlib.suppress(OSError):  # no reader: it has ended
                questions = posix.open(f"{self._folder}/ask.{pid}", posix.O_WRONLY | posix.O_NONBLOCK)
                try:
                    posix.write(questions, b"s")
                    ended = poll()
                    ended.register(questions, POLLERR)
                    for _ in range(_MILLISECONDS_TO_SAVE // _MILLISECONDS_PER_POLL):
                        if ended.poll(_MILLISECONDS_PER_POLL) or not posix.access(self._mark_path(pid), posix.F_OK):
                            break
                finally:
                    posix.close(questions)
        return not posix.access(self._mark_path(pid), posix.F_OK)


class _Replacement:
    """Stands in for a function of `os`. Like that one, it can be pickled and does not become a method in a class."""

    def __init__(self, name: str, around: Callable[..., Any]) -> None:
        self.__module__, self.__name__, self.__wrapped__, self._around = "os", name, getattr(os, name), around
        self.__doc__ = self.__wrapped__.__doc__

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._around(self.__wrapped__, *arguments, **options)

    def __reduce__(self) -> str:
        return self.__name__
