"""What owns the Secrets that a run keeps in a cluster.

It is a headless Service that selects nothing. That costs nothing, and every layer of cleanup finds Services by their
tags, so the Secrets go with it and nobody needs the right to list them.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping

from muster.kube.resources import Object
from muster.ownership import Tags


def anchor(name: str, tags: Tags, annotations: Mapping[str, str] | None = None) -> Object:
    metadata = {"name": name, "labels": dict(tags), "annotations": dict(annotations or {})}
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None"}}


def secret_of(owner: Object, name: str, data: Mapping[str, bytes], kind: str = "Opaque") -> Object:
    """`owner` is an anchor as the server returned it."""
    own = owner["metadata"]
    reference = {"apiVersion": "v1", "kind": "Service", "name": own["name"], "uid": own["uid"]}
    metadata = {"name": name, "namespace": own["namespace"], "labels": own["labels"], "ownerReferences": [reference]}
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    return {"apiVersion": "v1", "kind": "Secret", "type": kind, "metadata": metadata, "data": encoded}
