"""Tells a pod whose node has died from one that is only hard to reach."""

from __future__ import annotations

import time
from collections.abc import Mapping

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.backends.kubernetes.crew import Crew
from muster.backends.kubernetes.link import Link
from muster.kube.client import ApiError, Client
from muster.kube.inventory import on_silent_node
from muster.kube.resources import NODES, Object, holds
from muster.kube.watch import Changed, Current, watch

# After an outage of the control plane, the cluster can give up on healthy nodes for a moment. So a node is lost
# only if muster cannot hear it either.
_GIVEN_UP_SECONDS, _SILENT_SECONDS = 3, 5
# For a node that the cluster still believes in.
_UNREACHABLE_SECONDS = 120


class Liveness:
    def __init__(self, crew: Crew, client: Client, selector: Mapping[str, str]) -> None:
        self._crew, self._client, self._selector = crew, client, selector
        self._watching = self._nodes_current = False
        self._ready: dict[str, bool] = {}
        self._first_seen: dict[str, float] = {}
        self._given_up_since: dict[str, float] = {}

    def loss(self, pod: Object, link: Link | None, in_sight_since: float) -> Fault | None:
        """Ask every second or so. `in_sight_since` is when, by time.monotonic(), the API server last came back."""
        name, host, now = pod["metadata"]["name"], pod["spec"].get("nodeName"), time.monotonic()
        if not host:
            return None
        silent = now - max(in_sight_since, link.last_heard if link else self._first_seen.setdefault(name, now))
        if silent > _SILENT_SECONDS and not self._watching:
            self._watching = True
            self._crew.spawn(self._watch_nodes)
        if not (on_silent_node(pod) or (self._nodes_current and not self._ready.get(host, True))):
            self._given_up_since.pop(name, None)
        elif now - self._given_up_since.setdefault(name, now) > _GIVEN_UP_SECONDS and silent > _SILENT_SECONDS:
            return Fault(Reason.NODE_LOST, f"the node {host} stopped answering, and pod {name} with it", gone=True)
        if link and link.failure and silent > _UNREACHABLE_SECONDS:
            return Fault(Reason.NODE_LOST, f"pod {name} on {host} cannot be reached: {link.failure}", gone=True)
        if self._nodes_current and host not in self._ready and silent > _SILENT_SECONDS:
            self._ready.setdefault(host, self._client.get(NODES, host) is not None)
        return None

    def _watch_nodes(self) -> None:
        """A pod's status shows nothing of a node that was removed, or that died before the pod was ready."""
        for update in watch(self._client, NODES, self._crew.stop, self._selector):
            if isinstance(update, Changed):
                self._ready[update.object["metadata"]["name"]] = holds(update.object, "Ready") and not update.deleted
                continue
            self._nodes_current = isinstance(update, Current)
            if not isinstance(update, Current) and isinstance(update.error, ApiError) and update.error.status == 403:
                return
