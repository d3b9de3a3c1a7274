"""Keeps a listing current through cut streams, outages and expired versions."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from muster.clients.kube.client import ApiError, Client, Labels, refusal, selector
from muster.clients.kube.resources import Object, Resource
from muster.core.errors import MusterError
from muster.core.threads import Stop

# The server ends each watch after this long, so a stream that is silent for longer is dead.
_WATCH_SECONDS = 15


@dataclass(frozen=True)
class Changed:
    """Carries an object's newest state, or with `deleted` its last."""

    object: Object
    deleted: bool = False


@dataclass(frozen=True)
class Current:
    """Says that all that exists has been reported. It comes after the first listing, and after each Interrupted."""


@dataclass(frozen=True)
class Interrupted:
    """Says that the watch has failed. It goes on trying, whatever the error."""

    error: MusterError


Update = Changed | Current | Interrupted


def watch(
    client: Client, resource: Resource, stop: Stop, labels: Labels | None = None, fields: Labels | None = None
) -> Iterator[Update]:
    """Yields updates until `stop` is set. An object that was deleted during an outage is still reported."""
    known: dict[str, Object] = {}
    version = ""
    failures = 0
    query = {"watch": True, "allowWatchBookmarks": True, "timeoutSeconds": _WATCH_SECONDS}
    selectors = {"labelSelector": selector(labels), "fieldSelector": selector(fields)}
    while not stop.is_set():
        try:
            if not version:
                listed, version = client.snapshot(resource, labels, fields)
                before, known = known, {each["metadata"]["uid"]: each for each in listed}
                yield from (Changed(each, deleted=True) for uid, each in before.items() if uid not in known)
                yield from (Changed(each) for uid, each in known.items() if each != before.get(uid))
                yield Current()
            resumed = {**query, **selectors, "resourceVersion": version}
            for event in _events(client.stream(client.path(resource), resumed, stop=stop, silence=_WATCH_SECONDS + 5)):
                subject, deleted = event["object"], event["type"] == "DELETED"
                version = subject["metadata"]["resourceVersion"]
                if event["type"] == "BOOKMARK":
                    continue
                known[subject["metadata"]["uid"]] = subject
                if deleted:
                    del known[subject["metadata"]["uid"]]
                yield Changed(subject, deleted)
            failures = 0
        except MusterError as error:
            version = ""
            failures += 1
            if not stop.is_set() and not (isinstance(error, ApiError) and error.status == 410):
                yield Interrupted(error)
        stop.back_off(failures)


def _events(chunks: Iterable[bytes]) -> Iterator[Object]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for event in map(json.loads, lines):
            if event["type"] == "ERROR":
                raise refusal(event["object"].get("code", 500), json.dumps(event["object"]).encode())
            yield event
