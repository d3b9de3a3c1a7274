"""Tells a node which container a cell wants, and keeps the registry logins for that on the runner."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.agent.containers.logins import read_object
from muster.config.container_keys import engines_for, host_path_of
from muster.core import ownership
from muster.core.files import private_folder, write_privately
from muster.core.ownership import Tags
from muster.model.images import RegistryLogin
from muster.model.plan import Cell
from muster.model.provider import Owned


def container_order(cell: Cell) -> dict[str, Any]:
    """Returns what agent/containers/starter.py reads. It holds logins, and so travels only on a command's input."""
    auths = read_object(_file(cell.registry_logins)).get("auths", {}) if cell.registry_logins else {}
    return {**wanted_container(cell), "auths": auths}


def wanted_container(cell: Cell) -> dict[str, Any]:
    image, mounts = cell.job.workload.main_image() or "", cell.job.settings.options.get("mounts", {})
    return {
        "engines": engines_for(cell.cluster, cell.node_type, image),
        "image": image,
        "arguments": list(cell.node_type.options.get("container-args", ())),
        "gpus": bool(cell.gpus),
        "mounts": [
            {"source": host_path_of(keys), "target": target, "read_only": bool(keys.get("read-only"))}
            for target, keys in mounts.items()
        ],
    }


def store_logins(name: str, tags: Tags, logins: Sequence[RegistryLogin]) -> None:
    """Keeps them in a private file, since another process may be the one that brings the job to its nodes."""
    auths = {host: auth for login in logins for host, auth in login.auths().items()}
    write_privately(_file(name), json.dumps({"name": name, "tags": dict(tags), "auths": auths}))


def stored_logins(tags: Tags) -> list[Owned]:
    """Returns those that have these tags. Each one's handle is its file."""
    stored = ((path, read_object(path)) for path in private_folder().glob(_file("*").name))
    return [
        Owned("registry login", each["name"], each["tags"], handle=path)
        for path, each in stored
        if each and ownership.matches(each["tags"], tags)
    ]


def _file(name: str) -> Path:
    return private_folder() / f"logins-{name}.json"
