"""Reads attach files: the old form with its instance types, today's compute files, and InstanceType manifests."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from muster.errors import BadInput, Place, Problem
from muster.providers.azureml.instance_types import DEFAULT_NAME, InstanceType, legal_name, normalise

_USED_KEYS = ("name", "namespace", "resource_id", "description", "identity", "default_instance_type", "instance_types")
_IGNORED_KEYS = ("$schema", "type", "id", "location", "tags", "provisioning_state", "created_on")


@dataclass
class AttachFiles:
    """What the files say together. `amlcompute` is a file that describes an AmlCompute cluster instead."""

    name: str | None = None
    namespace: str | None = None
    resource_id: str | None = None
    description: str | None = None
    identity: Mapping[str, Any] | None = None
    instance_types: dict[str, InstanceType] = field(default_factory=dict)
    default: InstanceType | None = None
    amlcompute: Path | None = None


def read_attach_files(root: Path, files: Sequence[str], place: Place | None) -> AttachFiles:
    found = AttachFiles()
    default: tuple[str, Place] | None = None
    for file in files:
        for document in _documents(root, file, place):
            if "kind" in document:
                _read_manifest(document, file, found)
            elif name := _read_compute(document, root, file, found):
                default = name, Place(file, key="default_instance_type")
    if default:
        name, where = default
        if legal_name(name) not in found.instance_types:
            names = ", ".join(found.instance_types) or "none"
            raise BadInput(Problem(f"{name} is not one of the instance types ({names}); name one of them", where))
    found.default = found.instance_types.get(legal_name(default[0]) if default else DEFAULT_NAME)
    return found


def _documents(root: Path, file: str, place: Place | None) -> Iterator[Mapping[str, Any]]:
    try:
        documents = list(yaml.safe_load_all((root / file).read_bytes()))
    except OSError as error:
        message = f"cannot read the attach file {file} ({error.strerror}); its path starts at the repository's root"
        raise BadInput(Problem(message, place)) from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        raise BadInput(Problem(f"not valid YAML: {problem}", Place(file, mark.line + 1 if mark else None))) from error
    for document in documents:
        if isinstance(document, Mapping):
            yield document
        elif document is not None:
            raise _refusal("an attach file is a mapping, with keys such as namespace and instance_types", file)


def _read_manifest(document: Mapping[str, Any], file: str, found: AttachFiles) -> None:
    if document["kind"] not in ("InstanceType", "InstanceTypeList", "List"):
        raise _refusal(f"a {document['kind']} cannot be attached; the kinds are InstanceType(List)", file, "kind")
    items = [document] if document["kind"] == "InstanceType" else document.get("items")
    for item in items if isinstance(items, list) else [None]:
        match item:
            case {"metadata": {"name": name}, **rest}:
                _add(str(name), rest.get("spec"), file, found)
            case _:
                raise _refusal("each InstanceType needs metadata.name", file)


def _read_compute(document: Mapping[str, Any], root: Path, file: str, found: AttachFiles) -> str | None:
    """Returns the name of the default instance type."""
    kind = str(document.get("type", "kubernetes")).lower()
    if kind == "amlcompute":
        found.name, found.amlcompute = document.get("name") and str(document["name"]), root / file
        return None
    if kind != "kubernetes":
        raise _refusal(f"muster sets up compute of type kubernetes or amlcompute, not {kind}", file, "type")
    keys = _snake_case(document)
    nested = keys.pop("properties", None)
    keys |= _snake_case(nested) if isinstance(nested, Mapping) else {}
    if unknown := keys.keys() - {*_USED_KEYS, *_IGNORED_KEYS}:
        raise _refusal(f"unknown key; an attach file has {', '.join(_USED_KEYS)}", file, min(unknown))
    for key in ("name", "namespace", "resource_id", "description"):
        if keys.get(key) is not None:
            setattr(found, key, str(keys[key]))
    if keys.get("identity"):
        found.identity = _identity(keys["identity"], file)
    listed = keys.get("instance_types")
    for name, body in _entries(listed, file):
        _add(name, body, file, found)
    default = keys.get("default_instance_type")
    if listed and not default:
        raise _refusal("with instance_types, name one of them as the default", file, "default_instance_type")
    return str(default) if default else None


def _entries(listed: Any, file: str) -> Iterator[tuple[str, Any]]:
    if isinstance(listed, Mapping):
        yield from ((str(name), body) for name, body in listed.items())
    elif isinstance(listed, list):
        for entry in listed:
            if not isinstance(entry, Mapping) or not entry.get("name"):
                raise _refusal("each entry of the list needs a `name`", file, "instance_types")
            yield str(entry["name"]), entry
    elif listed is not None:
        raise _refusal("must be a list, or a mapping from names to instance types", file, "instance_types")


def _add(name: str, body: Any, file: str, found: AttachFiles) -> None:
    try:
        if body is not None and not isinstance(body, Mapping):
            raise ValueError("must be a mapping with node_selector and resources")
        keys = _snake_case(body or {})
        if unknown := keys.keys() - {"name", "node_selector", "resources"}:
            raise ValueError(f"has the unknown key `{min(unknown)}`; it takes node_selector and resources")
        made = normalise(name, keys.get("node_selector"), keys.get("resources"))
        if made.name in found.instance_types:
            raise ValueError(f"is the second one that is named {made.name} in Kubernetes; rename one")
    except ValueError as error:
        raise _refusal(f"the instance type {name} {error}", file) from error
    found.instance_types[made.name] = made


def _identity(identity: Any, file: str) -> dict[str, Any]:
    try:
        kind = identity["type"].replace("_", "").lower()
        if kind == "systemassigned":
            return {"type": "SystemAssigned"}
        ids = [each["resource_id"] for each in identity["user_assigned_identities"]]
        return {"type": "UserAssigned", "userAssignedIdentities": {each: {} for each in ids}}
    except (KeyError, TypeError, AttributeError) as error:
        message = "give `type: system_assigned`, or `type: user_assigned` and user_assigned_identities[].resource_id"
        raise _refusal(message, file, "identity") from error


def _snake_case(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    return {re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower(): value for key, value in mapping.items()}


def _refusal(message: str, file: str, key: str = "") -> BadInput:
    return BadInput(Problem(message, Place(file, key=key)))
