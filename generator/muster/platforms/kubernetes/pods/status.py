"""Reads a pod's status and events for why it does not start, or how it was lost."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass

from muster.agent.boot import NO_PYTHON
from muster.agent.events import Fault, Waiting
from muster.agent.reasons import Reason
from muster.clients.kube.resources import Object, condition, holds
from muster.platforms.kubernetes.placement import PodPlacement

# Returns seconds, as time.monotonic does.
Clock = Callable[[], float]

# The seconds for which an obstacle may last.
_AT_ONCE, _BRIEFLY, _A_WHILE = 0.0, 8.0, 18.0
# The cluster autoscaler looks every 10 s, and leaves pods with GPUs alone for their first 30 s.
_FOR_AN_AUTOSCALER = 60.0

_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|does not exist|no match for platform", re.I)
_CANNOT_EXECUTE = re.compile(r"executable file .*not found|exec format error|exec: .*no such file", re.I)
_NO_SUCH_VOLUME = re.compile(r"not found|no persistent volumes available|not support|InvalidArgument")
_SCALING_UP = ("TriggeredScaleUp", "Nominated")  # cluster-autoscaler, Karpenter
_SHORTAGE = re.compile("Insufficient|Too many pods|free ports|cannot allocate all claims")
# The scheduler says this where no node would do even if it were empty.
_NO_NODE_WOULD_DO = re.compile(r"preemption: 0/\d+ nodes are available: \d+ Preemption is not helpful[^,]*$")
_NODE_GONE = ("DeletionByTaintManager", "DeletionByPodGC", "NodeLost", "NodeShutdown", "Shutdown", "Terminated")


@dataclass(frozen=True)
class _Obstacle:
    """What keeps a pod from starting. Without `allowed_seconds`, waiting can help: `start-timeout` decides."""

    reason: Reason
    message: str
    allowed_seconds: float | None = None


class StartDiagnosis:
    """Says why pods do not start. Ask every second or so: a Waiting becomes a Fault once waiting has proved useless."""

    def __init__(self, placement: PodPlacement, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._nodes_may_come, self._gpu_resource = placement.arriving, placement.gpu_resource
        self._autoscaler_declined = ""
        self._warnings: dict[str, Object] = {}
        # {pod's uid: {event's uid: the pulls that it says began, or ended if negative}}
        self._pulls: dict[str, dict[str, int]] = {}
        self._refusal = self._claim_news = ""
        self._since: dict[str, tuple[Reason, float]] = {}

    def note(self, event: Object) -> None:
        """Takes the cluster's Events about the job, its pods and its claims."""
        if step := _pull_step(event):
            pulls = self._pulls.setdefault(event["involvedObject"].get("uid", ""), {})
            pulls[event["metadata"]["uid"]] = step * event.get("count", 1)
        elif event.get("reason") in _SCALING_UP:
            self._nodes_may_come = True
        elif event.get("reason") == "NotTriggerScaleUp":
            self._autoscaler_declined = f" The autoscaler says: {event.get('message', '')}"
        elif event.get("reason") == "FailedCreate":
            self._refusal = event.get("message", "")
        elif event["involvedObject"].get("kind") == "PersistentVolumeClaim":
            self._claim_news = f"claim {event['involvedObject'].get('name')}: {event.get('message', '')}"
        elif event.get("type") == "Warning" and event.get("reason") != "FailedScheduling":
            self._warnings[event["involvedObject"].get("uid", "")] = event

    def of_missing_pods(self) -> Waiting | Fault | None:
        """Returns why the controller has not made all the pods, if the server has refused one."""
        if not self._refusal:
            return None
        return self._report("", _Obstacle(refusal_reason(self._refusal), self._refusal, _A_WHILE))

    def of_pod(self, pod: Object) -> Waiting | Fault:
        """Returns what holds up a pod whose containers do not all run yet."""
        uid = pod["metadata"]["uid"]
        if gates := pod["spec"].get("schedulingGates"):
            return Waiting(f"the pods are held back by {', '.join(gate['name'] for gate in gates)}")
        if not pod["spec"].get("nodeName"):
            return self._report(uid, self._unscheduled(pod))
        obstacles = filter(None, map(_of_container, container_statuses(pod)))
        # A pull comes after the mounts and the sandbox, so earlier warnings about those no longer hold.
        warning = {} if uid in self._pulls else self._warnings.get(uid, {})
        report = self._report(uid, next(obstacles, None) or _of_warning(warning))
        # The status shows the last failure for as long as the next try lasts, which may be minutes and succeed.
        if report.reason is Reason.IMAGE_PULL and sum(self._pulls.get(uid, {}).values()) > 0:
            return Waiting(report.message, report.reason)
        return report

    def _unscheduled(self, pod: Object) -> _Obstacle:
        message = condition(pod, "PodScheduled").get("message", "")
        if not message:
            return _Obstacle(Reason.START_TIMEOUT, "waiting for the scheduler")
        words = message.partition(" preemption:")[0].removesuffix(" no new claims to deallocate,")
        if re.search(r'persistentvolumeclaim ".*" not found', message):
            return _Obstacle(Reason.POD_CONFIG, words, _BRIEFLY)
        if "unbound immediate PersistentVolumeClaims" in message:
            hopeless = _NO_SUCH_VOLUME.search(self._claim_news)
            return _Obstacle(Reason.POD_CONFIG, self._claim_news or words, _A_WHILE if hopeless else None)
        busy = _SHORTAGE.search(words) and not _NO_NODE_WOULD_DO.search(message)
        if "anti-affinity" in message and not busy:
            words += " Each of a job's pods needs a node of its own; `pod: {spec: {affinity: null}}` lets them share."
        words += self._autoscaler_declined
        preempting = pod.get("status", {}).get("nominatedNodeName")
        # Another scheduler's words do not tell a full queue from a pod that can never run.
        is_foreign = pod["spec"].get("schedulerName", "default-scheduler") != "default-scheduler"
        if busy or preempting or is_foreign or self._nodes_may_come:
            return _Obstacle(Reason.UNSCHEDULABLE, words)
        if self._autoscaler_declined:
            return _Obstacle(Reason.UNSCHEDULABLE, words, _A_WHILE)
        words += " If an autoscaler adds such nodes, give the node type `autoscaled: true`."
        limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"].get("containers", ()))
        has_gpus = any(self._gpu_resource in each for each in limits)
        return _Obstacle(Reason.UNSCHEDULABLE, words, _FOR_AN_AUTOSCALER if has_gpus else _A_WHILE)

    def _report(self, subject: str, obstacle: _Obstacle) -> Waiting | Fault:
        now = self._clock()
        reason, since = self._since.get(subject, (None, now))
        if reason != obstacle.reason or obstacle.allowed_seconds is None:
            since = now
        self._since[subject] = obstacle.reason, since
        if obstacle.allowed_seconds is not None and now - since >= obstacle.allowed_seconds:
            return Fault(obstacle.reason, obstacle.message)
        return Waiting(obstacle.message, obstacle.reason)


