"""Submits another system's manifests to Kubernetes, and observes the jobs and pods that come of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from muster.agent.events import ControllerEnded, Fault, Waiting
from muster.agent.reasons import Reason
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.resources import JOBS, PODS, Object, Resource
from muster.clients.kube.watch import Changed, Current, Interrupted, Update
from muster.core.errors import BadInput, InfrastructureError, MusterError, TryAgain
from muster.core.ownership import JOB, KEPT_UNTIL
from muster.core.retry import polls
from muster.jobfiles.kubernetes.names import name_of
from muster.jobfiles.kubernetes.pods import APART_LABEL
from muster.model.backend import Launch, Payload, Sink
from muster.platforms.kubernetes.manifests.containers import SeenContainers, in_rank_order
from muster.platforms.kubernetes.manifests.rules import JobEnding
from muster.platforms.kubernetes.manifests.sending import Sender
from muster.platforms.kubernetes.manifests.state import LaunchState
from muster.platforms.kubernetes.pods import inspection, network
from muster.platforms.kubernetes.pods.admission import check_shared
from muster.platforms.kubernetes.pods.status import container_state
from muster.platforms.kubernetes.pods.watching import LaunchWatch
from muster.platforms.streaming.threads import ObserverThreads

_RANKS = "muster-ranks"


class ManifestBackend:
    """The Backend for another system's manifests."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def check(self, launch: Launch) -> None:
        sender = Sender(self._client, launch)
        sender.admit_pods()
        sender.dry_run()
        check_shared(self._client, launch)

    def submit(self, launch: Launch, payload: Payload) -> None:
        """Creates the documents. Jobs with companions are left to the observer, which waits until those are ready."""
        sender = Sender(self._client, launch)
        sender.admit_pods()
        owner_job = sender.send_owner_job()
        sender.send(owner_job, sender.rendered.companions)
        if not sender.companion_pods:
            sender.send(owner_job, sender.rendered.jobs)

    @contextmanager
    def observe(self, launch: Launch, payload: Payload, sink: Sink) -> Iterator[None]:
        with ObserverThreads(sink) as threads:
            threads.spawn(partial(_observe, threads, self._client, launch, payload))
            yield

    def diagnose(self, launch: Launch) -> dict[str, str]:
        others: list[Object] = []
        with suppress(MusterError):
            resources = set(map(self._client.resource_of, Sender(self._client, launch).rendered.jobs)) - {JOBS}
            others = [each for resource in resources for each in self._client.list(resource, {JOB: launch.name})]
        return inspection.describe(self._client, launch.name, others)

    def hold(self, launch: Launch, until: int) -> None:
        """Tags the owner Job, and notes the ranks' order on it: the launch's folder is gone when someone enters."""
        metadata = {"labels": {KEPT_UNTIL: str(until)}, "annotations": {_RANKS: " ".join(in_rank_order(launch))}}
        self._client.patch(JOBS, launch.name, {"metadata": metadata})

    def shell(self, launch: Launch, node: int, command: list[str]) -> int:
        owner_job = self._client.get(JOBS, launch.name) or {"metadata": {}}
        ranks = owner_job["metadata"].get("annotations", {}).get(_RANKS, "").split() or self._main_containers(launch)
        if node < len(ranks):
            pod, container = ranks[node].split("/")
            if "running" in container_state(self._client.get(PODS, pod) or {}, container):
                return inspection.enter(self._client, pod, container, command)
        listing = ", ".join(f"{number} is {name}" for number, name in enumerate(ranks)) or "none has started"
        raise BadInput(f"container {node} of {launch.name} is not running ({listing})")

    def _main_containers(self, launch: Launch) -> list[str]:
        pods = self._client.list(PODS, {JOB: launch.name})
        return sorted(f"{name_of(pod)}/{pod['spec']['containers'][0]['name']}" for pod in pods)


def _observe(threads: ObserverThreads, client: Client, launch: Launch, payload: Payload) -> None:
    """Runs the observer. After a crash it also reports the job's end, which nobody else would."""
    try:
        if sender := _await_sender(threads, client, launch):
            ManifestObserver(threads, client, launch, payload, sender).run()
    except Exception as error:
        threads.report_crash(error, error.reason if isinstance(error, InfrastructureError) else Reason.PROVIDER)
        threads.emit(ControllerEnded(False))


def _await_sender(threads: ObserverThreads, client: Client, launch: Launch) -> Sender | None:
    """Returns a Sender once the cluster answers, or None if the threads are stopped first."""
    for _ in polls(1):
        if threads.stop.is_set():
            break
        try:
            return Sender(client, launch)
        except TryAgain as error:
            threads.emit_once(Waiting(str(error), Reason.UNREACHABLE))
    return None


