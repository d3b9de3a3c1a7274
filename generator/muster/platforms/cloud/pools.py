"""What a pool is on every cloud: which ones to try, how its nodes are marked, and when they can take a job.

Nodes offer no GPUs without NVIDIA's device plugin, so muster runs one where the cloud does not.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from muster.agent.reasons import Reason
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.resources import DAEMON_SETS, NODES, Object, holds
from muster.core import console
from muster.core.errors import InfrastructureError
from muster.core.ownership import Owner, Tags
from muster.core.retry import Pending
from muster.model.config import NodeType
from muster.model.provider import NoCapacity, Owned, PoolState, Ready, Refused, Request, Shape
from muster.platforms.kubernetes.placement import PodPlacement, as_pod_placement, existing_nodes, gpu_resource

Body = dict[str, Any]

# The label and the taint on a pool's nodes. Their value is the pool's name.
POOL = "muster-pool"
# The pool that comes with a cluster made for a run, and goes with it.
SYSTEM_POOL = "system"
_SPOT_ORDER = {"never": [False], "prefer": [True, False], "always": [True]}

NVIDIA = "nvidia.com/gpu"
_PLUGIN_IMAGE = "nvcr.io/nvidia/k8s-device-plugin:v0.17.3"
_SOCKETS = "/var/lib/kubelet/device-plugins"


class CloudPools(ABC):
    """The pools of one managed Kubernetes cluster.

    A cloud supplies the abstract methods. `nodes` says whether a pool's nodes are ready in the cluster.
    """

    # The longest name that a pool may have.
    name_limit: int

    def __init__(self, nodes: NodeWatcher) -> None:
        self._nodes = nodes
        self._refused_at_once: dict[str, NoCapacity | Refused] = {}

    def requests(self, shape: Shape, owner: Owner, now: float, generation: int = 0) -> list[Request]:
        node_type = shape.node_type
        choices = [
            PoolChoice(machine, spot, zone)
            for spot in _SPOT_ORDER[node_type.spot]
            for machine in node_type.machines
            for zone in self._zones(node_type)
        ]
        tags, requests = owner.tags(now), []
        for number, choice in enumerate(choices):
            name = owner.name("pool", generation, number, hint=owner.lane, limit=self.name_limit)
            own_taint = {"key": POOL, "operator": "Equal", "value": name, "effect": "NoSchedule"}
            taints = [*([gpu_resource(node_type)] if node_type.gpus else []), *self._added_taints(choice)]
            tolerated = [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints]
            placement = PodPlacement(
                selector={POOL: name},
                tolerations=(own_taint, *tolerated, *existing_nodes(node_type).tolerations),
                gpus=node_type.gpus,
                gpu_resource=gpu_resource(node_type),
                arriving=True,
                disposable=True,
            )
            body = self._body(name, choice, shape, tags, owner.lifetime)
            requests.append(Request(name, choice.describe(shape.nodes.max), shape, placement, tags, body))
        return requests

    def begin(self, request: Request) -> None:
        self._nodes.check(request, plugin=self.may_run_plugin(request.shape.node_type))
        try:
            self._create(request)
        except InfrastructureError as error:
            if error.reason not in (Reason.NO_CAPACITY, Reason.QUOTA):
                raise
            self._refused_at_once[request.name] = refusal_for(error.reason, str(error), self._quota_advice(request))

    def poll(self, request: Request) -> PoolState:
        if refusal := self._refused_at_once.get(request.name):
            return refusal
        in_cloud = self._state_in_cloud(request)
        if isinstance(in_cloud, Pending):
            return in_cloud
        nodes = self._nodes.state(request, plugin=self.may_run_plugin(request.shape.node_type))
        # An elastic job can start on the nodes that it got, whatever became of the others.
        return in_cloud if in_cloud and isinstance(nodes, Pending) else nodes

    def may_run_plugin(self, node_type: NodeType) -> bool:
        """Returns whether muster has to bring the device plugin for this node type's pools."""
        return wants_plugin(node_type) and not self._has_device_plugin(node_type)

    def _vanished(self, request: Request) -> Refused:
        return Refused(Reason.PROVIDER, f"pool {request.name} was deleted while muster was waiting for it")

    def _name_taken(self, request: Request) -> InfrastructureError:
        return InfrastructureError(Reason.PROVIDER, f"there is a pool called {request.name}, and it is not this run's")

    def _zones(self, node_type: NodeType) -> list[str | None]:
        return list(node_type.options.get("zones") or [None])

    def _added_taints(self, choice: PoolChoice) -> list[str]:
        """Returns the keys of the taints that the cloud itself puts on such nodes."""
        return []

    @abstractmethod
    def _has_device_plugin(self, node_type: NodeType) -> bool:
        """Returns whether the cloud itself runs NVIDIA's device plugin on such nodes."""

    @abstractmethod
    def _body(self, name: str, choice: PoolChoice, shape: Shape, tags: Tags, lifetime: int) -> Body:
        """Returns the create request, offline. No overlay can take away the name, the tags, the label or the taint."""

    @abstractmethod
    def _create(self, request: Request) -> None:
        """Sends the request. A pool of this run that is already there is no error."""

    @abstractmethod
    def _state_in_cloud(self, request: Request) -> Pending | NoCapacity | Refused | None:
        """Returns why the cloud says that the pool cannot be used now, or None to let its nodes decide."""

    @abstractmethod
    def _quota_advice(self, request: Request) -> str:
        """Returns the sentence that says which quota to ask for, and where."""

    @abstractmethod
    def resize(self, request: Request, nodes: int) -> None: ...

    @abstractmethod
    def find(self, tags: Tags) -> list[Owned]: ...

    @abstractmethod
    def begin_delete(self, owned: Owned) -> None: ...


