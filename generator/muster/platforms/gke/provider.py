"""The GKE provider: what `muster doctor` asks of Google Cloud, and a cluster for one run."""

from __future__ import annotations

import math
from collections.abc import Sequence

from muster.agent.reasons import Reason
from muster.core.errors import InfrastructureError
from muster.core.ownership import Tags, matches
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.config import ClusterConfig, NodeType
from muster.model.images import Registry, RegistryUse
from muster.model.provider import Owned
from muster.platforms.cloud.api import ClusterMaker, missing_rights
from muster.platforms.cloud.pools import SYSTEM_POOL, merge_patch
from muster.platforms.cloud.provider import CloudProvider
from muster.platforms.gke import iam
from muster.platforms.gke.api import CLOUD_PLATFORM, Gke, conditions, reason_for, service
from muster.platforms.gke.pools import GkePools, standard_cluster

_ZONES_IN_A_REGION = 3


class GkeProvider(CloudProvider):
    """The Provider for a GKE cluster."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self.api = api = Gke(cluster)
        super().__init__(api, lambda nodes: GkePools(api, nodes), lambda: GkeClusters(api))

    def registry_password(self, registry: Registry) -> tuple[str, str]:
        """Returns the login's own token as the password, which lasts an hour."""
        return "oauth2accesstoken", self.api.token().value

    def registry_guide(self, use: RegistryUse, node_types: Sequence[NodeType]) -> dict[str, str]:
        return {f"IAM roles in {use.registry.address}": iam.registry_commands(self._config, use, node_types)}

    def _summary(self, node_types: Sequence[NodeType]) -> str:
        found = standard_cluster(self.api) if any(each.machines for each in node_types) else self.api.describe()
        if found is None:
            raise self.api.missing()
        return f"{self.api.name}, Kubernetes {found.get('currentMasterVersion')}, {found['status']}"

    def _rights(self, node_types: Sequence[NodeType]) -> str:
        needed = iam.permissions(self._config, node_types)
        address = f"{service('cloudresourcemanager')}/v1/projects/{self._config.options['project']}:testIamPermissions"
        try:
            granted = self.api.send("POST", address, {"permissions": needed}).get("permissions", ())
        except InfrastructureError as error:
            if error.reason is not Reason.PERMISSION:
                raise
            return "not checked: the project's Cloud Resource Manager API is off, or closed to this login"
        if missing := [each for each in needed if each not in granted]:
            raise missing_rights("this login", missing)
        return "this login may create and delete what muster makes"

    def _cloud_guide(self, node_types: Sequence[NodeType]) -> dict[str, str]:
        guide = {"IAM roles": iam.role_commands(self._config, node_types)}
        if "credentials" not in self._config.options:
            guide["Trust in GitHub's OIDC"] = iam.federation_commands(self._config)
        return guide

    def _subject(self) -> tuple[str, str]:
        return iam.kubernetes_subject(self._config)


class GkeClusters(ClusterMaker):
    """Makes a GKE cluster for one run, with its system nodes in the same request."""

    default_machine = "e2-standard-4"

    def __init__(self, api: Gke) -> None:
        super().__init__(api)
        self._api = api

    def advance(self, tags: Tags) -> Pending | None:
        cluster = self._api.describe()
        if cluster is None:
            self._create(tags)
        if cluster is None or cluster["status"] == "PROVISIONING":
            return self.pending()
        if cluster["status"] in ("ERROR", "STOPPING"):
            why = conditions(cluster)
            raise self.failed(f"it is in state {cluster['status']}. {why}", reason_for(why) or Reason.PROVIDER)
        return None

    def find(self, tags: Tags) -> list[Owned]:
        listing = self._api.call("list_clusters", parent=self._api.parent) or {}
        return [
            Owned("cluster", cluster["name"], cluster.get("resourceLabels", {}), cluster["status"] == "STOPPING")
            for cluster in listing.get("clusters", ())
            if matches(cluster.get("resourceLabels", {}), tags)
        ]

    def begin_delete(self, owned: Owned) -> None:
        if not owned.deleting:
            self._api.call("delete_cluster", (404,), name=f"{self._api.parent}/clusters/{owned.name}")

    def _create(self, tags: Tags) -> None:
        settings = self.settings
        is_region = self._api.options["location"].count("-") == 1
        config = {
            "machineType": self.machine,
            "oauthScopes": [CLOUD_PLATFORM],
            "serviceAccount": settings.get("node-service-account"),
        }
        # The count is per zone.
        count = math.ceil(self.count / _ZONES_IN_A_REGION) if is_region else self.count
        body = {
            "initialClusterVersion": settings.get("version"),
            "network": settings.get("network"),
            "subnetwork": settings.get("subnetwork"),
            "nodePools": [{"name": SYSTEM_POOL, "initialNodeCount": count, "config": config}],
        }
        cluster = merge_patch(
            merge_patch(body, settings.get("request", {})), {"name": self._api.name, "resourceLabels": tags}
        )
        creating(lambda: self._api.call("create_cluster", (409,), parent=self._api.parent, cluster=cluster))
