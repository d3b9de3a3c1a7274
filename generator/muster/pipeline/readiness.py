"""The `wait` step."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from muster import console
from muster.agent.reasons import Reason
from muster.kube.client import Client
from muster.kube.resources import JOBS, PODS, Object, Resource, condition, holds
from muster.pipeline.scripts import StepFailed
from muster.steps.retrying import patiently, poll_interval

_RESOURCES = {
    "deployment": Resource("apps/v1", "Deployment", "deployments"),
    "statefulset": Resource("apps/v1", "StatefulSet", "statefulsets"),
    "daemonset": Resource("apps/v1", "DaemonSet", "daemonsets"),
    "job": JOBS,
}


def wait_until_ready(client: Client, targets: Sequence[str], seconds: float) -> None:
    started = time.monotonic()
    while late := patiently(lambda: dict(each for target in targets for each in _not_ready(client, target))):
        elapsed = time.monotonic() - started
        if elapsed > seconds:
            lines = "".join(f"\n  {name}: {_why(client, subject)}" for name, subject in late.items())
            raise StepFailed(Reason.PREPARE, f"not ready in namespace {client.namespace} after {seconds:g} s:{lines}")
        console.phase(f"waiting for {', '.join(late)}")
        time.sleep(poll_interval(elapsed, 2))
    console.phase(None)


def _not_ready(client: Client, target: str) -> Iterator[tuple[str, Object | None]]:
    kind, _, name = target.partition("/")
    resource = _RESOURCES[kind if name else "deployment"]
    found = [each for each in ([client.get(resource, name)] if name else client.list(resource)) if each]
    if not found:
        yield target, None
    for subject in found:
        if resource == JOBS and holds(subject, "Failed"):
            raise StepFailed(Reason.PREPARE, f"{target} failed: {condition(subject, 'Failed').get('message')}")
        if not (holds(subject, "Complete") if resource == JOBS else _rolled_out(subject)):
            yield f"{resource.kind.lower()}/{subject['metadata']['name']}", subject


def _rolled_out(subject: Object) -> bool:
    """`Available` alone would also hold while an earlier run's pods still serve."""
    status = subject.get("status", {})
    if status.get("observedGeneration", 0) < subject["metadata"]["generation"]:
        return False
    if subject["kind"] == "DaemonSet":
        wanted, counts = status["desiredNumberScheduled"], ("updatedNumberScheduled", "numberAvailable")
        return all(status.get(count, 0) == wanted for count in counts)
    replicas = subject["spec"].get("replicas", 1)
    return all(status.get(count, 0) == replicas for count in ("replicas", "updatedReplicas", "availableReplicas"))


def _why(client: Client, subject: Object | None) -> str:
    if subject is None:
        return "there is none"
    for pod in patiently(lambda: client.list(PODS, subject["spec"]["selector"].get("matchLabels"))):
        for container in (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())):
            state = container["state"].get("waiting") or container["state"].get("terminated") or {}
            if state.get("reason") not in (None, "Completed", "PodInitializing"):
                return f"pod {pod['metadata']['name']}: {state['reason']} {state.get('message', '')}".rstrip()
        if message := condition(pod, "PodScheduled").get("message") or condition(pod, "Ready").get("message"):
            return f"pod {pod['metadata']['name']}: {message}"
    return str(condition(subject, "ReplicaFailure").get("message", "its pods are not all ready"))
