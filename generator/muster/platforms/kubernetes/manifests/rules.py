"""Reads a job's status by its row in the table of kinds, and reports each container's start and end by that row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from muster.agent import events
from muster.agent.events import ContainerEnded, ContainerRole, ContainerStopped, Fault, Notice
from muster.agent.reasons import Reason
from muster.clients.kube.resources import Object
from muster.jobfiles import fields
from muster.jobfiles.kubernetes.kinds import Kind, first_that_holds
from muster.jobfiles.kubernetes.layouts import layout_of
from muster.jobfiles.kubernetes.names import name_of
from muster.jobfiles.kubernetes.pods import PodLayout
from muster.platforms.kubernetes.manifests.containers import Container, RunEnd
from muster.platforms.kubernetes.manifests.render import Rendered, is_companion
from muster.platforms.streaming.threads import ObserverThreads
from muster.verdict import blame

# A container that its file lets fail, and that has failed this often in one pod, is in a loop with no end.
MOST_RESTARTS = 3
# What `ray start --block` says when the head has gone.
_RAY_LOST_ITS_HEAD = "Some Ray subprocesses exited unexpectedly"


@dataclass(frozen=True)
class JobEnding:
    """How a job ended by its controller's word. `doubt` is what else in the status speaks against a success."""

    succeeded: bool
    message: str
    doubt: str = ""

    @property
    def is_bad(self) -> bool:
        return not self.succeeded or bool(self.doubt)


@dataclass(frozen=True)
class JobRules:
    """What one job's kind and file say about its failures and its end.

    `job` is the document as it was sent: a limit that only a default sets is not the file's wish.
    """

    layout: PodLayout
    job: Object

    @property
    def kind(self) -> Kind:
        return self.layout.kind

    @property
    def title(self) -> str:
        return f"{self.job['kind']} {self.job['metadata']['name']}"

    @property
    def retries(self) -> int:
        """The highest limit on retries that the file sets."""
        limits = (value for path in self.kind.retries for _, value in fields.find(self.job, path))
        return max((each for each in limits if isinstance(each, int)), default=0)

    @property
    def controller_decides(self) -> bool:
        """Whether the job may succeed though some of its pods fail."""
        return any(fields.get(self.job, path) for path in self.kind.tolerates)

    @property
    def ends_early(self) -> str:
        """The name of the setting by which the job may succeed before all its pods have, if it has one."""
        for path in self.kind.ends_early:
            if any(value for _, value in fields.find(self.job, path)):
                return path.rpartition(".")[2]
        return ""

    def tolerates(self, failures: int) -> bool:
        """Returns whether the job goes on after one container of one pod has failed this many times."""
        return failures <= self.retries or (self.controller_decides and failures < MOST_RESTARTS)

    def is_server(self, pod: Object) -> bool:
        return first_that_holds(self.kind.servers, pod["metadata"].get("labels", {})) is not None

    def ending(self, live: Object) -> JobEnding | None:
        """Returns how the job has ended, by its state in the cluster, or None if it has not."""
        if said := first_that_holds(self.kind.failed, live):
            detail = fields.get(live, "status.message") or fields.get(live, "status.state.message")
            return JobEnding(False, f"{self.title} failed ({said})" + (f": {detail}" if detail else ""))
        if not (said := first_that_holds(self.kind.succeeded, live)):
            return None
        doubt = first_that_holds(self.kind.false_success, live)
        if not doubt and not self.controller_decides and not self.retries:
            counts = ((path, value) for path in self.kind.failure_counts for _, value in fields.find(live, path))
            doubt = next((f"{path} is {value}" for path, value in counts if value), None)
        if doubt:
            return JobEnding(True, f"{self.title} reports that it is done ({said})", doubt)
        return JobEnding(True, f"{self.title} succeeded")


