"""Tracks a job's nodes: which pod is which node, whether the node is alive, and how its set-up went."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from muster.agent.events import Fault
from muster.agent.follow import Chunk
from muster.agent.reasons import Reason
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.resources import NODES, PODS, Object, holds
from muster.clients.kube.watch import Changed, Current, Interrupted, watch
from muster.core.files import write_atomically
from muster.model.backend import Launch, Payload
from muster.platforms.kubernetes.pods.connection import PodConnection
from muster.platforms.kubernetes.pods.status import Clock, abnormal_end, container_state, on_silent_node
from muster.platforms.kubernetes.pods.templates import NODE_SETUP
from muster.platforms.streaming.threads import ObserverThreads

# On the pods of an elastic job, whose nodes are numbered in the order in which they came.
NODE_LABEL = "muster-node"
_INDEX = "batch.kubernetes.io/job-completion-index"

# After an outage of the control plane, the cluster can give up on healthy nodes for a moment. So a node is lost
# only if muster cannot hear it either.
_GIVEN_UP_SECONDS, _SILENT_SECONDS = 3, 5
# For a node that the cluster still believes in.
_UNREACHABLE_SECONDS = 120


@dataclass
class NodeAssignment:
    """A pod's node number, and its address."""

    node: int
    address: str
    # All its files have been fetched, so nothing more is to be said of it.
    settled: bool = False


def node_of(pod: Object, *, elastic: bool) -> int | None:
    """Returns the pod's node number, or None if it has none yet."""
    metadata = pod["metadata"]
    number = metadata["labels"].get(NODE_LABEL) if elastic else metadata.get("annotations", {}).get(_INDEX)
    return None if number is None else int(number)


class PodAssignments:
    """Remembers which pod is which node, in the launch's folder, so that a later process can go on."""

    def __init__(self, launch: Launch) -> None:
        self._path = launch.folder / f"{launch.name}-pods.json"
        self._elastic = launch.cell.job.nodes.elastic
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self.by_pod = {name: NodeAssignment(**fields) for name, fields in stored.items()}

    def hub(self) -> NodeAssignment | None:
        """Returns node 0, whose agent the others connect to."""
        return next((assignment for assignment in self.by_pod.values() if assignment.node == 0), None)

    def assign(self, pod: Object) -> NodeAssignment:
        """Makes the pod a node. One that has no number yet gets the next."""
        node = node_of(pod, elastic=self._elastic)
        assignment = NodeAssignment(len(self.by_pod) if node is None else node, pod["status"]["podIP"])
        self.by_pod[pod["metadata"]["name"]] = assignment
        self.save()
        return assignment

    def save(self) -> None:
        write_atomically(self._path, json.dumps({name: asdict(assignment) for name, assignment in self.by_pod.items()}))


class Liveness:
    """Tells a pod whose node has died from one that is only hard to reach."""

    def __init__(
        self, threads: ObserverThreads, client: Client, selector: Mapping[str, str], clock: Clock = time.monotonic
    ) -> None:
        self._clock = clock
        self._threads, self._client, self._selector = threads, client, selector
        self._watching = self._nodes_current = False
        self._ready: dict[str, bool] = {}
        self._first_seen: dict[str, float] = {}
        self._given_up_since: dict[str, float] = {}

    def loss(self, pod: Object, connection: PodConnection | None, in_sight_since: float) -> Fault | None:
        """Returns a Fault if the pod's node is lost. Ask every second or so.

        `in_sight_since` is when, by the clock, the API server last came back.
        """
        name, host, now = pod["metadata"]["name"], pod["spec"].get("nodeName"), self._clock()
        if not host:
            return None
        last_heard = connection.last_heard if connection else self._first_seen.setdefault(name, now)
        silent = now - max(in_sight_since, last_heard)
        if silent > _SILENT_SECONDS and not self._watching:
            self._watching = True
            self._threads.spawn(self._watch_nodes)
        node_not_ready = self._nodes_current and not self._ready.get(host, True)
        if not (on_silent_node(pod) or node_not_ready):
            self._given_up_since.pop(name, None)
        elif now - self._given_up_since.setdefault(name, now) > _GIVEN_UP_SECONDS and silent > _SILENT_SECONDS:
            return Fault(Reason.NODE_LOST, f"the node {host} stopped answering, and pod {name} with it", gone=True)
        if connection and connection.failure and silent > _UNREACHABLE_SECONDS:
            return Fault(Reason.NODE_LOST, f"pod {name} on {host} cannot be reached: {connection.failure}", gone=True)
        if self._nodes_current and host not in self._ready and silent > _SILENT_SECONDS:
            self._ready.setdefault(host, self._client.get(NODES, host) is not None)
        return None

    def _watch_nodes(self) -> None:
        """Watches the nodes: a pod's status shows nothing of one that was removed, or died before the pod was ready."""
        for update in watch(self._client, NODES, self._threads.stop, self._selector):
            if isinstance(update, Changed):
                self._ready[update.object["metadata"]["name"]] = holds(update.object, "Ready") and not update.deleted
                continue
            self._nodes_current = isinstance(update, Current)
            if isinstance(update, Interrupted) and isinstance(update.error, ApiError) and update.error.status == 403:
                return


class NodeSetup:
    """Sends the payload to the `node-setup` containers, and fetches their output."""

    def __init__(self, threads: ObserverThreads, client: Client, launch: Launch, payload: Payload) -> None:
        self._threads, self._client, self._launch, self._payload = threads, client, launch, payload
        self._connections: dict[str, PodConnection] = {}
        self._ended: dict[str, Fault | None] = {}

    def follow(self, pod: Object, node: int) -> Fault | None:
        """Returns a Fault if the pod's set-up has failed. Call it whenever the pod has changed.

        The output joins the files of `node`.
        """
        name, state = pod["metadata"]["name"], container_state(pod, NODE_SETUP)
        if "running" in state and name not in self._connections:
            spec, payload = self._launch.spec, self._payload
            self._connections[name] = PodConnection(
                self._threads, self._client, name, NODE_SETUP, spec, payload, follow=False
            )
        elif "terminated" in state and name not in self._ended:
            if name in self._connections:
                self._connections[name].close()
            host, code = pod["spec"]["nodeName"], state["terminated"]["exitCode"]
            tail = self._save_output(name, node, f"logs/node-setup-{host}.log")
            failure = Fault(Reason.SETUP, f"node-setup failed on {host} with exit code {code}", excerpt=tail)
            self._ended[name] = (abnormal_end(pod, NODE_SETUP) or failure) if code else None
        return self._ended.get(name)

    def _save_output(self, pod: str, node: int, path: str) -> str:
        """Saves the container's log at `path`, and returns its end."""
        output = b"".join(self._client.stream(self._client.path(PODS, pod, "log"), {"container": NODE_SETUP}))
        held = self._threads.offsets(node).get(path, 0)
        if output[held:]:
            self._threads.write(node, Chunk(path, held, output[held:]))
        return output[-4000:].decode(errors="replace")
