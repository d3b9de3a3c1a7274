"""EKS, with what muster uses of STS, EC2, Auto Scaling and IAM. Requests are checked against botocore's model."""

import base64
import hashlib
import hmac
import re
import secrets
import time
from datetime import datetime
from functools import cache
from typing import ClassVar
from urllib.parse import parse_qsl, quote, urlsplit

import botocore.session

from tests.clouds.standins.cloud import Cloud, Cluster, Pool, route
from tests.clouds.standins.serving import Reply

ROLE, NODE_ROLE = "arn:aws:iam::111122223333:role/ci", "arn:aws:iam::111122223333:role/nodes"
SUBNETS = {"subnet-a": "us-east-2a", "subnet-b": "us-east-2b"}
_STATUS = {"creating": "CREATING", "ready": "ACTIVE", "failed": "CREATE_FAILED", "deleting": "DELETING"}
_ERRORS = {
    "missing": (404, "ResourceNotFoundException"),
    "invalid": (400, "InvalidParameterException"),
    "busy": (409, "ResourceInUseException"),
    "denied": (403, "AccessDeniedException"),
    "expired": (403, "ExpiredTokenException"),
    "unavailable": (503, "ServiceUnavailableException"),
}
_TROUBLE = {
    "capacity": "Could not launch On-Demand Instances. InsufficientInstanceCapacity - Launching EC2 instance failed.",
    "quota": "Could not launch On-Demand Instances. VcpuLimitExceeded - Launching EC2 instance failed.",
}
_GROUPS = "/clusters/([^/]+)/node-groups"


@cache
def _model():
    return botocore.session.get_session().get_service_model("eks")


def faults(shape, value, where=""):
    """Where a value breaks the API's model, enums included."""
    if shape.type_name == "structure":
        located = {name for name, member in shape.members.items() if member.serialization.get("location")}
        yield from (f"{where}.{name} is missing" for name in set(shape.required_members) - located - set(value))
        for name, inner in value.items():
            yield from faults(shape.members[name], inner, f"{where}.{name}") if name in shape.members else [name]
    elif shape.type_name in ("list", "map"):
        for inner in value if shape.type_name == "list" else value.values():
            yield from faults(shape.member if shape.type_name == "list" else shape.value, inner, where)
    elif shape.type_name == "string":
        fits = shape.metadata.get("min", 0) <= len(value) <= shape.metadata.get("max", len(value))
        yield from [] if fits and value in (shape.enum or [value]) else [f"{where} cannot be {value!r}"]
    elif shape.type_name == "integer" and not shape.metadata.get("min", value) <= value:
        yield f"{where} cannot be {value}"


def _xml(action, **members):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in members.items())
    return f"<{action}Response><{action}Result>{inner}</{action}Result></{action}Response>"


