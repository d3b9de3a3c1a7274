"""The EKS provider: what `muster doctor` asks of AWS, the login to ECR, and a cluster for one run."""

from __future__ import annotations

import base64
import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from muster.agent.reasons import Reason
from muster.clients.kube.client import Client
from muster.clients.kube.endpoint import Endpoint
from muster.clients.kube.resources import SERVICES
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.ownership import Tags, matches
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.config import ClusterConfig, NodeType, is_per_run
from muster.model.images import Build, Registry, RegistryUse
from muster.model.provider import ClusterGone, Owned
from muster.platforms.cloud.api import ClusterMaker, missing_rights
from muster.platforms.cloud.pools import SYSTEM_POOL, merge_patch
from muster.platforms.cloud.provider import CloudProvider
from muster.platforms.eks import policy
from muster.platforms.eks.api import IN_USE, NOT_FOUND, Eks
from muster.platforms.eks.pools import EksPools, ami_type, group_to_copy, health_issues, no_group_to_copy, reason_for

_GROUP = "muster"

_LOAD_BALANCER_SECONDS = 180


class EksProvider(CloudProvider):
    """The Provider for an EKS cluster."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self.api = api = Eks(cluster)
        super().__init__(api, lambda nodes: EksPools(api, nodes), lambda: EksClusters(api))

    def registry_password(self, registry: Registry) -> tuple[str, str]:
        """Returns ECR's user and password, which last twelve hours."""
        reply = self._registry_api(registry).call("ecr", "get_authorization_token")
        token = reply["authorizationData"][0]["authorizationToken"]
        username, _, password = base64.b64decode(token).decode().partition(":")
        return username, password

    def before_push(self, build: Build) -> None:
        """Creates the repository, without which ECR takes no push. It is looked up first: that needs fewer rights."""
        api, account = self._registry_api(build.registry), build.registry.host.partition(".")[0]
        name = build.path
        missing, raced = ("RepositoryNotFoundException",), ("RepositoryAlreadyExistsException",)
        if not api.call("ecr", "describe_repositories", missing, registryId=account, repositoryNames=[name]):
            api.call("ecr", "create_repository", raced, registryId=account, repositoryName=name)

    def registry_guide(self, use: RegistryUse, node_types: Sequence[NodeType]) -> dict[str, str]:
        address, guide = use.registry.address, {}
        if use.pushes:
            guide[f"A second IAM policy for the login, to push to {address}"] = policy.registry_rights(use, push=True)
        if use.pulls:
            title = f"An IAM policy for the nodes' role to pull from {address}, unless it has one for all of ECR"
            guide[title] = policy.registry_rights(use, push=False)
        return {title: json.dumps(each, indent=2) for title, each in guide.items()}

    def _registry_api(self, registry: Registry) -> Eks:
        """Returns the same login in the registry's region, which need not be the cluster's."""
        region = registry.host.split(".")[3]
        return Eks(replace(self._config, options={**self._config.options, "region": region}))

    def _summary(self, node_types: Sequence[NodeType]) -> str:
        found = self.api.describe()
        if found is None:
            raise self.api.missing()
        summary = f"{self.api.name}, Kubernetes {found['version']}, {found['status']}"
        incomplete = [
            each for each in node_types if each.machines and not each.options.keys() >= {"node-role", "subnets"}
        ]
        if not incomplete:
            return summary
        if (group := group_to_copy(self.api)) is None:
            raise no_group_to_copy(self.api, incomplete[0])
        return f"{summary}; pools take the role and subnets of node group {group['nodegroupName']}"

    def _rights(self, node_types: Sequence[NodeType]) -> str:
        """Simulates the policies of the role that workflows assume, even where a person asks."""
        principal = self._config.options.get("role") or self.api.identity()
        tagged = [
            {"ContextKeyName": key, "ContextKeyValues": ["1"], "ContextKeyType": "string"} for key in policy.TAG_KEYS
        ]
        missing = []
        try:
            for actions, resource in policy.probes(self._config, node_types, principal):
                question = {"PolicySourceArn": principal, "ActionNames": actions, "ResourceArns": [resource]}
                reply = self.api.call("iam", "simulate_principal_policy", (), ContextEntries=tagged, **question)
                missing += [
                    each["EvalActionName"] for each in reply["EvaluationResults"] if each["EvalDecision"] != "allowed"
                ]
        except InfrastructureError as error:
            if error.reason not in (Reason.PERMISSION, Reason.PROVIDER):
                raise
            return f"not checked: this login cannot simulate the policies of {principal}"
        if missing:
            raise missing_rights(principal, missing)
        return f"{principal} may create and delete what muster makes"

    def _cloud_guide(self, node_types: Sequence[NodeType]) -> dict[str, str]:
        options = self._config.options
        guide = {"IAM policy": json.dumps(policy.permissions(self._config, node_types), indent=2)}
        if "credentials" not in options:
            guide["The role's trust policy, for GitHub's OIDC"] = json.dumps(policy.trust(self._config), indent=2)
        if not is_per_run(self._config):
            guide["Access to the cluster"] = (
                f"aws eks create-access-entry --region {self.api.region} --cluster-name {self.api.name} \\\n"
                f"  --principal-arn {options.get('role', 'ARN_OF_THE_ROLE_OR_USER')} --kubernetes-groups {_GROUP}"
            )
        return guide

    def _subject(self) -> tuple[str, str]:
        return "Group", _GROUP