@dataclass(frozen=True)
class PoolChoice:
    """One machine type, price and zone in which to try a pool."""

    machine: str
    spot: bool
    # A zone, or on EKS a subnet. None: left to the provider.
    zone: str | None

    def describe(self, nodes: int) -> str:
        spot = " (spot)" if self.spot else ""
        zone = f" in {self.zone}" if self.zone else ""
        return f"{nodes} x {self.machine}{spot}{zone}"


class NodeWatcher:
    """Reads a pool's nodes in the cluster.

    `plugin` says that their image has no device plugin, and muster may run one.
    """

    def __init__(self, client: Client) -> None:
        self._client = client

    def check(self, request: Request, *, plugin: bool) -> None:
        """Raises now what would otherwise show only once the nodes are paid for."""
        self._client.list(NODES, as_pod_placement(request.placement).selector)
        if plugin:
            check_plugin(self._client, request.shape.node_type)

    def state(self, request: Request, *, plugin: bool) -> Pending | Ready | Refused:
        """Returns whether enough nodes are ready with their GPUs, and starts the device plugin where it is missing."""
        placement, needed = as_pod_placement(request.placement), request.shape.nodes.min
        joined = self._client.list(NODES, placement.selector)
        ready = [node for node in joined if holds(node, "Ready") and not node["spec"].get("unschedulable")]
        usable = [node for node in ready if _count(node, "allocatable", placement.gpu_resource) >= placement.gpus]
        if len(usable) >= needed:
            return Ready()
        gpus = max((_count(node, "capacity", placement.gpu_resource) for node in joined), default=0)
        if 0 < gpus < placement.gpus:
            return Refused(
                Reason.UNSCHEDULABLE,
                f"node type {request.shape.node_type.name} asks for {placement.gpus} GPUs, but each of "
                f"{request.description} has {gpus}. Lower `gpus`, or choose a larger machine.",
            )
        if plugin and ready and not gpus:
            _ensure_plugin(self._client, request, joined)
        if len(ready) >= needed:
            return Pending(f"the nodes are ready, and do not offer {placement.gpu_resource} yet")
        return Pending(f"{len(ready)} of {needed} nodes are ready")


def merge_patch(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> Body:
    """Applies `overlay` as a JSON merge patch: mappings merge, null removes a key, and anything else replaces."""
    result = dict(base)
    for key, value in overlay.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, Mapping):
            result[key] = merge_patch(result[key] if isinstance(result.get(key), Mapping) else {}, value)
        else:
            result[key] = value
    return result


def disk_size(node_type: NodeType) -> int:
    """Returns a node's disk size in GiB. A CUDA image alone can fill a cloud's default disk."""
    return int(node_type.options.get("disk", 200 if node_type.gpus else 100))


