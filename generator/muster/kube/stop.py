"""Ending threads that may be blocked on a socket."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stop(threading.Event):
    def __init__(self) -> None:
        super().__init__()
        self._interrupts: set[Callable[[], None]] = set()
        self._interrupts_lock = threading.RLock()

    def set(self) -> None:
        with self._interrupts_lock:
            super().set()
            for interrupt in self._interrupts:
                interrupt()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Calls `interrupt` if this is set before or during the block."""
        with self._interrupts_lock:
            self._interrupts.add(interrupt)
            if self.is_set():
                interrupt()
        try:
            yield
        finally:
            with self._interrupts_lock:
                self._interrupts.discard(interrupt)

    def back_off(self, failures: int) -> None:
        """Waits longer the more tries in a row have failed, up to two seconds."""
        self.wait(min(0.05 * 2 ** min(failures, 6), 2.0) * random.uniform(0.5, 1.0))
