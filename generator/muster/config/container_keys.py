"""Declares the keys with which a node type runs its jobs in containers, on machines that are not Kubernetes nodes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from muster.config.keys import Schema, listing
from muster.core.errors import BadInput, Problem
from muster.model.config import ANY_ENGINE, ClusterConfig, NodeType
from muster.model.plan import Cell
from muster.model.registry import known


def container_keys(*engines: str) -> dict[str, Schema]:
    """Returns the keys for a platform that can use these engines."""
    return {
        "container": {
            "enum": [True, False, *engines],
            "default": False,
            "description": "Run each node in a container of the job's `image`. `true` takes the engine that is there.",
        },
        "container-args": listing("More options for the engine's command that starts each container."),
    }


def engines_for(cluster: ClusterConfig, node_type: NodeType, image: str = "") -> list[str]:
    """Returns the engines that a node type's `container` may mean, the first choice first.

    For `true`, an image or an option that only some of the platform's engines can read leaves those.
    """
    if node_type.container != ANY_ENGINE:
        return [node_type.container] if node_type.container else []
    listed = known()[cluster.provider].node_type_keys["container"]["enum"]
    names = [each for each in listed if isinstance(each, str) and each != "singularity"]
    arguments = node_type.options.get("container-args", ())
    if "#" in image or image.endswith((".sqsh", ".squashfs")) or any("-container-" in each[:15] for each in arguments):
        able = ["pyxis"]
    else:
        able = ["apptainer"] if image.startswith("/") or "://" in image else names
    return [each for each in names if each in able] or names


def check_container_args(cluster: ClusterConfig, node_type: NodeType) -> None:
    """Raises BadInput for `container-args` that muster cannot give to the node type's engine."""
    if not (arguments := node_type.options.get("container-args")):
        return
    # Imported late, since every command imports this module.
    from muster.agent.containers.arguments import refusals

    engine = [*engines_for(cluster, node_type), "docker"][0]
    if found := list(refusals(arguments, shares_gpus=bool(node_type.gpus), engine=engine)):
        raise BadInput(*(Problem(f"`container-args`: {each}", node_type.place) for each in found))


def note_on_unused_image(cell: Cell) -> str:
    """Returns a note for a job that has an `image` and runs on the machine itself, and nothing for any other."""
    workload, node_type = cell.job.workload, cell.node_type
    if node_type.container or cell.rehearsed or workload.on_runner or not (image := workload.main_image()):
        return ""
    fix = f"add `container: true` to node type {node_type.name}"
    # A batch script needs its node's own srun.
    return f"the image {image} was not used: the job ran on the machine itself" + (
        f". To run in it, {fix}" if workload.can_be_rehearsed() else ""
    )


def host_path_of(mount: Mapping[str, Any]) -> str:
    """Returns the machine's path that an entry of `mounts` with a `host-path` means."""
    return os.path.normpath(os.path.join(str(mount["host-path"]), str(mount.get("sub-path", "")).lstrip("/")))


def engine_of(container: object) -> str | None:
    """Returns the engine that a value of `container` asks for, or None for a job that runs on the machine itself."""
    if isinstance(container, str):
        return container
    return ANY_ENGINE if container else None