class EksClusters(ClusterMaker):
    """Makes an EKS cluster for one run, and then its system nodes."""

    default_machine = "m5.xlarge"

    def __init__(self, api: Eks) -> None:
        super().__init__(api)
        self._api = api

    def advance(self, tags: Tags) -> Pending | None:
        cluster = self._api.describe()
        if cluster is None:
            self._create(tags)
        if cluster is None or cluster["status"] in ("CREATING", "PENDING"):
            return self.pending()
        if cluster["status"] in ("FAILED", "DELETING"):
            raise self.failed(f"it is {cluster['status']}. {health_issues(cluster)}")
        system = self._api.group(SYSTEM_POOL)
        if system is None:
            self._create_system_nodes(cluster["tags"])
        if system is None or system["status"] == "CREATING":
            return Pending(f"waiting for the system nodes of cluster {self._api.name}")
        if system["status"] in ("CREATE_FAILED", "DELETING", "DELETE_FAILED"):
            why = health_issues(system)
            raise self.failed(f"its system nodes are {system['status']}. {why}", reason_for(why) or Reason.PROVIDER)
        return None

    def find(self, tags: Tags) -> list[Owned]:
        return [
            Owned("cluster", cluster["name"], cluster.get("tags", {}), cluster["status"] == "DELETING")
            for cluster in self._api.clusters()
            if matches(cluster.get("tags", {}), tags)
        ]

    def begin_delete(self, owned: Owned) -> None:
        """Deletes the load balancers, the node groups and then the cluster, raising TryAgain in between.

        EKS deletes only an empty cluster, and would leave its load balancers running.
        """
        if owned.deleting:
            return
        with suppress(ClusterGone):
            groups = self._api.groups(owned.name)
            has_nodes = any(each["status"] == "ACTIVE" for each in groups)
            # The load balancers' controller may run on the system nodes.
            keep_system_nodes = has_nodes and self._delete_load_balancers(owned.name)
            for group in groups:
                if not (keep_system_nodes and group["nodegroupName"] == SYSTEM_POOL):
                    with suppress(TryAgain):
                        self._api.delete_group(group)
            if groups:
                raise TryAgain(f"node groups go first: {', '.join(each['nodegroupName'] for each in groups)}")
            self._api.call("eks", "delete_cluster", (NOT_FOUND,), name=owned.name)

    def _create(self, tags: Tags) -> None:
        settings = self.settings
        body = {
            "roleArn": settings["cluster-role"],
            "resourcesVpcConfig": {"subnetIds": list(settings["subnets"])},
            "accessConfig": {"authenticationMode": "API", "bootstrapClusterCreatorAdminPermissions": True},
        }
        if "version" in settings:
            body["version"] = str(settings["version"])
        body = merge_patch(merge_patch(body, settings.get("request", {})), {"name": self._api.name, "tags": tags})
        creating(lambda: self._api.call("eks", "create_cluster", (IN_USE,), **body))

    def _create_system_nodes(self, tags: Tags) -> None:
        self._api.call(
            "eks",
            "create_nodegroup",
            (IN_USE,),
            clusterName=self._api.name,
            nodegroupName=SYSTEM_POOL,
            scalingConfig={"minSize": self.count, "maxSize": self.count, "desiredSize": self.count},
            instanceTypes=[self.machine],
            amiType=ami_type(self.machine),
            diskSize=100,
            subnets=list(self.settings["subnets"]),
            nodeRole=self.settings["node-role"],
            tags={key: value for key, value in tags.items() if not key.startswith("aws:")},
        )

    def _delete_load_balancers(self, cluster: str) -> bool:
        """Deletes the cluster's load balancers, and returns whether any is still worth waiting for.

        A cluster that cannot be entered is deleted all the same.
        """
        client, waiting = Client(Endpoint(Eks(self._api.cluster, cluster)), "default"), False
        with suppress(InfrastructureError):
            for service in client.request("GET", "/api/v1/services").get("items") or ():
                if service["spec"].get("type") == "LoadBalancer":
                    metadata = service["metadata"]
                    client.in_namespace(metadata["namespace"]).delete(SERVICES, metadata["name"])
                    asked = metadata.get("deletionTimestamp", "").replace("Z", "+00:00")
                    waited = time.time() - datetime.fromisoformat(asked).timestamp() if asked else 0
                    waiting |= waited < _LOAD_BALANCER_SECONDS
        return waiting
