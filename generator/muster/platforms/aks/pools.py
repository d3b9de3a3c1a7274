"""Makes pools as AKS agent pools."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

from muster.clients.arm import reason_for
from muster.core.errors import InfrastructureError, Throttled
from muster.core.ownership import Tags, matches
from muster.core.retry import SparingPace
from muster.core.threads import creating
from muster.model.config import NodeType
from muster.model.provider import NoCapacity, Owned, Refused, Request, Shape
from muster.platforms.aks.api import Aks, failure_text
from muster.platforms.cloud.pools import (
    POOL,
    SYSTEM_POOL,
    Body,
    CloudPools,
    NodeWatcher,
    PoolChoice,
    disk_size,
    merge_patch,
    refusal_for,
)

# From the cluster's system pool.
_COPIED_SETTINGS = ("vnetSubnetID", "podSubnetID")
_READ_ONLY = ("provisioningState", "status", "currentOrchestratorVersion", "nodeImageVersion", "eTag")


class AksPools(CloudPools):
    """The agent pools that muster makes in one AKS cluster."""

    name_limit = 11

    def __init__(self, api: Aks, nodes: NodeWatcher) -> None:
        super().__init__(nodes)
        self._api = api
        # Both by a pool's name.
        self._paces: dict[str, SparingPace] = defaultdict(SparingPace)
        self._last_seen: dict[str, NoCapacity | Refused | None] = {}

    def find(self, tags: Tags) -> list[Owned]:
        return [
            Owned("pool", name, pool["tags"], pool["provisioningState"] == "Deleting", pool["provisioningState"])
            for name, pool in self._api.pools().items()
            if matches(pool.get("tags") or {}, tags) and name != SYSTEM_POOL
        ]

    def begin_delete(self, owned: Owned) -> None:
        if not owned.deleting:
            self._api.begin_delete(
                self._api.pool_id(owned.name),
                abort=owned.handle in ("Creating", "Scaling", "Updating"),
                query={"ignore-pod-disruption-budget": "true"},
            )

    def resize(self, request: Request, nodes: int) -> None:
        pool = self._api.pool(request.name)
        if pool is None:
            vanished = self._vanished(request)
            raise InfrastructureError(vanished.reason, vanished.message)
        dropped = dict.fromkeys((*_READ_ONLY, "minCount", "maxCount"))
        self._put(request.name, merge_patch(pool, {**dropped, "count": nodes, "enableAutoScaling": False}))

    def _added_taints(self, choice: PoolChoice) -> list[str]:
        return ["kubernetes.azure.com/scalesetpriority"] if choice.spot else []

    def _has_device_plugin(self, node_type: NodeType) -> bool:
        profile = _overlay(node_type).get("gpuProfile") or {}
        return bool(profile.get("nvidia", {}).get("managementMode") == "Managed")

    def _body(self, name: str, choice: PoolChoice, shape: Shape, tags: Tags, lifetime: int) -> Body:
        node_type, nodes = shape.node_type, shape.nodes
        pool: Body = {
            "mode": "User",
            "osType": "Linux",
            "vmSize": choice.machine,
            "count": nodes.max,
            "osDiskSizeGB": disk_size(node_type),
        }
        if nodes.min < nodes.max:
            pool |= {"enableAutoScaling": True, "minCount": nodes.min, "maxCount": nodes.max}
        if choice.spot:
            pool |= {"scaleSetPriority": "Spot", "scaleSetEvictionPolicy": "Delete", "spotMaxPrice": -1}
        if choice.zone:
            pool["availabilityZones"] = [choice.zone]
        if node_type.gpus:
            pool["gpuProfile"] = {"driver": "Install"}
        pool = merge_patch(pool, _overlay(node_type))
        taints = [*pool.get("nodeTaints", ()), f"{POOL}={name}:NoSchedule"]
        return {"properties": merge_patch(pool, {"nodeLabels": {POOL: name}, "nodeTaints": taints, "tags": tags})}

    def _create(self, request: Request) -> None:
        pools = self._api.pools()
        # A PUT would overwrite whatever has this name.
        if request.name in pools:
            if not matches(pools[request.name].get("tags") or {}, request.tags):
                raise self._name_taken(request)
            return
        system = next((pool for pool in pools.values() if pool.get("mode") == "System"), {})
        copied = {key: system[key] for key in _COPIED_SETTINGS if key in system}
        creating(lambda: self._put(request.name, copied | request.body["properties"]))

    def _put(self, name: str, properties: Body) -> None:
        self._api.arm.send("PUT", self._api.pool_id(name), {"properties": properties})

    def _state_in_cloud(self, request: Request) -> NoCapacity | Refused | None:
        """Asks AKS only now and then. It is the nodes that say when a pool is ready, so this delays no job."""
        if (pace := self._paces[request.name]).is_due():
            pace.note_call()
            with suppress(Throttled):
                self._last_seen[request.name] = self._read_failure(request)
        return self._last_seen.get(request.name)

    def _read_failure(self, request: Request) -> NoCapacity | Refused | None:
        if self._api.pool_state(request.name) in ("Creating", "Scaling", "Updating", "Succeeded"):
            return None
        pool = self._api.pool(request.name)
        if pool is None or pool["provisioningState"] == "Deleting":
            return self._vanished(request)
        if pool["provisioningState"] in ("Failed", "Canceled"):
            why = failure_text(pool)
            return refusal_for(reason_for(why), why, self._quota_advice(request))
        return None

    def _quota_advice(self, request: Request) -> str:
        pool = request.body["properties"]
        spot = pool.get("scaleSetPriority") == "Spot"
        quota = '"Total Regional Spot vCPUs"' if spot else f"the vCPUs of the family of {pool.get('vmSize')}"
        return f"Ask for more under Quotas > Compute in Azure's portal: {quota}. Or lower `max-parallel`."


def _overlay(node_type: NodeType) -> Body:
    """Returns the node type's `request`, which may be written with or without the API's wrapping `properties`."""
    overlay = node_type.options.get("request", {})
    return dict(overlay.get("properties", overlay))
