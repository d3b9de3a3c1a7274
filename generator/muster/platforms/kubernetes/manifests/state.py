"""Decides when a launch of Manifests is over, and holds every rule for how long something is waited for."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterable

from muster.agent.events import ControllerEnded, Fault, LogCut, Notice, Waiting
from muster.agent.reasons import Reason
from muster.clients.kube.resources import Object, holds
from muster.jobfiles import fields
from muster.jobfiles.kubernetes.kinds import kind_key
from muster.jobfiles.kubernetes.names import name_of
from muster.jobfiles.kubernetes.pods import APART_LABEL
from muster.model.backend import Launch
from muster.platforms.kubernetes.manifests.containers import Container
from muster.platforms.kubernetes.manifests.render import Rendered, is_companion
from muster.platforms.kubernetes.manifests.rules import ContainerReporter, JobEnding, JobRules
from muster.platforms.kubernetes.placement import as_pod_placement
from muster.platforms.kubernetes.pods.status import Clock, StartDiagnosis, disruption, on_silent_node
from muster.platforms.kubernetes.pods.templates import QUEUE_LABEL
from muster.platforms.streaming.threads import ObserverThreads

# After an outage of the control plane, healthy nodes can be marked as silent for a moment.
_MARKED_SECONDS = 10
# For the last logs and files, counted from the last sign of life.
_UNREACHABLE_SECONDS = 15
# Beside parameter servers, workers may serve for ever too. Those that do not have this long to end.
_MAYBE_SERVING_SECONDS = 60
# Shorter waits are not worth a word.
_NO_STATUS_SECONDS, _STRAGGLING_SECONDS = 5, 10


class LaunchState:
    """Keeps the last known state of a launch's jobs and pods, and reports what follows. It makes no request."""

    def __init__(
        self, threads: ObserverThreads, launch: Launch, rendered: Rendered, clock: Clock = time.monotonic
    ) -> None:
        self.reporter = ContainerReporter(threads, rendered)
        self.diagnosis = StartDiagnosis(as_pod_placement(launch.placement), clock)
        self._threads, self._launch, self._clock = threads, launch, clock
        self._jobs: dict[tuple[tuple[str, str], str], Object] = {}
        self._owner_job: Object = {}
        # The titles of the jobs that have been seen unsuspended.
        self._admitted: set[str] = set()
        # Both by the pod's uid. The hosts are those of the pods that are meant to have a node each.
        self._pods: dict[str, Object] = {}
        self._hosts: dict[str, str] = {}
        # The endings of the jobs that have no status for it, by their titles.
        self._own_endings: dict[str, JobEnding] = {}
        # The containers that still ran when such a job passed.
        self._cut_short: set[str] = set()
        self._timers: dict[Hashable, float] = {}

    def is_outdated(self, pod: Object) -> bool:
        """Returns whether a newer state of the pod is known, as when a listing has overtaken the watch."""
        known = self._pods.get(pod["metadata"]["uid"])
        return known is not None and int(known["metadata"]["resourceVersion"]) > int(pod["metadata"]["resourceVersion"])

    def see_pod(self, pod: Object, deleted: bool = False) -> None:
        uid = pod["metadata"]["uid"]
        self._pods.pop(uid, None)
        if not deleted:
            self._pods[uid] = pod
        if APART_LABEL in pod["metadata"].get("labels", {}) and pod["spec"].get("nodeName"):
            self._hosts[uid] = pod["spec"]["nodeName"]
        disrupted = holds(pod, "DisruptionTarget") or pod.get("status", {}).get("reason")
        if disrupted and _phase(pod) != "Succeeded" and (fault := disruption(pod)):
            self.reporter.lose(pod, fault)

    def see_job(self, job: Object, deleted: bool = False) -> None:
        """Takes a job's new state, unless it has ended before. Deleting one that has not ended cancels the launch."""
        identity = _identity(job)
        rules = next((each for each in self.reporter.rules if _identity(each.job) == identity), None)
        if rules and not (identity in self._jobs and rules.ending(self._jobs[identity])):
            self._jobs[identity] = job
        if name_of(job) == self._launch.name:
            self._owner_job = job
        if not deleted and "deletionTimestamp" not in job["metadata"]:
            return
        unfinished = rules and not rules.ending(self._jobs[identity])
        if unfinished or name_of(job) == self._launch.name:
            self.reporter.fail(Fault(Reason.CANCELLED, f"the {job['kind']} {name_of(job)} was deleted"))

    def restart_timers(self) -> None:
        """Forgets how long anything has lasted. After an outage, nobody knows that it lasted throughout."""
        self._timers.clear()

    def awaits_companions(self, needed: int) -> bool:
        """Returns whether the jobs are yet to be sent, and fewer than `needed` companions' pods are ready."""
        companions = filter(is_companion, self._pods.values())
        ready = sum(holds(pod, "Ready") or _phase(pod) == "Succeeded" for pod in companions)
        return ready < needed and not self._jobs

    def explain_pods(self, *, jobs_sent: bool) -> None:
        """Reports why pods are missing or do not start, and those whose node has stopped answering."""
        for uid, pod in self._pods.items():
            if _phase(pod) == "Pending" and "deletionTimestamp" not in pod["metadata"]:
                self._report(self.diagnosis.of_pod(pod))
            if not on_silent_node(pod):
                self._timers.pop(uid, None)
            elif self._lasted(uid) > _MARKED_SECONDS:
                words = f"the node {pod['spec'].get('nodeName')} stopped answering, and pod {name_of(pod)} with it"
                self.reporter.lose(pod, Fault(Reason.NODE_LOST, words))
        if jobs_sent and not self.reporter.has_run and all(map(self.reporter.is_aside, self._pods.values())):
            self._report(self._why_no_pods())
        if self.reporter.has_run:
            self._explain_suspensions()

    def controllers_ending(self) -> JobEnding | None:
        """Returns the first bad ending among the jobs, or a good one once they all have one."""
        endings = [
            self._own_endings.get(rules.title) or rules.ending(self._jobs.get(_identity(rules.job), {}))
            for rules in self.reporter.rules
        ]
        for ending in endings:
            if ending and ending.is_bad:
                return ending
        return endings[0] if all(endings) else None

    def decide(self, containers: Iterable[Container]) -> JobEnding | None:
        """Returns how the launch has ended, or None while there is something to wait for."""
        for rules in self.reporter.rules:
            if rules.layout.never_ends and not self.reporter.failure and self._leaders_have_passed(rules, containers):
                self._cut_short |= {each.name for each in containers if each.active}
                self._own_endings[rules.title] = JobEnding(True, f"every leader of {rules.title} passed")
        ending = self.controllers_ending()
        if ending and ending.is_bad:
            return None if self._gives_grace(containers) else ending
        if self.reporter.failure:
            return None if self._gives_grace(containers) else JobEnding(False, self.reporter.failure)
        return ending if ending and not self._awaits_stragglers() else None

    def collect(self, containers: Iterable[Container]) -> bool:
        """Asks each container for its last output, and returns whether all has come that ever will."""
        waiting = False
        for container in containers:
            container.close()
            if container.fetched:
                continue
            address, failure = container.address, container.read_failure
            if not failure:
                self._timers.pop(container.name, None)
            if not failure or self._lasted(container.name) < _UNREACHABLE_SECONDS:
                waiting = True
            elif self.reporter.is_working(container.pod):
                words = f"{container.name} cannot be reached: {failure}"
                self.reporter.fail(Fault(Reason.NODE_LOST, words, address.node, gone=True))
            else:
                self._threads.emit_once(LogCut(address.node, address.log))
                self._threads.emit_once(Notice(f"the end of {address.log} is missing: {failure}"))
        return not waiting

    def finish(self, containers: Iterable[Container], ending: JobEnding) -> None:
        """Makes the last reports. That of the job's end comes after all others."""
        self.reporter.report(containers)
        self.reporter.report_unended(containers)
        if not ending.is_bad:
            self._note_unused_nodes()
            for rules in self.reporter.rules:
                self._note_what_a_pass_leaves_out(rules, containers)
        self._threads.emit(ControllerEnded(ending.succeeded, ending.message, ending.doubt))

    def _leaders_have_passed(self, rules: JobRules, containers: Iterable[Container]) -> bool:
        """Returns whether a job that never ends by itself has shown all that it has to."""
        commands = self.reporter.commands_of(rules, containers)
        passed = [each for each in commands if self.reporter.is_working(each.pod) and self.reporter.has_passed(each)]
        if len(passed) < rules.layout.working_pods(rules.job):
            return False
        templates, waited = rules.layout.templates(rules.job), self._lasted(("passed", rules.title))
        if missing := max(sum(each.pods for each in templates) - len(commands), 0):
            if waited > _STRAGGLING_SECONDS:
                words = f"the leaders of {rules.title} have passed, but {missing} of its workers have not started"
                self._threads.emit_once(Notice(words), key=("unstarted", rules.title))
            return False
        # Workers that run the leader's own command may be about to fail the same tests.
        may_yet_fail = len(templates) == 1 and any(each.active for each in commands)
        return not may_yet_fail or self._lasted(("alone", rules.title)) >= self._launch.cell.job.settings.grace

    def _explain_suspensions(self) -> None:
        """Reports a job that its queue has taken back, and an owner Job that no queue has admitted."""
        for rules in self.reporter.rules:
            live = self._jobs.get(_identity(rules.job), {})
            if not _is_suspended(live):
                if live:
                    self._admitted.add(rules.title)
            elif rules.title in self._admitted and rules.title in self.reporter.jobs_run and not rules.ending(live):
                words = f"{rules.title} was suspended while it ran, as when its queue preempts it"
                if rules.controller_decides or rules.retries:
                    self._threads.emit_once(Notice(words))
                else:
                    self.reporter.fail(Fault(Reason.EVICTED, words))
        if _is_suspended(self._owner_job) and self._lasted("owner") > _STRAGGLING_SECONDS:
            words = f"the Job {self._launch.name}, which owns the others, is suspended, so its deadline does not run"
            self._threads.emit_once(Notice(f"{words}. If muster is killed, only `muster sweep` ends the job"))

    def _why_no_pods(self) -> Waiting | Fault:
        for rules in self.reporter.rules:
            live = self._jobs.get(_identity(rules.job))
            if live and _is_suspended(live):
                words = "is suspended until a queue admits it"
                if QUEUE_LABEL not in live["metadata"].get("labels", {}):
                    words += f". Name one in the label {QUEUE_LABEL}, or remove `suspend` with `set`"
                return Waiting(f"{rules.title} {words}")
            if live and not live.get("status") and self._lasted("unanswered") > _NO_STATUS_SECONDS:
                words = f"has no status yet; is {rules.kind.operator} running?"
                return Waiting(f"{rules.title} {words}", Reason.NO_OPERATOR)
        return self.diagnosis.of_missing_pods() or Waiting("waiting for the pods to be created")

    def _gives_grace(self, containers: Iterable[Container]) -> bool:
        """Returns whether the other containers still have time to end: the first to fail is often a victim."""
        if self.reporter.failure and not self.reporter.failed_container:
            return False  # a Fault says why already
        working = any(each.active and self.reporter.role_of(each) in ("worker", "helper") for each in containers)
        return working and self._lasted("failed") < self._launch.cell.job.settings.grace

    def _awaits_stragglers(self) -> bool:
        """Returns whether working pods still run. A controller may call a job done when its master is."""
        reporter = self.reporter
        with_rules = ((pod, reporter.rules_of(pod)) for pod in self._pods.values())
        pods = [pod for pod, rules in with_rules if not (rules.controller_decides or rules.layout.never_ends)]
        running = [pod for pod in pods if _phase(pod) in ("Pending", "Running")]
        late = [pod for pod in running if reporter.is_working(pod) and "deletionTimestamp" not in pod["metadata"]]
        if not late:
            return False
        names = ", ".join(sorted(map(name_of, late)))
        has_servers = any(reporter.rules_of(pod).is_server(pod) for pod in running)
        if has_servers and self._lasted("succeeded") > _MAYBE_SERVING_SECONDS:
            self._threads.emit_once(Notice(f"{names} still ran after the job's end, and counted as serving"))
            return False
        if self._lasted("succeeded") > _STRAGGLING_SECONDS:
            self._threads.emit_once(Notice(f"the controller reports success, and muster waits for {names} to end"))
        return True

    def _note_what_a_pass_leaves_out(self, rules: JobRules, containers: Iterable[Container]) -> None:
        """Names the servers that never ran, and the containers that were stopped though they may have held tests."""
        own = [each for each in containers if self.reporter.rules_of(each.pod) is rules and not each.sidecar]
        own = [each for each in own if not self.reporter.is_aside(each.pod)]
        templates = rules.layout.templates(rules.job)
        has_servers = sum(each.pods for each in templates) > rules.layout.working_pods(rules.job) > 0
        if own and has_servers and not rules.controller_decides and not any(rules.is_server(each.pod) for each in own):
            self._threads.emit(Notice(f"{rules.title} passed, but none of the pods that serve it was seen to run"))
        if rules.layout.never_ends:
            with_tests = [each for each in own if len(templates) == 1 or self.reporter.is_working(each.pod)]
            if stopped := [each.name for each in with_tests if each.name in self._cut_short]:
                self._threads.emit(Notice(f"{rules.title} passed by its leaders before {', '.join(stopped)} had ended"))

    def _note_unused_nodes(self) -> None:
        hosts, nodes = len(set(self._hosts.values())), self._launch.cell.job.nodes.min
        if not self.reporter.has_run:
            self._threads.emit(Notice("muster saw no pod of the job"))
        elif hosts < min(nodes, len(self._hosts)):
            self._threads.emit(Notice(f"the job's pods ran on only {hosts} of the {nodes} nodes that it asked for"))

    def _report(self, report: Waiting | Fault) -> None:
        if isinstance(report, Fault):
            self.reporter.fail(report)
        else:
            self._threads.emit_once(report)

    def _lasted(self, what: Hashable) -> float:
        """Returns the seconds since this was first asked about."""
        now = self._clock()
        return now - self._timers.setdefault(what, now)


def _identity(job: Object) -> tuple[tuple[str, str], str]:
    return kind_key(job), name_of(job)


def _is_suspended(job: Object) -> bool:
    return bool(fields.get(job, "spec.suspend") or fields.get(job, "spec.runPolicy.suspend"))


def _phase(pod: Object) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))
