"""The state of a job's objects, as text for a person who has to find out what went wrong."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress

from muster.errors import MusterError
from muster.kube.client import Client
from muster.kube.resources import EVENTS, JOBS, NODES, PODS, Object
from muster.ownership import JOB

_MOST_PODS = 16


def describe(client: Client, job: str, others: Sequence[Object] = ()) -> dict[str, str]:
    """{file name: text} on all that is labelled with this job's name. `others` are further objects of the job."""
    try:
        pods = client.list(PODS, {JOB: job})
        jobs = [*client.list(JOBS, {JOB: job}), *others]
    except MusterError as error:
        return {"cluster.txt": f"{error}\n"}
    names = {each["metadata"]["name"] for each in (*pods, *jobs)}
    hosts = sorted({pod["spec"].get("nodeName") for pod in pods} - {None})[:_MOST_PODS]
    sections: dict[str, Callable[[], str]] = {
        "job.json": lambda: _dump(jobs),
        "pods.json": lambda: _dump(pods),
        "events.txt": lambda: _events(client, job, names | set(hosts)),
        "nodes.json": lambda: _dump([node for host in hosts if (node := client.get(NODES, host))]),
    }
    files = {}
    for name, section in sections.items():
        with suppress(MusterError):  # a Role cannot read nodes
            files[name] = section()
    return files


def log_tail(client: Client, pod: str, container: str) -> str:
    try:
        chunks = client.stream(client.path(PODS, pod, "log"), {"container": container, "tailLines": 40}, silence=5)
        return b"".join(chunks)[-8000:].decode(errors="replace")
    except MusterError:
        return ""


def _dump(objects: Sequence[Object]) -> str:
    for each in objects:
        each["metadata"].pop("managedFields", None)
        each.get("status", {}).pop("images", None)
    return json.dumps(objects, indent=2) + "\n"


def _events(client: Client, job: str, names: set[str]) -> str:
    lines = []
    for event in client.list(EVENTS):
        subject = event["involvedObject"]
        if subject.get("name") in names or subject.get("name", "").startswith(job):
            when = event.get("lastTimestamp") or event.get("eventTime") or ""
            what = f"{event.get('type')} {event.get('reason')}: {event.get('message', '')}"
            lines.append(f"{when} {subject.get('kind')}/{subject['name']} {what}\n")
    return "".join(sorted(lines))
