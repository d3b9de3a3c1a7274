"""Makes pools as AmlCompute clusters."""

from __future__ import annotations

from muster.agent.reasons import Reason
from muster.clients.arm import Arm, Json, Operation, error_text, properties, reason_for
from muster.core import ownership
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.ownership import Owner, Tags
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.config import NodeType
from muster.model.provider import NoCapacity, Owned, PoolState, Ready, Refused, Request, Shape
from muster.platforms.azureml.setup import ComputePlacement, Setup

_PRIORITIES = {"never": ["Dedicated"], "prefer": ["LowPriority", "Dedicated"], "always": ["LowPriority"]}
_SHORTAGES = ("OutOfCapacity", "InsufficientCapacity", "InvalidVmSize", "not supported in")
# Long enough for the next cell of a lane, or for an image to be built.
_IDLE = "PT20M"


class ComputePools:
    """The compute clusters that muster makes in one workspace."""

    def __init__(self, arm: Arm, setup: Setup) -> None:
        self._arm, self._setup = arm, setup
        self._refusals: dict[str, str] = {}
        self._creations: dict[str, Operation] = {}

    def requests(self, shape: Shape, owner: Owner, now: float, generation: int = 0) -> list[Request]:
        node_type, tags = shape.node_type, owner.tags(now)
        requests = []
        for priority in _PRIORITIES[node_type.spot]:
            for machine in node_type.machines:
                name = owner.name("compute", machine, priority, generation, limit=24)
                cluster = {"vmSize": machine, "vmPriority": priority, "osType": "Linux"}
                cluster |= {"remoteLoginPortPublicAccess": "Disabled"}
                scale = _scale(shape.nodes.max, shape.nodes.max)
                compute = {"computeType": "AmlCompute", "properties": cluster | scale}
                body = {"tags": tags, "identity": _identity(node_type), "properties": compute}
                description = f"{shape.nodes.max} x {machine}{' (low priority)' if priority == 'LowPriority' else ''}"
                requests.append(Request(name, description, shape, ComputePlacement(name), tags, body))
        return requests

    def begin(self, request: Request) -> None:
        compute_id = self._setup.compute_id(request.name)
        if self._arm.get(compute_id):
            return
        location = (self._arm.get(self._setup.workspace_id) or {}).get("location")
        body = {"location": location, **request.body}
        try:
            if operation := creating(lambda: self._arm.change("PUT", compute_id, body)):
                self._creations[request.name] = operation
        except TryAgain:
            raise
        except InfrastructureError as error:
            self._refusals[request.name] = str(error)

    def poll(self, request: Request) -> PoolState:
        compute = self._arm.get(self._setup.compute_id(request.name))
        if compute is None:
            return self._without_compute(request)
        general = properties(compute)
        specific = properties(general)
        if general.get("provisioningState") in ("Failed", "Canceled"):
            return _failure(request, error_text(general.get("provisioningErrors")) or "its creation failed")
        counts = specific.get("nodeStateCounts") or {}
        usable = counts.get("idleNodeCount", 0) + counts.get("runningNodeCount", 0)
        if general.get("provisioningState") == "Succeeded" and usable >= request.shape.nodes.max:
            if specific["scaleSettings"]["minNodeCount"]:
                self.resize(request, request.shape.nodes.max)
            return Ready()
        if errors := error_text(specific.get("errors")):
            return _failure(request, errors)
        return Pending(f"{usable} of {request.shape.nodes.max} nodes of {request.name} are ready")

    def resize(self, request: Request, nodes: int) -> None:
        """Sets the most nodes, and no least number, so that Azure ends idle nodes even if muster never comes back."""
        self._arm.change(
            "PATCH", self._setup.compute_id(request.name), {"properties": {"properties": _scale(0, nodes)}}
        )

    def find(self, tags: Tags) -> list[Owned]:
        found = []
        for compute in self._arm.entries(f"{self._setup.workspace_id}/computes"):
            its_tags, general = compute.get("tags") or {}, properties(compute)
            if (
                general.get("computeType") == "AmlCompute"
                and ownership.RUN in its_tags
                and ownership.matches(its_tags, tags)
            ):
                found.append(
                    Owned("compute cluster", compute["name"], its_tags, general["provisioningState"] == "Deleting")
                )
        return found

    def begin_delete(self, owned: Owned) -> None:
        self._arm.change("DELETE", self._setup.compute_id(owned.name), underlyingResourceAction="Delete")

    def _without_compute(self, request: Request) -> PoolState:
        """Returns the state of a pool whose compute is not there.

        Its request was refused, perhaps to an earlier process, which took the reason with it, so it may be sent again.
        """
        if operation := self._creations.get(request.name):
            over, failure = self._arm.progress(operation)
            if over:
                return _failure(request, failure or "it was deleted")
            return Pending(f"creating {request.name}")
        if request.name not in self._refusals:
            self.begin(request)
        refusal = self._refusals.get(request.name)
        return _failure(request, refusal) if refusal else Pending(f"creating {request.name}")


def _identity(node_type: NodeType) -> Json:
    """Returns the identity with which the nodes pull images. Only one that outlives the pool can be given roles."""
    if given := node_type.options.get("identity"):
        return {"type": "UserAssigned", "userAssignedIdentities": {given: {}}}
    return {"type": "SystemAssigned"}


def _scale(least: int, most: int) -> Json:
    return {"scaleSettings": {"minNodeCount": least, "maxNodeCount": most, "nodeIdleTimeBeforeScaleDown": _IDLE}}


def _failure(request: Request, text: str) -> NoCapacity | Refused:
    reason = reason_for(text)
    if reason is Reason.NO_CAPACITY or any(word in text for word in _SHORTAGES):
        return NoCapacity(text)
    advice = "\nAsk for more Azure Machine Learning quota for this size and priority." if reason is Reason.QUOTA else ""
    return Refused(reason, f"Azure ML refuses {request.description}: {text}{advice}")
