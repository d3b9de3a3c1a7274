"""The AKS provider: what `muster doctor` asks of Azure, and a cluster for one run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase

from muster.clients.arm import Json, reason_for
from muster.core.ownership import Tags, matches
from muster.core.retry import Pending, SparingPace
from muster.core.threads import creating
from muster.model.config import ClusterConfig, NodeType, is_per_run
from muster.model.images import Registry, RegistryUse
from muster.model.provider import Owned
from muster.platforms.aks.api import Aks, NewCluster, failure_text, provisioning_state
from muster.platforms.aks.pools import AksPools
from muster.platforms.cloud import azure_guide
from muster.platforms.cloud.api import ClusterMaker, missing_rights
from muster.platforms.cloud.azure import AKS_TYPE
from muster.platforms.cloud.pools import SYSTEM_POOL
from muster.platforms.cloud.provider import CloudProvider


class AksProvider(CloudProvider):
    """The Provider for an AKS cluster."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self.api = api = Aks(cluster)
        super().__init__(api, lambda nodes: AksPools(api, nodes), lambda: AksClusters(api))

    def registry_password(self, registry: Registry) -> tuple[str, str]:
        return self.api.arm.registry_password(registry.host)

    def registry_guide(self, use: RegistryUse, node_types: Sequence[NodeType]) -> dict[str, str]:
        pullers, notes = [], []
        if use.pulls and not use.registry.pull_secret:
            if is_per_run(self._config):
                notes.append("The nodes of each run's cluster have a new identity, so they need `pull-secret: true`.")
            else:
                command = f"aks show --resource-group {self.api.group} --name {self.api.name}"
                pullers.append(azure_guide.looked_up(command, "identityProfile.kubeletidentity.objectId"))
        return azure_guide.registry_guide(self._config, use, pullers, notes)

    def _summary(self, node_types: Sequence[NodeType]) -> str:
        found = self.api.describe()
        if found is None:
            raise self.api.missing()
        version = found["properties"].get("kubernetesVersion")
        return f"{self.api.name}, Kubernetes {version}, {provisioning_state(found)}"

    def _rights(self, node_types: Sequence[NodeType]) -> str:
        path = f"{self._scope()}/providers/Microsoft.Authorization/permissions"
        granted = self.api.arm.require(path, **{"api-version": "2022-04-01"})
        if missing := [action for action in self._actions(node_types) if not _allows(granted["value"], action)]:
            raise missing_rights("this login", missing)
        return "this login may create and delete what muster makes"

    def _cloud_guide(self, node_types: Sequence[NodeType]) -> dict[str, str]:
        client, name = azure_guide.client_of(self._config), f"muster {self._config.name} in {self.api.group}"
        role = {
            "Name": name,
            "Description": "Lets muster create and delete its pools.",
            "Actions": self._actions(node_types),
            "AssignableScopes": [self.api.group_id],
        }
        guide = {
            "A custom role (az role definition create --role-definition @FILE)": json.dumps(role, indent=2),
            "Its assignment": (
                f"{azure_guide.role_assignment(client, name, self._scope())}\n"
                "# If the nodes are in a virtual network of your own, also give Network Contributor on their subnet."
            ),
        }
        return guide | azure_guide.trust_guide(self._config)

    def _subject(self) -> tuple[str, str]:
        return "User", "OBJECT_ID_OF_THE_SERVICE_PRINCIPAL"

    def _scope(self) -> str:
        """Returns the id of the resource on which the login needs its role."""
        return self.api.group_id if is_per_run(self._config) else self.api.id

    def _actions(self, node_types: Sequence[NodeType]) -> list[str]:
        actions = ["read", "listClusterUserCredential/action", "agentPools/read"]
        if any(each.machines for each in node_types):
            actions += ["agentPools/write", "agentPools/delete", "agentPools/abort/action"]
        if is_per_run(self._config):
            actions += ["write", "delete", "abort/action"]
        return [f"{AKS_TYPE}/{each}" for each in actions]


class AksClusters(ClusterMaker):
    """Makes an AKS cluster for one run.

    Azure deletes its node resource group, with disks and load balancers, with it.
    """

    default_machine = "Standard_D4s_v5"

    def __init__(self, api: Aks) -> None:
        super().__init__(api)
        self._api = api
        self._pace = SparingPace()

    def advance(self, tags: Tags) -> Pending | None:
        if not self._pace.is_due():
            return self.pending()
        cluster = self._api.describe()
        if cluster is None:
            self._create(tags)
        state = provisioning_state(cluster)
        if cluster is None or state == "Creating":
            self._pace.note_call()
            return self.pending()
        if state in ("Failed", "Canceled", "Deleting"):
            system = self._api.pool(SYSTEM_POOL) or {}
            # Another lane's failed pool can mark the whole cluster as failed.
            if state == "Deleting" or system.get("provisioningState") != "Succeeded":
                why = failure_text(cluster["properties"])
                raise self.failed(why, reason_for(why))
        return None

    def find(self, tags: Tags) -> list[Owned]:
        found = []
        for cluster in self._api.arm.require_entries(self._api.clusters_path):
            its_tags, state = cluster.get("tags") or {}, provisioning_state(cluster)
            if matches(its_tags, tags):
                found.append(Owned("cluster", cluster["name"], its_tags, state == "Deleting", state))
        return found

    def begin_delete(self, owned: Owned) -> None:
        if not owned.deleting:
            cluster_id = f"{self._api.clusters_path}/{owned.name}"
            self._api.begin_delete(cluster_id, abort=owned.handle in ("Creating", "Updating"))

    def _create(self, tags: Tags) -> None:
        # The default name repeats the resource group's, and can pass the limit of 80 characters.
        properties = {"nodeResourceGroup": f"{self._api.name}-nodes"}
        if "version" in self.settings:
            properties["kubernetesVersion"] = str(self.settings["version"])
        cluster = NewCluster(
            id=self._api.id,
            location=self.settings["location"],
            tags=tags,
            pool_name=SYSTEM_POOL,
            machine=self.machine,
            count=self.count,
            more_properties=properties,
            overlay=self.settings.get("request", {}),
        )
        # If another lane was first, this must not become an update.
        creating(lambda: cluster.begin_create(self._api.arm, only_if_missing=True))


def _allows(granted: list[Json], action: str) -> bool:
    def listed(patterns: list[str] | None) -> bool:
        return any(fnmatchcase(action.lower(), pattern.lower()) for pattern in patterns or ())

    return any(listed(each.get("actions")) and not listed(each.get("notActions")) for each in granted)
