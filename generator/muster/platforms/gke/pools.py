"""Makes pools as GKE node pools."""

from __future__ import annotations

from contextlib import suppress

from muster.agent.reasons import Reason
from muster.core import ownership
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.ownership import Tags, matches
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.config import NodeType
from muster.model.provider import NoCapacity, Owned, Refused, Request, Shape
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
from muster.platforms.gke import accelerator
from muster.platforms.gke.api import CLOUD_PLATFORM, Gke, Record, conditions, reason_for

# From a lasting pool of the cluster.
_COPIED_SETTINGS = ("serviceAccount", "oauthScopes", "tags", "shieldedInstanceConfig")
_UNDER_WAY = ("PENDING", "RUNNING")
# The bounds of maxRunDuration, in seconds.
_SHORTEST_RUN, _LONGEST_RUN = 30, 120 * 86400


class GkePools(CloudPools):
    """The node pools that muster makes in one GKE cluster."""

    name_limit = 39

    def __init__(self, api: Gke, nodes: NodeWatcher) -> None:
        super().__init__(nodes)
        self._api = api
        self._operations: dict[str, str] = {}

    def find(self, tags: Tags) -> list[Owned]:
        listing = self._api.call("list_node_pools", (404,), parent=self._api.path)
        if listing is None:
            raise self._api.missing()
        return [
            Owned("pool", pool["name"], labels_of(pool), pool.get("status") == "STOPPING")
            for pool in listing.get("nodePools", ())
            if matches(labels_of(pool), tags) and pool["name"] != SYSTEM_POOL
        ]

    def begin_delete(self, owned: Owned) -> None:
        if not owned.deleting:
            self._api.call("delete_node_pool", (404,), name=self._path(owned.name))

    def resize(self, request: Request, nodes: int) -> None:
        self._api.call("set_node_pool_size", name=self._path(request.name), nodeCount=nodes)

    def _path(self, name: str) -> str:
        return f"{self._api.path}/nodePools/{name}"

    def _added_taints(self, choice: PoolChoice) -> list[str]:
        # Only on Arm machines, where a job that names one surely means to run.
        return ["kubernetes.io/arch"]

    def _has_device_plugin(self, node_type: NodeType) -> bool:
        return True

    def _body(self, name: str, choice: PoolChoice, shape: Shape, tags: Tags, lifetime: int) -> Body:
        node_type, nodes = shape.node_type, shape.nodes
        config: Body = {
            "machineType": choice.machine,
            "diskSizeGb": disk_size(node_type),
            "spot": choice.spot,
            "maxRunDuration": f"{min(max(lifetime, _SHORTEST_RUN), _LONGEST_RUN)}s",
        }
        if node_type.gpus and (attached := accelerator(choice.machine, node_type)):
            driver = {"gpuDriverInstallationConfig": {"gpuDriverVersion": "DEFAULT"}}
            config["accelerators"] = [{"acceleratorType": attached[0], "acceleratorCount": attached[1], **driver}]
        if account := node_type.options.get("node-service-account"):
            config |= {"serviceAccount": account, "oauthScopes": [CLOUD_PLATFORM]}
        pool: Body = {"initialNodeCount": nodes.max, "config": config}
        if nodes.min < nodes.max:
            pool["autoscaling"] = {"enabled": True, "minNodeCount": nodes.min, "maxNodeCount": nodes.max}
        if choice.zone:
            pool["locations"] = [choice.zone]
        pool = merge_patch(pool, node_type.options.get("request", {}))
        taints = [*pool.get("config", {}).get("taints", ()), {"key": POOL, "value": name, "effect": "NO_SCHEDULE"}]
        return merge_patch(
            pool, {"name": name, "config": {"labels": {POOL: name}, "taints": taints, "resourceLabels": tags}}
        )

    def _create(self, request: Request) -> None:
        cluster = standard_cluster(self._api)
        lasting = (
            pool.get("config", {})
            for pool in cluster.get("nodePools", ())
            if ownership.VERSION not in labels_of(pool) or pool["name"] == SYSTEM_POOL
        )
        source = next(lasting, {"oauthScopes": [CLOUD_PLATFORM]})
        config = {key: source[key] for key in _COPIED_SETTINGS if key in source}
        # The count is per zone, and without this the pool would be in all of the cluster's.
        copied = {"locations": cluster["locations"][:1], "config": config}
        pool = merge_patch(copied, request.body)
        operation = creating(lambda: self._api.call("create_node_pool", (409,), parent=self._api.path, nodePool=pool))
        if operation is not None:
            self._operations[request.name] = operation["name"]
            return
        there = self._api.call("get_node_pool", (404,), name=self._path(request.name))
        if there is None:
            raise TryAgain(f"cluster {self._api.name} is busy")
        if not matches(labels_of(there), request.tags):
            raise self._name_taken(request)

    def _state_in_cloud(self, request: Request) -> Pending | NoCapacity | Refused | None:
        pool = self._api.call("get_node_pool", (404,), name=self._path(request.name))
        status = pool and pool.get("status")
        if status == "RUNNING":
            return None
        if status == "STOPPING":
            return self._vanished(request)
        operation = self._creation(request.name)
        error = operation.get("error", {}).get("message", "")
        if pool is None and not error:
            if operation.get("status") in _UNDER_WAY:
                return Pending("GKE is creating the pool")
            return self._vanished(request)
        errors = error or conditions(pool or {}) or self._instance_errors(pool or {})
        reason = reason_for(errors)
        if reason or error or status in ("ERROR", "RUNNING_WITH_ERROR"):
            return refusal_for(reason or Reason.PROVIDER, errors or "GKE gave no cause", self._quota_advice(request))
        return None

    def _creation(self, name: str) -> Record:
        """Returns the operation that makes the pool, which an earlier process may have started."""
        api = self._api
        if name not in self._operations:
            for each in (api.call("list_operations", parent=api.parent) or {}).get("operations", ()):
                is_creation = each.get("operationType") == "CREATE_NODE_POOL"
                if is_creation and each.get("targetLink", "").endswith(f"/clusters/{api.name}/nodePools/{name}"):
                    self._operations[name] = each["name"]
        if name not in self._operations:
            return {}
        return api.call("get_operation", (404,), name=f"{api.parent}/operations/{self._operations[name]}") or {}

    def _instance_errors(self, pool: Record) -> str:
        """Returns a stockout or a lack of quota that Compute Engine knows of. GKE can take 35 minutes to give up."""
        for address in pool.get("instanceGroupUrls", ()):
            with suppress(InfrastructureError):
                for each in self._api.send("GET", f"{address}/listErrors").get("items", ()):
                    text = f"{each['error'].get('code')}: {each['error'].get('message')}"
                    if reason_for(text):
                        return text
        return ""

    def _quota_advice(self, request: Request) -> str:
        config = request.body["config"]
        kinds = [each["acceleratorType"] for each in config.get("accelerators", ())]
        wanted = f"{kinds[0]} GPUs, GPUS_ALL_REGIONS and CPUs" if kinds else f"the CPUs of {config.get('machineType')}"
        return (
            f"Ask for more under IAM & Admin > Quotas in project {self._api.options['project']}: {wanted}"
            f"{' (preemptible)' if config.get('spot') else ''}. Or lower `max-parallel`."
        )


def labels_of(pool: Record) -> Tags:
    labels: Tags = pool.get("config", {}).get("resourceLabels", {})
    return labels


def standard_cluster(api: Gke) -> Record:
    """Returns the cluster, and raises if it is missing or is an Autopilot cluster, which takes no pools."""
    cluster = api.describe()
    if cluster is None:
        raise api.missing()
    if cluster.get("autopilot", {}).get("enabled"):
        advice = "Give the node type a `selector` instead of `machine`."
        raise InfrastructureError(
            Reason.PROVIDER, f"{api.name} is an Autopilot cluster, which takes no pools. {advice}"
        )
    return cluster
