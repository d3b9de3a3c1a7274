"""Keeps Python from warning of a fork in a process whose only other thread is muster's, which is safe to leave."""

from __future__ import annotations

import os
import warnings
from posix import listdir


def install() -> None:
    real_fork = os.fork

    def fork() -> int:
        if not _has_no_thread_of_its_own():
            return real_fork()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
            return real_fork()

    fork.__module__, fork.__qualname__, fork.__doc__ = "os", "fork", real_fork.__doc__
    os.fork = fork


def _has_no_thread_of_its_own() -> bool:
    try:
        return len(listdir("/proc/self/task")) <= 2
    except OSError:
        return False