def refusal_reason(message: str) -> Reason:
    return Reason.QUOTA if "quota" in message else Reason.POD_REFUSED


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def container_state(pod: Object, container: str) -> Object:
    """Returns {"waiting" or "running" or "terminated": details}, or {} if the container has no status yet."""
    return next((each.get("state", {}) for each in container_statuses(pod) if each["name"] == container), {})


def disruption(pod: Object, *, deleted: bool = False) -> Fault | None:
    """Returns a Fault if the cluster has taken the pod away. For a node that went silent, see `on_silent_node`."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    if status.get("reason") or holds(pod, "DisruptionTarget"):
        cause = status if status.get("reason") else condition(pod, "DisruptionTarget")
        words = f"pod {name} on {pod['spec'].get('nodeName')}: {cause['reason']}: {cause.get('message', '')}"
        if cause["reason"] == "DeadlineExceeded":
            return Fault(Reason.TIMEOUT, words, gone=True)
        node_gone = cause["reason"] in _NODE_GONE or "node shutdown" in words
        return Fault(Reason.NODE_LOST if node_gone else Reason.EVICTED, words, gone=True)
    if deleted or "deletionTimestamp" in pod["metadata"]:
        return Fault(Reason.EVICTED, f"pod {name} was deleted while the job ran", gone=True)
    return None


def abnormal_end(pod: Object, container: str) -> Fault | None:
    """Returns a Fault if the container ended for a reason other than its program's own exit."""
    ended = container_state(pod, container).get("terminated", {})
    declared = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    spec: Object = next((each for each in declared if each["name"] == container), {})
    name, message = pod["metadata"]["name"], ended.get("message", "").strip()
    if ended.get("reason") == "OOMKilled":
        limit = spec.get("resources", {}).get("limits", {}).get("memory")
        allowed = f"its limit is {limit}, which /dev/shm counts towards" if limit else "its node had none left"
        return Fault(Reason.OUT_OF_MEMORY, f"pod {name} ran out of memory (OOMKilled): {allowed}", gone=True)
    runtime_restarted = ended.get("reason") == "Unknown" and ended.get("exitCode") == 255
    if ended.get("reason") == "ContainerStatusUnknown" or runtime_restarted:
        return Fault(Reason.NODE_LOST, f"pod {name} did not outlive a restart of its node. {message}", gone=True)
    if NO_PYTHON in message:
        return Fault(
            Reason.IMAGE_UNFIT, f"the image {spec.get('image')} has no Python 3.9 or later on its PATH", gone=True
        )
    if ended.get("reason") in ("StartError", "ContainerCannotRun") or message.endswith("exec format error"):
        cannot_start = _cannot_start(spec.get("image", ""), message)
        return Fault(cannot_start.reason, cannot_start.message, gone=True)
    return None


