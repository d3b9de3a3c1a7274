"""Checks the parts of a manifest that muster reads or changes. The rest is for the API server to judge."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from muster.jobfiles import fields

# {path: an example of its value}. The value must be of the example's type, and so must a list's items.
Examples = Mapping[str, Any]

POD: Examples = {
    "affinity": {"nodeAffinity": {}},
    "nodeSelector": {"pool": "a"},
    "tolerations": [{"key": "a"}],
    "volumes": [{"name": "a"}],
}
TEMPLATE: Examples = {"metadata": {"labels": {}}, "metadata.labels": {"app": "a"}}
CONTAINER: Examples = {
    "command": ["python", "train.py"],
    "args": ["--epochs", "3"],
    "env": [{"name": "A", "value": "b"}],
    "env.*.name": "A",
    "env.*.valueFrom.fieldRef.fieldPath": "metadata.name",
    "env.*.valueFrom.configMapKeyRef.name": "settings",
    "env.*.valueFrom.configMapKeyRef.key": "a",
    "envFrom": [{"configMapRef": {}}],
    "envFrom.*.configMapRef.name": "settings",
    "envFrom.*.prefix": "A_",
    "ports": [{"containerPort": 80}],
    "volumeMounts": [{"name": "a", "mountPath": "/a"}],
}


def require(holder: Any, examples: Examples, of: str = "") -> None:
    """Raises ValueError. What is missing or null passes."""
    for path, example in examples.items():
        for _, value in fields.find(holder, path):
            fits = isinstance(value, type(example))
            if not fits or (isinstance(example, list) and not all(isinstance(v, type(example[0])) for v in value)):
                what = "a mapping" if isinstance(example, dict) else "a list" if isinstance(example, list) else "text"
                raise ValueError(f"`{path}`{of and f' of {of}'} must be {what} like {example!r}")


def drop_nulls(*mappings: Any) -> None:
    """A template engine leaves `volumes:` with nothing after it, which to the server is the same as no key."""
    for mapping in mappings:
        for key in [key for key in mapping if mapping[key] is None] if isinstance(mapping, dict) else ():
            del mapping[key]
