"""Submits muster's own jobs to Kubernetes, and observes their pods."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from muster.agent.downloads import MOUNTED_AT
from muster.agent.events import Fault, Notice, Waiting
from muster.agent.reasons import Reason
from muster.agent.spec import NodePosition
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.resources import JOBS, PODS, Object, Resource, condition, holds
from muster.clients.kube.watch import Changed, Current, Interrupted, Update
from muster.core.errors import BadInput, InfrastructureError, MusterError, TryAgain
from muster.core.ownership import JOB, KEPT_UNTIL
from muster.model.backend import Launch, Payload, Sink
from muster.platforms.kubernetes.agent_jobs.nodes import (
    NODE_LABEL,
    Liveness,
    NodeSetup,
    PodAssignments,
    node_of,
)
from muster.platforms.kubernetes.agent_jobs.render import CONTAINER, render, shares_downloads
from muster.platforms.kubernetes.placement import as_pod_placement
from muster.platforms.kubernetes.pods import admission, inspection, network, templates
from muster.platforms.kubernetes.pods.connection import PodConnection
from muster.platforms.kubernetes.pods.inspection import log_tail
from muster.platforms.kubernetes.pods.status import (
    StartDiagnosis,
    abnormal_end,
    container_state,
    container_statuses,
    disruption,
)
from muster.platforms.kubernetes.pods.watching import LaunchWatch
from muster.platforms.streaming.connection import relay_for
from muster.platforms.streaming.threads import ObserverThreads

_OUTAGE_WORTH_TELLING_SECONDS = 5

_PULL_POD_KEYS = ("nodeName", "tolerations", "imagePullSecrets", "serviceAccountName", "securityContext")
_PULL_RESOURCES = {"cpu": "10m", "memory": "32Mi"}


class AgentJobBackend:
    """The Backend for muster's own jobs on Kubernetes."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def check(self, launch: Launch) -> None:
        admission.check_shared(self._client, launch)
        try:
            for document in self._admitted(launch):
                self._client.create(document, dry_run=True, strict=True)
        except ApiError as error:
            if error.status != 409:
                raise admission.explained(error, launch) from error

    def submit(self, launch: Launch, payload: Payload) -> None:
        try:
            if job := self._client.get(JOBS, launch.name):
                dependents = render(launch)[1:]
            else:
                document, *dependents = self._admitted(launch)
                job = self._client.ensure(document)
            for document in dependents:
                admission.ensure_owned(self._client, job, document)
        except ApiError as error:
            raise admission.explained(error, launch) from error

    @contextmanager
    def observe(self, launch: Launch, payload: Payload, sink: Sink) -> Iterator[None]:
        if shares_downloads(launch):
            launch = replace(launch, spec=launch.spec_with_downloads(MOUNTED_AT))
        with ObserverThreads(sink) as threads:
            threads.spawn(AgentJobObserver(threads, self._client, launch, payload).run)
            yield

    def diagnose(self, launch: Launch) -> dict[str, str]:
        return inspection.describe(self._client, launch.name)

    def hold(self, launch: Launch, until: int) -> None:
        self._client.patch(JOBS, launch.name, {"metadata": {"labels": {KEPT_UNTIL: str(until)}}})

    def shell(self, launch: Launch, node: int, command: list[str]) -> int:
        elastic = launch.cell.job.nodes.elastic
        for pod in self._client.list(PODS, {JOB: launch.name}):
            if node_of(pod, elastic=elastic) == node and "running" in container_state(pod, CONTAINER):
                return inspection.enter(self._client, pod["metadata"]["name"], CONTAINER, command)
        raise BadInput(f"node {node} of {launch.name} is not running. `keep: 30m` holds a failed job's nodes")

    def _admitted(self, launch: Launch) -> list[Object]:
        """Returns the launch's documents, fitted to the namespace's policy. Raises if a pod would be refused."""
        documents = render(launch)
        try:
            admission.admit(self._client, launch, documents[0]["spec"]["template"])
        except (BadInput, InfrastructureError) as error:
            if isinstance(error, TryAgain) or not shares_downloads(launch):
                raise
            # Pod Security's `baseline` and many policies forbid a folder of the node. The agent then says so.
            return self._admitted(replace(launch, downloads_name=""))
        return documents


