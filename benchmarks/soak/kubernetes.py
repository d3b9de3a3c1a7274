"""The soak on the Kubernetes lab, where each worker has a namespace and two nodes."""

import json
import time
from datetime import datetime

from benchmarks.soak.trial import EVICTED, LOST, PASSED, Trial
from tests.kube.jobs import write_job
from tests.kube.proxy import Proxy
from tests.support.cluster import Cluster
from tests.support.lab import SHARED_NODES, Lab
from tests.support.waiting import wait_for


class KubernetesTrial(Trial):
    platform = "kubernetes"
    faults = (
        *("node-kill", "node-cut", "node-removed", "eviction", "rank-fails", "hang"),
        *("api-outage", "quiet-streams", "signal", "muster-killed"),
    )
    early_moments = ("submitted", "scheduled")

    @classmethod
    def start_labs(cls, folder, workers):
        lab = Lab(folder / "lab").start()
        for name in SHARED_NODES:
            lab.remove_node(name)
        for _ in range(workers):
            cluster = Cluster(lab.kubeconfig, lab)
            cluster.add_nodes(2)
            yield cluster

    def prepare(self, lab):
        self.cluster, self.gate, self.proxy = lab, self.folder / "gate", Proxy(lab.kubeconfig)
        self.killed = self.first_deletion = None
        self.gate.mkdir()
        self.proxy.before_request = self._note_request
        self.repo.env["KUBECONFIG"] = self.proxy.write_kubeconfig(self.folder / "kubeconfig")
        write_job(self.repo, lab, mounts={"/gate": {"host-path": str(self.gate)}}, **self.job_keys("/gate"))

    def reach_early_moment(self):
        wait_for(lambda: any("watch=true" in line for line, _ in self.proxy.requests), "muster to attach")
        if self.moment == "scheduled":
            wait_for(self._pod)

    def _note_request(self, line):
        if line.startswith("DELETE"):
            self.first_deletion = self.first_deletion or time.monotonic()

    def time_the_promises(self):
        if self.fault == "signal" and (self.first_deletion or 0) > self.struck:
            self.timed["from a signal to the request for deletion"] = self.first_deletion - self.struck
        ended = time.time()
        for node in self.cluster.kubectl.get(f"node/{self.killed}") if self.killed else ():
            ready = next(each for each in node["status"]["conditions"] if each["type"] == "Ready")
            if ready["status"] != "True":
                noticed = datetime.strptime(ready["lastTransitionTime"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
                self.timed["from the cluster noticing a dead node to the verdict"] = ended - noticed

    def check_nothing_left(self):
        if self.fault == "signal":
            self.cluster.wait_until_empty()
        self.cluster.assert_empty()

    def _pod(self):
        pods = self.cluster.kubectl.get("pods", "-l", f"batch.kubernetes.io/job-completion-index={self.rank}")
        return next((pod for pod in pods if pod["spec"].get("nodeName")), None)

    def _victim(self):
        """None if the job is already over."""
        wait_for(lambda: self.run.code is not None or self._pod())
        return self._pod()

    def _lose_node(self, how):
        if pod := self._victim():
            self.killed = pod["spec"]["nodeName"]
            how(self.killed)
        return LOST

    def fault_node_kill(self):
        return self._lose_node(self.cluster.lab.kill_node)

    def fault_node_cut(self):
        return self._lose_node(self.cluster.lab.cut_node)

    def fault_node_removed(self):
        return self._lose_node(self.cluster.lab.remove_node)

    def fault_eviction(self):
        if pod := self._victim():
            name = pod["metadata"]["name"]
            eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            path = f"/api/v1/namespaces/{self.cluster.namespace}/pods/{name}/eviction"
            self.cluster.kubectl("create", "--raw", path, "-f", "-", input=eviction, check=False)
        return EVICTED

    def fault_api_outage(self):
        self.proxy.cut(self.random.choice(["away", 429, 500, 503]))
        time.sleep(self.random.uniform(0, 8))
        self.proxy.cut()
        return PASSED

    def fault_quiet_streams(self):
        self.proxy.mute()
        return PASSED

    def close(self):
        super().close()
        if self.is_wrong:
            self.cluster.kubectl("delete", "jobs,pods,services", "--all", "--force")
        self.proxy.close()
        if self.killed:
            self.cluster.lab.remove_node(self.killed)
            self.cluster.add_nodes(1)
