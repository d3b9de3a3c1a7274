"""Whether a pool's nodes can take a job."""

from __future__ import annotations

from muster.agent.reasons import Reason
from muster.kube.client import Client
from muster.kube.resources import NODES, Object, holds
from muster.providers.cloud import device_plugin
from muster.providers.protocol import Pending, Ready, Refused, Request


class NodeWatcher:
    """`plugin` says that the cloud's image has no device plugin, and that muster may run one."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def check(self, request: Request, *, plugin: bool) -> None:
        """Raises now what would otherwise show only once the nodes are paid for."""
        self._client.list(NODES, request.placement.selector)
        if plugin:
            device_plugin.check(self._client, request.shape.node_type)

    def state(self, request: Request, *, plugin: bool) -> Pending | Ready | Refused:
        placement, needed = request.placement, request.shape.nodes.min
        joined = self._client.list(NODES, placement.selector)
        ready = [node for node in joined if holds(node, "Ready") and not node["spec"].get("unschedulable")]
        if sum(_count(node, "allocatable", placement.gpu_resource) >= placement.gpus for node in ready) >= needed:
            return Ready()
        gpus = max((_count(node, "capacity", placement.gpu_resource) for node in joined), default=0)
        if 0 < gpus < placement.gpus:
            return Refused(
                Reason.UNSCHEDULABLE,
                f"node type {request.shape.node_type.name} asks for {placement.gpus} GPUs, but each of "
                f"{request.description} has {gpus}. Lower `gpus`, or choose a larger machine.",
            )
        if plugin and ready and not gpus:
            device_plugin.ensure(self._client, request, joined)
        if len(ready) >= needed:
            return Pending(f"the nodes are ready, and do not offer {placement.gpu_resource} yet")
        return Pending(f"{len(ready)} of {needed} nodes are ready")


def _count(node: Object, field: str, resource: str) -> int:
    amount = str(node["status"].get(field, {}).get(resource, 0))
    return int(amount) if amount.isdigit() else 0