def refusal_for(reason: Reason, message: str, quota_advice: str) -> NoCapacity | Refused:
    """Returns a failed pool's state. Only after a lack of capacity is the next request tried."""
    if reason is Reason.NO_CAPACITY:
        return NoCapacity(message)
    return Refused(reason, f"{message}\n{quota_advice}" if reason is Reason.QUOTA else message)


def _count(node: Object, field: str, resource: str) -> int:
    amount = str(node["status"].get(field, {}).get(resource, 0))
    return int(amount) if amount.isdigit() else 0


def wants_plugin(node_type: NodeType) -> bool:
    """Returns whether the node type makes pools with NVIDIA GPUs, and lets muster run a device plugin on them."""
    allowed: bool = node_type.options.get("device-plugin", {}).get("install", True)
    return allowed and bool(node_type.machines) and node_type.gpus > 0 and gpu_resource(node_type) == NVIDIA


def plugin_namespace(node_type: NodeType, default: str) -> str:
    return str(node_type.options.get("device-plugin", {}).get("namespace", default))


def check_plugin(client: Client, node_type: NodeType) -> None:
    """Tries the plugin in a dry run, before nodes are paid for.

    Its pod is tried too: where host paths are forbidden, only the pods would be refused.
    """
    client = client.in_namespace(plugin_namespace(node_type, client.namespace))
    daemon_set = _daemon_set("muster-check", node_type, {"muster-pool": "none"}, {}, [])
    pod = {"apiVersion": "v1", "kind": "Pod", **daemon_set["spec"]["template"], "metadata": {"name": "muster-check"}}
    with _explained():
        client.create(daemon_set, dry_run=True)
        client.create(pod, dry_run=True)


def _ensure_plugin(client: Client, request: Request, nodes: Sequence[Object]) -> None:
    """Runs the device plugin on the pool, unless there is one.

    The pool's nodes own it, so the cluster removes it with them, whichever layer of cleanup gets there.
    """
    node_type, name = request.shape.node_type, f"{request.name}-gpu"
    client = client.in_namespace(plugin_namespace(node_type, client.namespace))
    owners = [
        {"apiVersion": "v1", "kind": "Node", "name": node["metadata"]["name"], "uid": node["metadata"]["uid"]}
        for node in nodes
    ]
    with _explained():
        if client.get(DAEMON_SETS, name) or _has_another_plugin(client, nodes[0]):
            return
        client.ensure(_daemon_set(name, node_type, as_pod_placement(request.placement).selector, request.tags, owners))
    console.info(f"running NVIDIA's device plugin on pool {request.name}")


def _has_another_plugin(client: Client, node: Object) -> bool:
    """Looks for a plugin on the node, since two would fight over one socket.

    Without the right to look, it finds none.
    """
    try:
        pods = client.request("GET", "/api/v1/pods", {"fieldSelector": f"spec.nodeName={node['metadata']['name']}"})
    except ApiError:
        return False
    names = (pod["metadata"]["name"] for pod in pods.get("items") or ())
    return any("device-plugin" in name and ("nvidia" in name or "gpu" in name) for name in names)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise InfrastructureError(
            error.reason,
            f"a pool's GPUs need NVIDIA's device plugin, which muster may not run: {error}\n"
            "Allow it (`muster doctor --setup`), or set the node type's `device-plugin` to another `namespace`, "
            "or to `install: false` if the cluster has one that tolerates the taint muster-pool.",
        ) from error


def _daemon_set(
    name: str, node_type: NodeType, selector: Mapping[str, str], tags: Tags, owners: Sequence[Object]
) -> Object:
    # Its pods have the tags too, so that cleanup finds those whose node went first.
    labels = {**tags, "muster-device-plugin": name}
    container = {
        "name": "plugin",
        "image": node_type.options.get("device-plugin", {}).get("image", _PLUGIN_IMAGE),
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "500m", "memory": "256Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "sockets", "mountPath": _SOCKETS}],
    }
    pod = {
        "nodeSelector": dict(selector),
        "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "sockets", "hostPath": {"path": _SOCKETS}}],
    }
    return {
        "apiVersion": DAEMON_SETS.api_version,
        "kind": DAEMON_SETS.kind,
        "metadata": {"name": name, "labels": labels, "ownerReferences": list(owners)},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}},
    }
