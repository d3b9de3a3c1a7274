"""AKS, Arc and the extension. Every AKS cluster is the test's own Kubernetes, where the extension really deploys."""

import base64

from azure.mgmt.containerservice import models

from tests.azureml.stand_in.resources import Kind, parent_of
from tests.azureml.stand_in.server import Refusal
from tests.clouds.standins.aks import unknown_keys

_QUANTITY = {"type": "string", "pattern": "^[0-9.]*[1-9]"}
_REQUESTS = {"type": "object", "required": ["cpu", "memory"], "properties": {"cpu": _QUANTITY, "memory": _QUANTITY}}
_LIMITS = _REQUESTS | {"properties": _REQUESTS["properties"] | {"nvidia.com/gpu": {"type": "integer"}}}
_SPEC = {
    "nodeSelector": {"type": "object", "additionalProperties": {"type": "string"}},
    "resources": {
        "type": "object",
        "required": ["requests", "limits"],
        "properties": {"requests": _REQUESTS, "limits": _LIMITS},
    },
}
_SCHEMA = {"openAPIV3Schema": {"type": "object", "properties": {"spec": {"type": "object", "properties": _SPEC}}}}
_CRD = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "instancetypes.amlarc.azureml.com"},
    "spec": {
        "group": "amlarc.azureml.com",
        "scope": "Cluster",
        "names": {"kind": "InstanceType", "plural": "instancetypes"},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": _SCHEMA}],
    },
}


class ManagedClusters(Kind):
    def __init__(self, azure):
        self._azure = azure
        self.routes = [
            ("POST (.*/managedClusters/[^/]+)/listClusterUserCredential", self._credentials),
            ("(GET|PUT) (.*/managedClusters/[^/]+)/agentPools/([^/]+)", self._pool),
        ]

    def admit(self, resource):
        (pool,) = resource["properties"]["agentPoolProfiles"]
        assert not unknown_keys(models.ManagedClusterAgentPoolProfile, pool)
        assert not unknown_keys(models.ManagedClusterProperties, resource["properties"]) - {"timestamp"}
        assert resource["identity"] == {"type": "SystemAssigned"} and resource["properties"]["dnsPrefix"]
        assert pool["mode"] == "System" and 1 <= pool["minCount"] <= pool["count"] <= pool["maxCount"]
        resource["properties"]["powerState"] = {"code": "Running"}

    def _credentials(self, request, cluster_id):
        self._azure.resources.require(cluster_id)
        value = base64.b64encode(self._azure.cluster.kubeconfig.read_bytes()).decode()
        return {"kubeconfigs": [{"name": "clusterUser", "value": value}]}

    def _pool(self, request, method, cluster_id, name):
        (pool,) = self._azure.resources.require(cluster_id)["properties"]["agentPoolProfiles"]
        assert pool["name"] == name
        pool.update(request.json["properties"] if method == "PUT" else {})
        return {"name": name, "properties": {key: value for key, value in pool.items() if key != "name"}}


class ConnectedClusters(Kind):
    def admit(self, resource):
        resource["properties"]["connectivityStatus"] = "Connecting"

    def finish(self, resource):
        resource["properties"]["connectivityStatus"] = "Connected"


class Extensions(Kind):
    def __init__(self, azure):
        self._azure = azure
        # The release train of each installation so far.
        self.installed = []

    def admit(self, resource):
        if "/managedclusters/" in resource["id"].lower():
            assert resource["properties"]["configurationSettings"]["clusterId"] == parent_of(resource["id"])

    def finish(self, resource):
        held, cluster = resource["properties"], self._azure.cluster
        if held["releaseTrain"] not in ("stable", "staging"):
            raise Refusal(400, "ExtensionTypeRegistrationGetFailed", f"no release train {held['releaseTrain']}")
        held["currentVersion"] = "1.1.70"
        self.installed.append(held["releaseTrain"])
        if not cluster:
            return
        labels = {"app": "amlarc-controller"}
        container = {"name": "main", "image": cluster.image, "command": ["sleep", "3600"]}
        pod = {"containers": [container], "nodeSelector": cluster.selector, "terminationGracePeriodSeconds": 0}
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        metadata = {"name": "amlarc-controller", "namespace": "azureml"}
        self._azure.in_extension.apply(
            _CRD,
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "azureml"}},
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec},
        )

    def deleted(self, resource):
        if self._azure.cluster:
            objects = ("deployment/amlarc-controller", f"crd/{_CRD['metadata']['name']}")
            self._azure.in_extension("delete", *objects, "--ignore-not-found")