class AgentJobObserver:
    """Watches a job's pods, connects to each one that runs, and says what holds the others up or took them away.

    It has four watches at most, however many pods there are. All its state belongs to the thread that calls `run`.
    """

    def __init__(self, threads: ObserverThreads, client: Client, launch: Launch, payload: Payload) -> None:
        self._threads, self._client, self._launch, self._payload = threads, client, launch, payload
        self._nodes = launch.cell.job.nodes
        self._diagnosis = StartDiagnosis(as_pod_placement(launch.placement))
        self._assignments = PodAssignments(launch)
        self._liveness = Liveness(threads, client, as_pod_placement(launch.placement).selector)
        self._node_setup = NodeSetup(threads, client, launch, payload)
        self._job: Object = {}
        # All by the pod's name.
        self._pods: dict[str, Object] = {}
        self._deleted: set[str] = set()
        self._relay = relay_for(payload, launch.spec.max_nodes)
        self._connections: dict[str, PodConnection] = {}
        self._lost: dict[str, Fault] = {}
        # Since when the pods' watch has been current, or else interrupted.
        self._current_since: float | None = None
        self._outage_since = time.monotonic()
        self._pulling = False
        self._waiting: Waiting | None = None

    def run(self) -> None:
        watch = LaunchWatch(self._threads, self._client, self._diagnosis, (self._launch.name,))
        for resource in (PODS, JOBS):
            watch.add(resource, {JOB: self._launch.name})
        for _ in watch.rounds(self._take):
            if self._current_since is not None:
                with suppress(MusterError):  # the next round asks again
                    self._look()

    def _take(self, resource: Resource, update: Update) -> None:
        if isinstance(update, Changed):
            if resource == JOBS:
                self._job = update.object
            else:
                self._pods[update.object["metadata"]["name"]] = update.object
                if update.deleted:
                    self._deleted.add(update.object["metadata"]["name"])
        elif resource == PODS and isinstance(update, Current):
            self._current_since = time.monotonic()
        elif resource == PODS and isinstance(update, Interrupted):
            self._note_outage(update.error)

    def _note_outage(self, error: MusterError) -> None:
        if self._current_since is not None:
            self._current_since, self._outage_since = None, time.monotonic()
        if isinstance(error, ApiError) and error.status == 403 and not self._pods:
            self._threads.emit_once(Fault(Reason.PERMISSION, str(error)), key="forbidden")
        elif time.monotonic() - self._outage_since > _OUTAGE_WORTH_TELLING_SECONDS:
            notice = Notice(f"muster lost sight of the job, and keeps trying: {error}")
            self._threads.emit_once(notice, key=self._outage_since)
            self._wait_for(Waiting(str(error), Reason.UNREACHABLE))

    def _look(self) -> None:
        """Does what the current state of the pods calls for."""
        assigned = self._assignments.by_pod
        for name in {**assigned, **self._pods}:
            if not self._is_settled(name) and name not in self._lost and (loss := self._loss(name)):
                self._lose(name, self._job_end() or loss)
        for name in self._pods:
            if name not in self._lost and name not in self._connections:
                self._connect(name)
        if len(assigned) < self._nodes.min:
            self._explain_start()
        elif self._launch.next_image and self._job and not self._pulling:
            self._pulling = True
            pods = [pod for name, pod in self._pods.items() if name in assigned]
            self._threads.spawn(partial(_pull_next_image, self._client, self._launch, self._job, pods))

    def _is_settled(self, name: str) -> bool:
        """Returns whether all the pod's files have been fetched, and records that for a later process."""
        assignment, connection = self._assignments.by_pod.get(name), self._connections.get(name)
        if assignment is None:
            return False
        if not assignment.settled and connection and connection.collected:
            assignment.settled = True
            self._assignments.save()
        return assignment.settled

    def _connect(self, name: str) -> None:
        """Makes a running pod a node of the job, and connects to it once node 0's address is known."""
        pod, assignment = self._pods[name], self._assignments.by_pod.get(name)
        if assignment is None:
            if "running" not in container_state(pod, CONTAINER) or not pod["status"].get("podIP"):
                return
            if (hub := self._assignments.hub()) and hub.settled and self._nodes.elastic:
                return
            assignment = self._assignments.assign(pod)
        if assignment.settled or not (hub := self._assignments.hub()):
            return
        if self._nodes.elastic:
            self._client.patch(PODS, name, {"metadata": {"labels": {NODE_LABEL: str(assignment.node)}}})
        if assignment is hub and self._nodes.max > 1:
            network.warn_of_isolation(self._threads, self._client, pod)
        spec = replace(self._launch.spec, position=NodePosition(assignment.node, assignment.address, hub.address))
        self._connections[name] = PodConnection(
            self._threads, self._client, name, CONTAINER, spec, self._payload, relay=self._relay
        )

    def _loss(self, name: str) -> Fault | None:
        """Returns why nothing more will come from this pod, or None while something may."""
        if not (pod := self._pods.get(name)):
            return Fault(Reason.NODE_LOST, f"pod {name} disappeared while muster was not attached")
        if fault := disruption(pod, deleted=name in self._deleted):
            return fault
        if fault := self._node_setup.follow(pod, node_of(pod, elastic=self._nodes.elastic) or 0):
            return fault
        for status in container_statuses(pod):
            container, ended = status["name"], status.get("state", {}).get("terminated")
            if not ended:
                continue
            failed_the_pod = ended["exitCode"] and pod["status"]["phase"] == "Failed"
            if container != CONTAINER and not failed_the_pod:
                continue
            return abnormal_end(pod, container) or Fault(
                Reason.NO_EVIDENCE if container == CONTAINER else Reason.POD_CONFIG,
                f"container {container} of pod {name} ended with exit code {ended['exitCode']} before the job's files "
                "were fetched",
                excerpt=log_tail(self._client, name, container),
            )
        assert self._current_since is not None
        return self._liveness.loss(pod, self._connections.get(name), self._current_since)

    def _job_end(self) -> Fault | None:
        """Returns a Fault if the whole Job was ended. It asks afresh: the Job's watch may lag behind the pods' one."""
        job = self._client.get(JOBS, self._launch.name)
        if job is None or "deletionTimestamp" in job["metadata"]:
            return Fault(Reason.CANCELLED, f"the Job {self._launch.name} was deleted")
        if "DeadlineExceeded" in (condition(job, kind).get("reason") for kind in ("FailureTarget", "Failed")):
            return Fault(Reason.TIMEOUT, f"the cluster ended the Job {self._launch.name} at its deadline")
        return None

    def _lose(self, name: str, fault: Fault) -> None:
        self._lost[name] = fault
        if connection := self._connections.get(name):
            connection.close()
        assignment = self._assignments.by_pod.get(name)
        node = assignment.node if assignment else node_of(self._pods[name], elastic=self._nodes.elastic)
        if node is not None:
            self._threads.emit(replace(fault, node=node, gone=True))
        else:
            self._threads.emit(Notice(f"a node was lost before it joined: {fault.message}"))

    def _explain_start(self) -> None:
        """Reports what holds the start up. That is a Fault only once too few pods are left that could still start."""
        assigned = self._assignments.by_pod
        starting = [pod for name, pod in self._pods.items() if name not in assigned and name not in self._lost]
        reports = [self._diagnosis.of_pod(pod) for pod in starting]
        reports += [fault for name, fault in self._lost.items() if name not in assigned and self._nodes.elastic]
        if missing := self._nodes.max - len(self._pods):
            reports += [self._of_missing_pods()] * missing
        faults = [each for each in reports if isinstance(each, Fault)]
        if self._nodes.max - len(faults) < self._nodes.min:
            self._threads.emit_once(replace(faults[0], gone=False), key="start")
        elif waits := [each for each in reports if isinstance(each, Waiting)]:
            # One with a reason of its own says more than the wait that any start has.
            self._wait_for(min(waits, key=lambda each: each.reason == Reason.START_TIMEOUT))

    def _of_missing_pods(self) -> Waiting | Fault:
        if self._job.get("spec", {}).get("suspend"):
            if templates.QUEUE_LABEL in self._job["metadata"]["labels"]:
                return Waiting("the Job is suspended, as in a queue that has not admitted it yet")
            return Waiting(f"the Job is suspended. For Kueue, give it the label {templates.QUEUE_LABEL} under `pod`")
        has_failed = holds(self._job, "Failed") or self._job.get("status", {}).get("failedIndexes")
        overdue = time.monotonic() - (self._current_since or 0) > _OUTAGE_WORTH_TELLING_SECONDS
        if overdue and (end := self._job_end()):
            return end
        if overdue and has_failed:
            return Fault(Reason.NODE_LOST, "a pod disappeared while muster was not attached")
        return self._diagnosis.of_missing_pods() or Waiting("waiting for the pods to be created")

    def _wait_for(self, waiting: Waiting) -> None:
        if waiting != self._waiting:
            self._waiting = waiting
            self._threads.emit(waiting)


def _pull_next_image(client: Client, launch: Launch, job: Object, pods: Sequence[Object]) -> None:
    """Pulls the next cell's image, with a pod that does nothing beside each of `pods`.

    Whatever goes wrong only costs the head start.
    """
    # Without the job's own label, nothing mistakes these for its pods, or waits for them.
    labels = {key: value for key, value in launch.tags.items() if key != JOB}
    for pod in pods:
        main = next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)
        if main["image"] == launch.next_image:
            return
        container = {
            "name": "pull",
            "image": launch.next_image,
            "command": ["sh", "-c", ":"],
            "resources": {"limits": _PULL_RESOURCES},
            "securityContext": main.get("securityContext"),
        }
        spec = {key: pod["spec"][key] for key in _PULL_POD_KEYS if key in pod["spec"]}
        # It is not scheduled, and Autopilot refuses a GPU's toleration on a pod that asks for none.
        spec["tolerations"] = [each for each in spec.get("tolerations", ()) if each.get("effect") != "NoSchedule"]
        spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": False}
        metadata = {"name": f"pull-{pod['metadata']['name']}", "labels": labels | templates.NO_INJECTION_LABELS}
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | {"containers": [container]}}
        with suppress(MusterError):
            admission.ensure_owned(client, job, document)
