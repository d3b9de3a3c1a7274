"""Plays a cluster's part toward the rules for a launch of manifests, with a clock that the test sets."""

import itertools

from muster.agent.events import Submitted
from muster.agent.spec import Spec
from muster.model.backend import Launch
from muster.platforms.kubernetes.manifests.containers import SeenContainers
from muster.platforms.kubernetes.manifests.render import ClusterFacts, render_for
from muster.platforms.kubernetes.manifests.state import LaunchState
from muster.platforms.kubernetes.placement import PodPlacement
from muster.platforms.streaming.threads import ObserverThreads
from muster.verdict.evidence import Evidence
from muster.verdict.judge import judge
from tests.kinds import documents as d
from tests.kinds.offline import SELECTOR, cell_of
from tests.kube.observing import Clock, Recorder, log_server
from tests.support.waiting import wait_for

POD = d.template(command=["train"])
RUNS = None
OWN_ROW = {
    "group": "example.com",
    "kind": "Rehearsal",
    "pods": [{"each": "spec.sections.*", "template": "pod", "count": "players"}],
    "succeeded": {"status.state": "Over"},
    "failed": {"condition": "Abandoned"},
}


class Scene:
    """Shows a LaunchState the pods and statuses that a cluster would, in the observer's order."""

    def __init__(self, stack, folder, job, defaults):
        cell = cell_of(folder, job, {"grace": "15s", **defaults}, kinds=[OWN_ROW])
        launch = Launch("run", cell, {"muster-job": "run"}, PodPlacement(SELECTOR), Spec("token", []), folder)
        rendered = render_for(launch, ClusterFacts(), {})
        (self.job,) = rendered.jobs
        self.clock, self.sink = Clock(), Recorder()
        self.logs, client = stack.enter_context(log_server())
        threads = stack.enter_context(ObserverThreads(self.sink))
        self.state = LaunchState(threads, launch, rendered, self.clock)
        self.containers = SeenContainers(threads, client, launch, None, lambda: None)
        self._versions = itertools.count()

    def pod(self, name, *runs, labels=None, deleted=False, **status):
        """`runs` has the exit code of each run of the pod's container. The last may be RUNS."""
        name = f"{self.job['metadata']['name']}-{name}"
        states = [
            {"running": {}} if code is RUNS else {"terminated": {"exitCode": code, "containerID": str(number)}}
            for number, code in enumerate(runs)
        ]
        container = {"name": "main", "restartCount": len(runs) - 1, "state": states[-1]}
        if len(runs) > 1:
            container["lastState"] = states[-2]
        metadata = {"name": name, "uid": name, "resourceVersion": next(self._versions), "labels": labels or {}}
        metadata["generateName"] = name.partition("-try")[0]
        if deleted:
            metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z"
        phase = {RUNS: "Running", 0: "Succeeded"}.get(runs[-1], "Failed")
        pod = {
            "metadata": metadata,
            "spec": POD["spec"] | {"nodeName": "node-a"},
            "status": {"phase": phase, "containerStatuses": [container], **status},
        }
        self.containers.see(pod, deleted)
        self.state.see_pod(pod, deleted)
        wait_for(lambda: all(each.read_failure or each.log.read_to == each.progress for each in self.containers))

    def status(self, status):
        self.state.see_job(self.job | {"status": status})

    def after(self, seconds):
        """Moves the clock on, and returns whether the launch's end is decided then."""
        self.clock.now += seconds
        self.state.reporter.report(self.containers)
        self.state.explain_pods(jobs_sent=True)
        self._ending = self.state.decide(self.containers)
        return self._ending is not None

    def cause(self):
        """Returns the judge's cause. The end must be decided by now."""
        assert self.after(0)
        wait_for(lambda: self.state.collect(self.containers))
        self.state.finish(self.containers, self._ending)
        return judge(Evidence([Submitted(1, has_controller=True), *self.sink.events])).cause