def _pull_step(event: Object) -> int:
    """Returns 1 for an event that says that a pull began, -1 for one that says that it ended, and otherwise 0."""
    if event.get("reason") == "Pulling":
        return 1
    return -1 if event.get("message", "").startswith(("Failed to pull image", "Successfully pulled image")) else 0


def _of_container(status: Object) -> _Obstacle | None:
    waiting = status.get("state", {}).get("waiting", {})
    reason, image = waiting.get("reason"), status.get("image", "")
    message = waiting.get("message") or f"{reason}: {image}"
    if reason in ("InvalidImageName", "ErrImageNeverPull"):
        return _Obstacle(Reason.IMAGE_PULL, message, _AT_ONCE)
    if reason in ("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable"):
        return _Obstacle(Reason.IMAGE_PULL, message, _AT_ONCE if _NO_SUCH_IMAGE.search(message) else _A_WHILE)
    if reason == "CreateContainerConfigError":
        return _Obstacle(Reason.POD_CONFIG, message, _BRIEFLY)
    if reason in ("CreateContainerError", "RunContainerError"):
        return _cannot_start(image, message)
    return None


def _cannot_start(image: str, message: str) -> _Obstacle:
    if _CANNOT_EXECUTE.search(message):
        needs = "it needs `sh`, and must be built for the node's processor"
        return _Obstacle(Reason.IMAGE_UNFIT, f"the image {image} cannot run the job ({needs}): {message}", _AT_ONCE)
    return _Obstacle(Reason.POD_CONFIG, message, _A_WHILE)


def _of_warning(event: Object) -> _Obstacle:
    message = event.get("message", "")
    if event.get("reason") == "FailedMount" and re.search(r'" not found|non-existent|type check failed', message):
        return _Obstacle(Reason.POD_CONFIG, message, _BRIEFLY)
    if event.get("reason") in ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
        return _Obstacle(Reason.POD_CONFIG, message)
    return _Obstacle(Reason.START_TIMEOUT, "pulling the image and starting the containers")


def on_silent_node(pod: Object) -> bool:
    """Returns whether the pod's node has stopped reporting.

    The control plane then marks its pods not ready, and leaves their containers ready.
    """
    if pod.get("status", {}).get("phase") == "Unknown":
        return True
    gates_open = all(holds(pod, gate["conditionType"]) for gate in pod["spec"].get("readinessGates", ()))
    return gates_open and holds(pod, "ContainersReady") and condition(pod, "Ready").get("status") == "False"
