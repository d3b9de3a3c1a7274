"""Runs work in threads on the runner.

What a thread raises reaches whoever waits for it, and none keeps the process from exiting.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from muster.core.errors import Cancelled

# GitHub kills a step ten seconds after it has cancelled it, and the deletion needs some of them.
_SECONDS_TO_FINISH = 3
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_background(work: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """Starts `work` in a thread. The caller must ask for the result, which raises what `work` raised.

    An executor would do, but Python waits for its threads at the exit, and so would a cancel.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def side_by_side(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Returns the result for each item, each from a thread of its own. A failure is raised only once all have ended."""
    futures = [in_background(work, item) for item in items]
    wait(futures)
    return [future.result() for future in futures]


def creating(call: Callable[[], _Result]) -> _Result:
    """Makes a create call. A cancel waits for its answer, or the cleanup could look before the thing is there."""
    answered = threading.Event()

    def ask() -> _Result:
        try:
            return call()
        finally:
            answered.set()

    try:
        return in_background(ask).result()
    except (Cancelled, KeyboardInterrupt):
        # Not the thread's Future, since the cancel can come before `in_background` has returned it.
        answered.wait(_SECONDS_TO_FINISH)
        raise


class Stop(threading.Event):
    """An Event that also interrupts the streams that threads are blocked on, when it is set."""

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
