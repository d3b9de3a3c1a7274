"""Declares the keys with which a node type runs its jobs in containers, on machines that are not Kubernetes nodes."""

from __future__ import annotations

from muster.config.keys import Schema, listing
from muster.core.errors import BadInput, Problem
from muster.model.config import ANY_ENGINE, NodeType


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


def check_container_args(node_type: NodeType) -> None:
    """Raises BadInput for `container-args` that muster cannot give to Docker or podman."""
    if not (arguments := node_type.options.get("container-args")):
        return
    # Imported late, since every command imports this module.
    from muster.agent.containers.arguments import refusals

    if found := list(refusals(arguments, shares_gpus=bool(node_type.gpus))):
        raise BadInput(*(Problem(f"`container-args`: {each}", node_type.place) for each in found))


def engine_of(container: object) -> str | None:
    """Returns the engine that a value of `container` asks for, or None for a job that runs on the machine itself."""
    if isinstance(container, str):
        return container
    return ANY_ENGINE if container else None
