"""Makes pools as EKS managed node groups."""

from __future__ import annotations

import re
from datetime import datetime, timezone

from muster.agent.reasons import Reason
from muster.core import console, ownership
from muster.core.errors import BadInput, InfrastructureError, Problem, TryAgain
from muster.core.ownership import Tags, matches
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.config import NodeType
from muster.model.provider import NoCapacity, Owned, Refused, Request, Shape
from muster.platforms.cloud.pools import (
    NVIDIA,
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
from muster.platforms.eks import uses_capacity_block
from muster.platforms.eks.api import IN_USE, Eks, Record
from muster.platforms.kubernetes.placement import gpu_resource

# In a rendered request, in place of what is looked up when it is sent.
_ZONE = "(a subnet in {})"
_SHORTAGE = re.compile(
    r"Insufficient\w*Capacity|UnfulfillableCapacity|InsufficientFreeAddresses|ReservationCapacityExceeded"
    r"|do not have sufficient .* capacity|no Spot capacity|not supported in your requested Availability Zone"
)
_QUOTA = re.compile(
    r"VcpuLimitExceeded|InstanceLimitExceeded|MaxSpotInstanceCountExceeded|vCPU limit|Max spot instance"
)
_DENIED = re.compile(r"AccessDenied|not authorized")
_ARM64_MACHINE = re.compile(r"a1\.|[a-z]+\d+g[a-z]*[.-]|[a-z0-9]+-gb\d+\.")
_QUOTA_FAMILIES = {"g": "G and VT", "vt": "G and VT", "p": "P", "inf": "Inf", "trn": "Trn", "dl": "DL", "x": "X"}


class EksPools(CloudPools):
    """The managed node groups that muster makes in one EKS cluster."""

    # EKS allows 63, and the device plugin's name is a little longer.
    name_limit = 52

    def __init__(self, api: Eks, nodes: NodeWatcher) -> None:
        super().__init__(nodes)
        self._api = api
        self._scheduled: set[str] = set()
        self._sees_activities = True

    def find(self, tags: Tags) -> list[Owned]:
        return [
            Owned("pool", group["nodegroupName"], group["tags"], group["status"] == "DELETING", group)
            for group in self._api.groups(tagged=tags)
            if group["nodegroupName"] != SYSTEM_POOL
        ]

    def begin_delete(self, owned: Owned) -> None:
        self._api.delete_group(owned.handle)

    def resize(self, request: Request, nodes: int) -> None:
        sizes = {"minSize": nodes, "maxSize": max(nodes, 1), "desiredSize": nodes}
        place = {"clusterName": self._api.name, "nodegroupName": request.name}
        self._api.call("eks", "update_nodegroup_config", (), scalingConfig=sizes, **place)

    def _zones(self, node_type: NodeType) -> list[str | None]:
        return list(node_type.options.get("zones") or node_type.options.get("subnets") or [None])

    def _has_device_plugin(self, node_type: NodeType) -> bool:
        image = node_type.options.get("request", {}).get("amiType") or node_type.options.get("ami-type")
        return str(image).startswith("BOTTLEROCKET")

    def _body(self, name: str, choice: PoolChoice, shape: Shape, tags: Tags, lifetime: int) -> Body:
        node_type, options = shape.node_type, shape.node_type.options
        body: Body = {
            "scalingConfig": {"minSize": shape.nodes.min, "maxSize": shape.nodes.max, "desiredSize": shape.nodes.max},
            "instanceTypes": [choice.machine],
            "capacityType": "SPOT" if choice.spot else "ON_DEMAND",
        }
        if uses_capacity_block(node_type):
            # Its template has to name the type, and EKS refuses one in both places.
            del body["instanceTypes"]
        image = options.get("ami-type") or ami_type(choice.machine, gpu_resource(node_type) if node_type.gpus else None)
        if image != "CUSTOM":
            body["amiType"] = image
        if template := options.get("launch-template"):
            body["launchTemplate"] = {key: str(value) for key, value in template.items()}
        else:
            body["diskSize"] = disk_size(node_type)
        if role := options.get("node-role"):
            body["nodeRole"] = role
        if choice.zone:
            body["subnets"] = [_ZONE.format(choice.zone) if "zones" in options else choice.zone]
        body = merge_patch(body, options.get("request", {}))
        taints = [*body.get("taints", ()), {"key": POOL, "value": name, "effect": "NO_SCHEDULE"}]
        own = {
            "nodegroupName": name,
            # EKS wants 33 to 126 characters, though its model does not say so.
            "clientRequestToken": ownership.digest(name, 64),
            "labels": {POOL: name},
            "taints": taints,
            "tags": tags,
        }
        return merge_patch(body, own)

    def _create(self, request: Request) -> None:
        body = self._completed(request) | {"clusterName": self._api.name}
        if creating(lambda: self._api.call("eks", "create_nodegroup", (IN_USE,), **body)):
            return
        there = self._api.group(request.name)
        if there is None:
            raise TryAgain(f"cluster {self._api.name} is busy")
        if not matches(there.get("tags", {}), request.tags):
            raise self._name_taken(request)

    def _completed(self, request: Request) -> Body:
        """Returns the request's body with the role and the subnet that had to be looked up."""
        body, node_type = dict(request.body), request.shape.node_type
        zones = node_type.options.get("zones", ())
        zone = next((each for each in zones if body.get("subnets") == [_ZONE.format(each)]), None)
        has_subnet = "subnets" in body and zone is None
        subnets = body["subnets"] if has_subnet else node_type.options.get("subnets")
        if not (subnets and "nodeRole" in body):
            if (source := group_to_copy(self._api)) is None:
                raise no_group_to_copy(self._api, node_type)
            body.setdefault("nodeRole", source["nodeRole"])
            subnets = subnets or source["subnets"]
        if not has_subnet:
            body["subnets"] = [self._subnet(subnets, zone, body.get("instanceTypes", []), node_type)]
        return body

    def _subnet(self, subnets: list[str], zone: str | None, machines: list[str], node_type: NodeType) -> str:
        """Returns the first subnet in `zone`, or without a zone, the first where the machine is offered."""
        if zone is None and (len(subnets) == 1 or not machines):
            return subnets[0]
        try:
            described = self._api.call("ec2", "describe_subnets", SubnetIds=subnets)["Subnets"]
            zones = {zone} if zone else self._zones_offering(machines[0])
        except InfrastructureError as error:
            if zone or error.reason is not Reason.PERMISSION:
                raise
            return subnets[0]
        fitting = [each["SubnetId"] for each in described if each["AvailabilityZone"] in zones]
        if fitting:
            return min(fitting, key=subnets.index)  # type: ignore[no-any-return]
        there = ", ".join(sorted({each["AvailabilityZone"] for each in described}))
        if zone is None:
            raise InfrastructureError(Reason.NO_CAPACITY, f"{machines[0]} is not offered in {there}")
        message = f"the subnets are in {there}, and none is in {zone}. Change `zones`, or add to `subnets`"
        raise BadInput(Problem(message, node_type.place))

    def _zones_offering(self, machine: str) -> set[str]:
        wanted = {"LocationType": "availability-zone", "Filters": [{"Name": "instance-type", "Values": [machine]}]}
        offers = self._api.call("ec2", "describe_instance_type_offerings", (), **wanted)["InstanceTypeOfferings"]
        return {each["Location"] for each in offers}

    def _state_in_cloud(self, request: Request) -> Pending | NoCapacity | Refused | None:
        group = self._api.group(request.name)
        if group is None or group["status"] in ("DELETING", "DELETE_FAILED"):
            return self._vanished(request)
        scaling = [each["name"] for each in group.get("resources", {}).get("autoScalingGroups", ())]
        for name in scaling:
            self._end_at_expiry(name, request)
        errors = health_issues(group)
        if not reason_for(errors):
            launches = [self._failed_launch(name, request) for name in scaling]
            errors = "; ".join(filter(None, [errors, *launches]))
        reason = reason_for(errors)
        if reason or group["status"] == "CREATE_FAILED" or _is_invalid(errors):
            return refusal_for(reason or Reason.PROVIDER, errors or "EKS gave no cause", self._quota_advice(request))
        if not scaling and group["status"] == "CREATING":
            return Pending("EKS is creating the node group")
        return None

    def _failed_launch(self, scaling_group: str, request: Request) -> str:
        """Returns why the Auto Scaling group could not launch nodes. EKS itself is silent for over half an hour."""
        if not self._sees_activities:
            return ""
        try:
            reply = self._api.call("autoscaling", "describe_scaling_activities", AutoScalingGroupName=scaling_group)
        except TryAgain:
            return ""
        except InfrastructureError as error:
            if error.reason is Reason.PERMISSION:
                self._sees_activities = False
                console.warning(f"a lack of capacity will show only after half an hour. {error}")
            return ""
        activities = reply["Activities"]
        launched = [each for each in activities if each["StatusCode"] not in ("Failed", "Cancelled")]
        if sum(each.get("Description", "").startswith("Launching") for each in launched) >= request.shape.nodes.min:
            return ""
        return next((each.get("StatusMessage", "") for each in activities if each["StatusCode"] == "Failed"), "")

    def _end_at_expiry(self, scaling_group: str, request: Request) -> None:
        """Has AWS scale the group to zero when the pool expires, in case muster never comes back."""
        if scaling_group in self._scheduled:
            return
        try:
            self._api.call(
                "autoscaling",
                "put_scheduled_update_group_action",
                AutoScalingGroupName=scaling_group,
                ScheduledActionName=ownership.EXPIRES,
                StartTime=datetime.fromtimestamp(int(request.tags[ownership.EXPIRES]), timezone.utc),
                MinSize=0,
                MaxSize=0,
                DesiredCapacity=0,
            )
        except TryAgain:
            raise
        except InfrastructureError as error:
            console.warning(f"AWS will not end the nodes of {request.name} by itself when they expire. {error}")
        self._scheduled.add(scaling_group)

    def _quota_advice(self, request: Request) -> str:
        machines = request.body.get("instanceTypes") or request.shape.node_type.machines
        letters = re.match(r"[a-z]*", machines[0])
        family = _QUOTA_FAMILIES.get(letters[0] if letters else "", "Standard (A, C, D, H, I, M, R, T, Z)")
        spot = request.body.get("capacityType") == "SPOT"
        quota = f"All {family} Spot Instance Requests" if spot else f"Running On-Demand {family} instances"
        return (
            f'Ask for more in Service Quotas, in {self._api.region}: for machines, EC2\'s "{quota}" (in vCPUs); '
            'for groups, EKS\'s "Managed node groups per cluster". Or lower `max-parallel`.'
        )


def ami_type(machine: str, gpu_resource: str | None = None) -> str:
    """Returns EKS's name for the Amazon Linux image that suits the machine and its accelerators."""
    if "neuron" in (gpu_resource or ""):
        return "AL2023_x86_64_NEURON"
    architecture = "ARM_64" if _ARM64_MACHINE.match(machine) else "x86_64"
    variant = "NVIDIA" if gpu_resource == NVIDIA else "STANDARD"
    return f"AL2023_{architecture}_{variant}"


def reason_for(text: str) -> Reason | None:
    """Returns what a failure amounts to. No capacity and no quota share an issue code, so only the text tells."""
    kinds = ((_QUOTA, Reason.QUOTA), (_SHORTAGE, Reason.NO_CAPACITY), (_DENIED, Reason.PERMISSION))
    return next((reason for pattern, reason in kinds if pattern.search(text)), None)


def health_issues(group: Record) -> str:
    """Returns what EKS says is wrong with a node group or a cluster."""
    return "; ".join(f"{each['code']}: {each.get('message', '')}" for each in group.get("health", {}).get("issues", ()))


def group_to_copy(api: Eks) -> Record | None:
    """Returns a lasting managed node group, whose role and subnets a pool can use.

    Using any other role could get it dropped from aws-auth.
    """
    fit = [
        group
        for group in api.groups()
        if (ownership.VERSION not in group.get("tags", {}) or group["nodegroupName"] == SYSTEM_POOL)
        and group["status"] in ("ACTIVE", "UPDATING")
        and not group.get("amiType", "").startswith("WINDOWS")
    ]
    return min(fit, key=lambda group: (-len(group["subnets"]), group["nodegroupName"]), default=None)


def no_group_to_copy(api: Eks, node_type: NodeType) -> BadInput:
    message = f"cluster {api.name} has no active managed node group to borrow from; set `node-role` and `subnets`"
    return BadInput(Problem(message, node_type.place))


def _is_invalid(errors: str) -> bool:
    """Returns whether a launch failed in a way that no retry by the Auto Scaling group can mend."""
    return bool(re.search(r"InvalidParameter|InvalidFleetConfiguration|InvalidConfiguration|DoesNotExist", errors))