class ContainerReporter:
    """Reports the containers' starts and ends as events, and knows whether a failure has decided the launch."""

    def __init__(self, threads: ObserverThreads, rendered: Rendered) -> None:
        self.rules = [JobRules(layout_of(each, rendered.kinds), each) for each in rendered.jobs]
        # The titles of the jobs of which a container has been seen to run.
        self.jobs_run: set[str] = set()
        # The message for the first container whose failure is not tolerated.
        self.failed_container = ""
        self._threads = threads
        self._failures: Counter[tuple[str, str]] = Counter()
        self._started: set[str] = set()
        self._ended: set[str] = set()
        # The containers whose commands have ended with 0, as (pod, container).
        self._passed: set[tuple[str, str]] = set()
        for rules in self.rules:
            pods = rules.layout.working_pods(rules.job)
            threads.emit(events.JobDeclared(rules.title, pods, rules.ends_early))

    @property
    def has_run(self) -> bool:
        return bool(self.jobs_run)

    @property
    def failure(self) -> str:
        """The reason why the job cannot pass. It is empty while the job can."""
        fault = self._threads.first_fault
        return fault.message if fault else self.failed_container

    def rules_of(self, pod: Object) -> JobRules:
        """Returns the rules of the pod's job. Every controller names its pods after the job."""
        owners = (each for each in self.rules if name_of(pod).startswith(name_of(each.job)))
        return max(owners, key=lambda each: len(name_of(each.job)), default=self.rules[0])

    def is_working(self, pod: Object) -> bool:
        """Returns whether the pod is meant to end by itself."""
        return not self.is_aside(pod) and not self.rules_of(pod).is_server(pod)

    def is_aside(self, pod: Object) -> bool:
        """Returns whether the pod is no part of a job: it is a companion's, or a controller runs it for itself."""
        labels = pod["metadata"].get("labels", {})
        return is_companion(pod) or self.rules_of(pod).layout.is_controllers_own(labels)

    def has_passed(self, container: Container) -> bool:
        return (name_of(container.pod), container.address.container) in self._passed

    def commands_of(self, rules: JobRules, containers: Iterable[Container]) -> list[Container]:
        """Returns the containers in which the agent has begun a command of this job."""
        return [each for each in containers if each.agent and each.agent.has_begun and self.rules_of(each.pod) is rules]

    def fail(self, fault: Fault) -> None:
        """Reports a fault, once for each reason and node."""
        self._threads.emit_once(fault, key=(fault.reason, fault.node))

    def lose(self, pod: Object, fault: Fault) -> None:
        """Reports that the cluster has taken the pod away. That is only a notice where the job can make up for it."""
        rules = self.rules_of(pod)
        if is_companion(pod) or not (rules.controller_decides or rules.retries or self.is_aside(pod)):
            self.fail(fault)
        else:
            self._threads.emit_once(Notice(fault.message), key=("lost", name_of(pod)))

    def report(self, containers: Iterable[Container]) -> None:
        """Reports the starts and ends that are new, and lets the commands start whose turn it is."""
        containers = list(containers)
        for container in containers:
            if self._is_unwanted_repeat(container):
                if not (self.has_passed(container) or self.failure):
                    words = f"{container.name.partition('~')[0]} was started again before its command had passed"
                    self.fail(Fault(Reason.NO_EVIDENCE, f"{words}, and muster runs no command twice"))
                continue
            if not self.is_aside(container.pod):
                self.jobs_run.add(self.rules_of(container.pod).title)
            if container.name not in self._started:
                self._started.add(container.name)
                self._threads.emit(self._start_of(container))
            if container.agent and not container.agent.is_connected and self._servers_are_up(container, containers):
                container.start()
            for end in container.new_ends():
                self._report_end(container, end)

    def report_unended(self, containers: Iterable[Container]) -> None:
        """Reports the containers that still run when the job is over."""
        for container in containers:
            if container.name in self._started - self._ended:
                self._threads.emit(ContainerStopped(container.address.node, container.name, deleted=False))

    def _is_unwanted_repeat(self, container: Container) -> bool:
        return bool(container.agent and container.is_repeat and self.rules_of(container.pod).layout.never_ends)

    def _servers_are_up(self, container: Container, containers: list[Container]) -> bool:
        """Returns whether all servers that this container's command needs have their checkout, and have begun."""
        rules = self.rules_of(container.pod)
        awaited = rules.layout.servers_awaited(rules.job) if self.is_working(container.pod) else 0
        if not awaited:
            return True
        begun = {name_of(each.pod) for each in self.commands_of(rules, containers) if rules.is_server(each.pod)}
        return len(begun) >= awaited

    def _start_of(self, container: Container) -> events.ContainerStarted:
        pod, address, rules = container.pod, container.address, self.rules_of(container.pod)
        place = f"{pod['metadata'].get('generateName') or name_of(pod)}/{address.container}"
        dispensable = not self.is_working(pod) or rules.controller_decides
        role = self.role_of(container)
        return events.ContainerStarted(
            address.node, container.name, address.log, role, rules.title, name_of(pod), place, dispensable
        )

    def role_of(self, container: Container) -> ContainerRole:
        pod = container.pod
        if not self.is_working(pod):
            return "companion" if self.is_aside(pod) else "server"
        if container.sidecar:
            return "sidecar"
        names, usual = [each["name"] for each in pod["spec"]["containers"]], self.rules_of(pod).kind.container
        main = usual if usual in names else names[0]
        if container.address.container == main:
            return "worker"
        return "server" if container.address.container in names and self.rules_of(pod).layout.never_ends else "helper"

    def _report_end(self, container: Container, end: RunEnd) -> None:
        pod, name_in_pod = container.pod, container.address.container
        event = ContainerEnded(container.address.node, container.name, end.exit_code, end.tail)
        rules = self.rules_of(pod)
        # It never lets a container end, since the kubelet would start it again.
        runs_once = rules.layout.never_ends and not self.is_aside(pod)
        self._ended.add(container.name)
        if container.sidecar:
            return  # the kubelet restarts it, and ends it with the pod
        if end.stopped:
            self._threads.emit(ContainerStopped(event.node, event.name, deleted=self.is_working(pod)))
            if runs_once and not container.is_closing:
                self.fail(Fault(Reason.EVICTED, f"pod {name_of(pod)} was deleted while the job ran", event.node))
            elif container.agent and not container.is_closing:
                container.agent.release()  # its controller stopped it, and waits for its end
            return
        if excuse := self._excuse(container, end):
            event = replace(event, tolerated=True)
            self._threads.emit(Notice(f"{container.name} ended with exit code {end.exit_code}, {excuse}"))
        elif end.exit_code or end.fault:
            self._failures[name_of(pod), name_in_pod] += 1
            hopeless = end.fault and end.fault.reason != Reason.OUT_OF_MEMORY
            if hopeless or not self._tolerates(pod, self._failures[name_of(pod), name_in_pod]):
                # It is not released: its controller would delete the other pods, and their files with them.
                self._report_failure(event, end.fault)
                return
            event = replace(event, tolerated=True)
            self._threads.emit(Notice(f"{container.name} ended with exit code {end.exit_code}, which its file allows"))
        else:
            self._passed.add((name_of(pod), name_in_pod))
        self._threads.emit(event)
        if container.agent and not runs_once:
            container.agent.release()

    def _excuse(self, container: Container, end: RunEnd) -> str:
        """Returns why a failure says nothing about the code under test, or else nothing."""
        rules = self.rules_of(container.pod)
        if end.fault or not end.exit_code or self.is_aside(container.pod) or blame.shows_a_failed_test(end.tail):
            return ""
        # The log of a container that was restarted in place also holds the lines of its earlier runs.
        is_one_run = bool(container.agent) or len(container.ends) == 1
        if self.is_working(container.pod) and is_one_run and rules.layout.is_false_start(rules.job, end.tail):
            return "as it could not reach the workers yet"
        lost_leader = blame.ended_on_a_lost_peer(end.exit_code, end.tail) or _RAY_LOST_ITS_HEAD in end.tail
        if rules.layout.never_ends and rules.is_server(container.pod) and lost_leader:
            return "as it lost a peer; the leader decides"
        return ""

    def _report_failure(self, event: ContainerEnded, fault: Fault | None) -> None:
        if fault:
            self.fail(replace(fault, excerpt=fault.excerpt or event.tail))
        else:
            self.failed_container = self.failed_container or f"{event.name} ended with exit code {event.exit_code}"
            self._threads.emit(event)

    def _tolerates(self, pod: Object, failures: int) -> bool:
        if self.is_aside(pod):
            return pod["spec"].get("restartPolicy") != "Never" and failures < MOST_RESTARTS
        return self.rules_of(pod).tolerates(failures)