class Eks(Cloud):
    provider = "eks"
    machine_types = ("g4dn.xlarge", "g5.xlarge")
    zones = tuple(SUBNETS.values())
    name_rule = r"[0-9A-Za-z][\w-]{0,62}"
    place: ClassVar = {"region": "us-east-2"}
    oidc_login: ClassVar = {"role": ROLE}
    key_login: ClassVar = {"credentials": {"AWS_ACCESS_KEY_ID": "CLOUD_KEY_ID", "AWS_SECRET_ACCESS_KEY": "CLOUD_KEY"}}
    ephemeral_keys: ClassVar = {"subnets": list(SUBNETS), "cluster-role": ROLE + "-cluster", "node-role": NODE_ROLE}

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.offered_in = set(self.zones)
        self.endpoints = {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}
        self._secret_keys = {}
        key_id, key = self._new_keys(86400)
        self.secrets = {"CLOUD_KEY_ID": key_id, "CLOUD_KEY": key}
        self.laptop_env = {"AWS_ACCESS_KEY_ID": key_id, "AWS_SECRET_ACCESS_KEY": key}

    def error(self, kind, message=""):
        status, code = _ERRORS[kind]
        return Reply(status, {"message": message or kind}, {"x-amzn-ErrorType": code})

    def target(self, call):
        return call.form["Action"] if call.path == "/" else call.path

    def _dispatch(self, call):
        """All but EKS speak XML."""
        try:
            return super()._dispatch(call)
        except Reply as refusal:
            if call.path != "/":
                raise
            code = refusal.headers["x-amzn-ErrorType"].removesuffix("Exception")
            error = f"<Error><Code>{code}</Code><Message>{refusal.body['message']}</Message></Error>"
            is_ec2 = call.form["Version"] == "2016-11-15"
            body = (
                f"<Response><Errors>{error}</Errors></Response>"
                if is_ec2
                else f"<ErrorResponse>{error}</ErrorResponse>"
            )
            return Reply(refusal.status, body)

    def is_logged_in(self, call):
        signed = re.search(r"Credential=(\w+)/", call.headers.get("Authorization", ""))
        return signed and self.is_valid(signed[1], "aws")

    def is_cluster_token(self, token):
        """As aws-iam-authenticator does: the signature must cover the cluster's name."""
        encoded = token.removeprefix("k8s-aws-v1.")
        if encoded == token or "=" in encoded:
            return False
        address = urlsplit(base64.urlsafe_b64decode(encoded + "==").decode())
        query = dict(parse_qsl(address.query))
        signature, (key_id, *scope) = query.pop("X-Amz-Signature"), query["X-Amz-Credential"].split("/")
        if not self.is_valid(key_id, "aws") or query["Action"] != "GetCallerIdentity":
            return False
        key = f"AWS4{self._secret_keys[key_id]}".encode()
        for part in scope:
            key = hmac.digest(key, part.encode(), "sha256")
        pairs = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))

        def signature_for(cluster):
            headers = f"host:{address.netloc}\nx-k8s-aws-id:{cluster}\n\nhost;x-k8s-aws-id"
            request = hashlib.sha256(f"GET\n/\n{pairs}\n{headers}\n{hashlib.sha256().hexdigest()}".encode()).hexdigest()
            text = f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{'/'.join(scope)}\n{request}"
            return hmac.digest(key, text.encode(), "sha256").hex()

        return signature in map(signature_for, list(self.clusters))

    def _new_keys(self, seconds):
        key_id = self.issue("aws", seconds, f"ASIA{secrets.token_hex(8).upper()}")
        self._secret_keys[key_id] = secrets.token_hex(20)
        return key_id, self._secret_keys[key_id]

    def _session(self, call):
        self.require(call.form["RoleArn"] == ROLE, "no such role")
        key_id, key = self._new_keys(self.token_seconds)
        expires = time.strftime("%FT%TZ", time.gmtime(time.time() + self.token_seconds))
        keys = f"<AccessKeyId>{key_id}</AccessKeyId><SecretAccessKey>{key}</SecretAccessKey>"
        session = f"<SessionToken>{secrets.token_hex(20)}</SessionToken><Expiration>{expires}</Expiration>"
        return _xml(call.form["Action"], Credentials=keys + session, AssumedRoleUser=f"<Arn>{ROLE}</Arn>")

    @route("POST", "AssumeRoleWithWebIdentity", None)
    def log_in(self, call):
        if not self.github.vouches(call.form["WebIdentityToken"], "sts.amazonaws.com"):
            raise self.error("denied", "Not authorized to perform sts:AssumeRoleWithWebIdentity")
        return self._session(call)

    @route("POST", "AssumeRole", "")
    def assume_role(self, call):
        return self._session(call)

    @route("POST", "GetCallerIdentity", "")
    def identify(self, call):
        return _xml("GetCallerIdentity", Arn=ROLE)

    @route("POST", "SimulatePrincipalPolicy", "iam:SimulatePrincipalPolicy")
    def check_rights(self, call):
        results = "".join(
            f"<member><EvalActionName>{action}</EvalActionName><EvalDecision>"
            f"{'allowed' if self.rights is None or action in self.rights else 'implicitDeny'}</EvalDecision></member>"
            for key, action in call.form.items()
            if key.startswith("ActionNames.")
        )
        return _xml("SimulatePrincipalPolicy", EvaluationResults=results)

    @route("POST", "DescribeSubnets", "ec2:DescribeSubnets")
    def describe_subnets(self, call):
        asked = (value for key, value in call.form.items() if key.startswith("SubnetId."))
        items = (f"<subnetId>{each}</subnetId><availabilityZone>{SUBNETS[each]}</availabilityZone>" for each in asked)
        return f"<Response><subnetSet>{''.join(f'<item>{each}</item>' for each in items)}</subnetSet></Response>"

    @route("POST", "DescribeInstanceTypeOfferings", "ec2:DescribeInstanceTypeOfferings")
    def describe_offerings(self, call):
        items = "".join(f"<item><location>{zone}</location></item>" for zone in self.offered_in)
        return f"<Response><instanceTypeOfferingSet>{items}</instanceTypeOfferingSet></Response>"

    def _scaled_by(self, call):
        return self.pools().get(call.form["AutoScalingGroupName"].removeprefix("eks-"), Pool(name="", tags={}))

    @route("POST", "DescribeScalingActivities", "autoscaling:DescribeScalingActivities")
    def describe_activities(self, call):
        trouble = self._scaled_by(call).trouble
        status = f"Failed</StatusCode><StatusMessage>{_TROUBLE.get(trouble)}</StatusMessage>"
        member = f"<Description>Launching a new EC2 instance</Description><StatusCode>{status}"
        return _xml("DescribeScalingActivities", Activities=f"<member>{member}</member>" if trouble else "")

    @route("POST", "PutScheduledUpdateGroupAction", "autoscaling:PutScheduledUpdateGroupAction")
    def schedule_end(self, call):
        start = datetime.fromisoformat(call.form["StartTime"].replace("Z", "+00:00")).timestamp()
        self.require(start > time.time(), "Given start time is in the past")
        if call.form["DesiredCapacity"] == call.form["MinSize"] == "0":
            self._scaled_by(call).deadline = start
        return _xml("PutScheduledUpdateGroupAction")

    def _check(self, operation, body):
        found = list(faults(_model().operation_model(operation).input_shape, body))
        self.require(not found, "; ".join(found))
        self.require(33 <= len(body["clientRequestToken"]) <= 126, "The token must be between 33 and 126 characters.")

    def _cluster(self, cluster):
        status = "FAILED" if cluster.state == "failed" else _STATUS[cluster.state]
        record = {"name": cluster.name, "status": status, "version": "1.34", "tags": cluster.tags}
        way_in = {"endpoint": f"https://{self.gate.address}", "certificateAuthority": {"data": self.authority_data}}
        return {"cluster": record | ({} if cluster.state == "creating" else way_in)}

    def _group(self, cluster, pool):
        record = {"subnets": list(SUBNETS), "nodeRole": NODE_ROLE, **pool.body, "tags": pool.tags}
        record |= {"clusterName": cluster, "nodegroupName": pool.name, "status": _STATUS[pool.state]}
        issue = {"code": "AsgInstanceLaunchFailures", "message": _TROUBLE.get(pool.trouble)}
        record["health"] = {"issues": [issue] if pool.state == "failed" else []}
        if pool.state != "creating" or self.gives_early_signs:
            record["resources"] = {"autoScalingGroups": [{"name": f"eks-{pool.name}"}]}
        return {"nodegroup": record}

    @route("GET", "/clusters", "eks:ListClusters")
    def list_clusters(self, call):
        names, more = self.page(self.clusters, call.query.get("nextToken"))
        return {"clusters": names, "nextToken": more}

    @route("GET", "/clusters/([^/]+)", "eks:DescribeCluster")
    def get_cluster(self, call, name):
        return self._cluster(self.cluster_named(name))

    @route("POST", "/clusters", "eks:CreateCluster")
    def create_cluster(self, call):
        body = call.json
        self._check("CreateCluster", body)
        self.require(len({SUBNETS[each] for each in body["resourcesVpcConfig"]["subnetIds"]}) > 1, "two zones")
        if body["name"] in self.clusters:
            raise self.error("busy", "Cluster already exists")
        self.add_cluster(Cluster(name=body["name"], tags=body.get("tags", {}), body=body))
        return self._cluster(self.clusters[body["name"]])

    @route("DELETE", "/clusters/([^/]+)", "eks:DeleteCluster")
    def delete_cluster(self, call, name):
        cluster = self.cluster_named(name)
        if cluster.pools:
            raise self.error("busy", "Cluster has nodegroups attached")
        self.delete(cluster)
        return self._cluster(cluster)

    @route("GET", _GROUPS, "eks:ListNodegroups")
    def list_pools(self, call, cluster):
        names, more = self.page(self.cluster_named(cluster).pools, call.query.get("nextToken"))
        return {"nodegroups": names, "nextToken": more}

    @route("GET", f"{_GROUPS}/([^/]+)", "eks:DescribeNodegroup")
    def get_pool(self, call, cluster, name):
        return self._group(cluster, self.pool_named(cluster, name))

    @route("POST", _GROUPS, "eks:CreateNodegroup")
    def create_pool(self, call, cluster):
        body = call.json
        name, sizes = body["nodegroupName"], body["scalingConfig"]
        self._check("CreateNodegroup", body)
        self.require(self.cluster_named(cluster).state == "ready", "the cluster is not ACTIVE")
        self.require(re.fullmatch(self.name_rule, name), "nodegroupName")
        self.require(sizes["minSize"] <= sizes["desiredSize"] <= sizes["maxSize"], "scalingConfig")
        self.require(body["subnets"] and set(body["subnets"]) <= set(SUBNETS), "subnets")
        self.require(not {"launchTemplate", "diskSize"} <= set(body), "Disk size must be in the launch template")
        self.refuse_if_busy()
        if name in self.clusters[cluster].pools:
            raise self.error("busy", "NodeGroup already exists")
        pool = Pool(name=name, tags=body.get("tags", {}), body=body, labels=body.get("labels", {}))
        pool.machine, pool.count = body["instanceTypes"][0], sizes["desiredSize"]
        pool.zone, pool.spot = " ".join(SUBNETS[each] for each in body["subnets"]), body.get("capacityType") == "SPOT"
        pool.taints = [f"{each['key']}={each['value']}:NoSchedule" for each in body.get("taints", ())]
        self.add_pool(cluster, pool)
        return self._group(cluster, pool)

    @route("POST", f"{_GROUPS}/([^/]+)/update-config", "eks:UpdateNodegroupConfig")
    def resize_pool(self, call, cluster, name):
        self._check("UpdateNodegroupConfig", call.json)
        self.pool_named(cluster, name).count = call.json["scalingConfig"]["desiredSize"]
        return {"update": {"status": "InProgress"}}

    @route("DELETE", f"{_GROUPS}/([^/]+)", "eks:DeleteNodegroup")
    def delete_pool(self, call, cluster, name):
        self.delete(pool := self.pool_named(cluster, name))
        return self._group(cluster, pool)