class ManifestObserver:
    """Watches a launch's jobs and pods until their end is known, and all that they wrote has been fetched.

    It makes the requests, and LaunchState decides. All its state belongs to the thread that calls `run`.
    """

    def __init__(
        self, threads: ObserverThreads, client: Client, launch: Launch, payload: Payload, sender: Sender
    ) -> None:
        self._threads, self._client, self._launch, self._sender = threads, client, launch, sender
        self._state = LaunchState(threads, launch, sender.rendered)
        self._reporter = self._state.reporter
        names = (launch.name, *map(name_of, sender.rendered.documents))
        self._watch = LaunchWatch(threads, client, self._state.diagnosis, names)
        self._containers = SeenContainers(threads, client, launch, payload, self._watch.wake)
        self._jobs_sent = self._pods_current = self._pods_listed = self._policies_read = False
        self._ending: JobEnding | None = None

    def run(self) -> None:
        for labels in self._pod_selectors():
            self._watch.add(PODS, labels)
        for resource in {JOBS, *map(self._client.resource_of, self._sender.rendered.jobs)}:
            self._watch.add(resource, {JOB: self._launch.name})
        for _ in self._watch.rounds(self._take):
            with suppress(TryAgain):  # the next round asks again
                if self._pods_current and self._look():
                    return

    def _pod_selectors(self) -> list[str]:
        """Returns selectors for all the launch's pods. They do not overlap, so each pod's states come in order."""
        named = ((rules.kind.name_label, name_of(rules.job)) for rules in self._reporter.rules)
        return [f"{JOB}={self._launch.name}", *(f"{label}={name},!{JOB}" for label, name in named if label)]

    def _take(self, resource: Resource, update: Update) -> None:
        if isinstance(update, Changed):
            see = self._see_pod if resource == PODS else self._state.see_job
            see(update.object, update.deleted)
        elif isinstance(update, Interrupted):
            if isinstance(update.error, ApiError) and update.error.status == 403:
                self._reporter.fail(Fault(Reason.PERMISSION, str(update.error)))
                self._pods_current = True
            elif resource == PODS:
                self._pods_current = False
                self._state.restart_timers()
                self._threads.emit_once(Waiting(str(update.error), Reason.UNREACHABLE))
        elif isinstance(update, Current) and resource == PODS:
            self._pods_current = True

    def _see_pod(self, pod: Object, deleted: bool) -> None:
        if not self._state.is_outdated(pod):
            self._containers.see(pod, deleted)
            self._state.see_pod(pod, deleted)
        if APART_LABEL in pod["metadata"].get("labels", {}) and not self._policies_read:
            self._policies_read = True
            network.warn_of_isolation(self._threads, self._client, pod)

    def _look(self) -> bool:
        """Does what the current state calls for, and returns whether the job is over."""
        self._reporter.report(self._containers)
        if self._ending is None:
            self._send_jobs()
            self._state.explain_pods(jobs_sent=self._jobs_sent)
            if self._state.controllers_ending() and not self._pods_listed:
                self._list_pods()
            self._ending = self._state.decide(self._containers)
        if self._ending is None or not self._state.collect(self._containers):
            return False
        self._state.finish(self._containers, self._ending)
        return True

    def _list_pods(self) -> None:
        """Asks for the pods afresh, since their watch may lag behind that of the jobs."""
        pods = [pod for labels in self._pod_selectors() for pod in self._client.list(PODS, labels)]
        for pod in pods:
            self._see_pod(pod, deleted=False)
        self._pods_listed = True
        self._reporter.report(self._containers)

    def _send_jobs(self) -> None:
        """Sends the jobs that `submit` held back, once their companions are ready."""
        if self._jobs_sent or self._reporter.failure:
            return
        if self._state.awaits_companions(self._sender.companion_pods):
            self._threads.emit_once(Waiting("waiting for the companions' pods to be ready"))
            return
        try:
            if not (owner_job := self._client.get(JOBS, self._launch.name)):
                raise InfrastructureError(Reason.CANCELLED, f"the Job {self._launch.name} was deleted")
            if self._sender.companion_pods:
                self._sender.admit_pods()
                self._sender.send(owner_job, self._sender.rendered.jobs)
        except TryAgain:
            raise
        except MusterError as error:
            self._reporter.fail(Fault(getattr(error, "reason", Reason.POD_REFUSED), str(error)))
        self._jobs_sent = True
