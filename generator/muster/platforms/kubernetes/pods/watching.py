"""The loop that watches a launch's objects, for the observers of both kinds of job."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from muster.clients.kube.client import Client, Labels
from muster.clients.kube.resources import EVENTS, Resource
from muster.clients.kube.watch import Changed, Update, watch
from muster.platforms.kubernetes.pods.status import StartDiagnosis
from muster.platforms.streaming.threads import ObserverThreads

_TICK_SECONDS = 0.5


class LaunchWatch:
    """Brings the updates of several watches to one thread, so that an observer's state needs no lock.

    The cluster's Events go to `diagnosis`, if they are about an object whose name starts with one of `names`.
    """

    def __init__(
        self, threads: ObserverThreads, client: Client, diagnosis: StartDiagnosis, names: tuple[str, ...]
    ) -> None:
        self._threads, self._client, self._diagnosis, self._names = threads, client, diagnosis, names
        # None only ends the wait for an update.
        self._updates: queue.SimpleQueue[tuple[Resource, Update] | None] = queue.SimpleQueue()

    def add(self, resource: Resource, labels: Labels) -> None:
        """Starts to watch the objects that have these labels."""
        self._threads.spawn(partial(self._watch, resource, labels))

    def wake(self) -> None:
        """Starts the next round at once. Any thread may call it."""
        self._updates.put(None)

    def rounds(self, take: Callable[[Resource, Update], None]) -> Iterator[None]:
        """Passes all updates that have come to `take` and then yields, at least once a tick, until the threads stop."""
        self._threads.spawn(self._watch_events)
        while not self._threads.stop.is_set():
            for resource, update in filter(None, self._next_updates()):
                if resource != EVENTS:
                    take(resource, update)
                elif isinstance(update, Changed):
                    self._diagnosis.note(update.object)
            yield

    def _next_updates(self) -> Iterator[tuple[Resource, Update] | None]:
        with suppress(queue.Empty):
            yield self._updates.get(timeout=_TICK_SECONDS)
            while True:
                yield self._updates.get_nowait()

    def _watch(self, resource: Resource, labels: Labels) -> None:
        for update in watch(self._client, resource, self._threads.stop, labels):
            self._updates.put((resource, update))

    def _watch_events(self) -> None:
        """Watches all Events of the namespace, since they do not have their subject's labels."""
        for update in watch(self._client, EVENTS, self._threads.stop):
            if isinstance(update, Changed) and update.object["involvedObject"].get("name", "").startswith(self._names):
                self._updates.put((EVENTS, update))
