"""The whole stand-in, put together."""

import os

from tests.azureml.stand_in.az import Az
from tests.azureml.stand_in.jobs import Jobs
from tests.azureml.stand_in.kubernetes import ConnectedClusters, Extensions, ManagedClusters
from tests.azureml.stand_in.resources import SUBSCRIPTION, Resources
from tests.azureml.stand_in.server import Server
from tests.azureml.stand_in.workspace import Assets, Computes, Deployments
from tests.support.kubectl import Kubectl
from tests.support.waiting import wait_for

GROUP = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/rg"
WORKSPACE = f"{GROUP}/providers/Microsoft.MachineLearningServices/workspaces/ws"
CLUSTER = {
    "provider": "azureml",
    "subscription": SUBSCRIPTION,
    "resource-group": "rg",
    "workspace": "ws",
    "tenant": "tenant",
    "client": "client",
}


class Azure(Server):
    """An empty subscription. `cluster` is the Kubernetes behind AKS and Arc, for tests that need one."""

    def __init__(self, folder, cluster=None):
        folder.mkdir()
        super().__init__(folder)
        self.cluster = cluster
        self.in_extension = cluster and Kubectl(cluster.kubeconfig, "azureml")
        self.resources, self.jobs, self.assets, self.az = Resources(self), Jobs(self), Assets(self), Az(self)
        self.computes, self.extensions, aks = Computes(self), Extensions(self), ManagedClusters(self)
        self.resources.kinds = {
            "deployments": Deployments(self),
            "computes": self.computes,
            "managedclusters": aks,
            "connectedclusters": ConnectedClusters(),
            "extensions": self.extensions,
        }
        for service in (self.jobs, self.assets, self.az, self.computes, aks, self.resources):
            self.routes += service.routes
        self.env["PATH"] = f"{self.az.folder}{os.pathsep}{os.environ['PATH']}"

    def add_workspace(self, group="rg", name="ws", tags=None):
        group_id = f"/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}"
        if not self.resources.get(group_id):
            self.resources.add(group_id)
        workspace_id = f"{group_id}/providers/Microsoft.MachineLearningServices/workspaces/{name}"
        return self.resources.add(workspace_id, tags, discoveryUrl=f"{self.url}/discovery")

    def add_compute(self, name="cpu", tags=None):
        if not self.resources.get(WORKSPACE):
            self.add_workspace()
        return self.resources.add(f"{WORKSPACE}/computes/{name}", tags, computeType="AmlCompute", properties={})

    def add_job(self, name, tags):
        """One that stays queued, with the tag by which muster lists a repository's jobs."""
        self.paused.add("Queued")
        job = {"jobType": "Command", "command": "true", "experimentName": "e", "computeId": self.add_compute()["id"]}
        self.jobs.start(
            f"{WORKSPACE}/jobs/{name}", job | {"tags": {**tags, f"muster-repo-{tags.get('muster-repo')}": "1"}}
        )

    def names(self, kind):
        return sorted(each["name"] for each in self.resources.of_kind(kind))

    def await_stage(self, stage, process):
        """Until something waits at a paused stage."""
        wait_for(lambda: stage in self.waiting or process.code is not None, lambda: f"{stage} in {process}")
        assert process.code is None, str(process)

    def close(self):
        with self.lock:
            for name in self.jobs.active():
                self.jobs.cancel(name)
        wait_for(lambda: not self.jobs.active(), "the stand-in's jobs to end")
        with self.lock:
            self.resources.drop(f"/subscriptions/{SUBSCRIPTION}")
        super().close()
        assert not self.crashes, self.crashes[0]
