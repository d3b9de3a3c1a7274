"""Runs the threads that observe one launch."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Hashable

from muster.agent.events import Event, Fault
from muster.agent.follow import Chunk, Manifest
from muster.agent.reasons import Reason
from muster.core.threads import Stop
from muster.model.backend import Sink


class ObserverThreads:
    """Starts the threads that observe one launch, and is the Sink that they report to.

    It passes nothing on once its block is left, so leaving need not wait for the threads.
    """

    def __init__(self, sink: Sink, stop: Stop | None = None) -> None:
        self.stop = stop or Stop()
        # From any of the threads.
        self.first_fault: Fault | None = None
        self._sink = sink
        self._reporting = threading.RLock()
        self._emitted: set[Hashable] = set()

    def __enter__(self) -> ObserverThreads:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop.set()
        with self._reporting:  # lets a report that is under way finish
            pass

    def spawn(self, work: Callable[[], None]) -> None:
        """Runs `work` in a thread. Nobody waits for it, so what it raises is reported as a Fault."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self.report_crash(error)

        threading.Thread(target=guarded, daemon=True).start()

    def report_crash(self, error: Exception, reason: Reason = Reason.PROVIDER) -> None:
        """Reports the exception that is being handled as a Fault, with its traceback."""
        self.emit(Fault(reason, f"muster lost track of the job: {error}", excerpt=traceback.format_exc()))

    def emit(self, event: Event) -> None:
        with self._reporting:
            if not self.stop.is_set():
                self._sink.emit(event)
            if isinstance(event, Fault):
                self.first_fault = self.first_fault or event

    def emit_once(self, event: Event, key: Hashable = None) -> None:
        """Emits the event unless one with this key has been emitted. By default an event is its own key."""
        key = event if key is None else key
        with self._reporting:
            if key not in self._emitted:
                self._emitted.add(key)
                self.emit(event)

    def offsets(self, node: int) -> dict[str, int]:
        return self._sink.offsets(node)

    def write(self, node: int, frame: Chunk | Manifest) -> None:
        with self._reporting:
            if not self.stop.is_set():
                self._sink.write(node, frame)
