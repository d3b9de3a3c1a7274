"""Says which nodes of a Kubernetes cluster a job's pods may run on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from muster.config.kubernetes_keys import NVIDIA_GPU
from muster.model.backend import Placement
from muster.model.config import NodeType


@dataclass(frozen=True)
class PodPlacement(Placement):
    """The labels, taints and GPUs of a job's nodes.

    If they are `arriving`, they may not be there yet. If they are `disposable`, only this lane has them, and their
    disks go with it.
    """

    selector: Mapping[str, str] = field(default_factory=dict)
    tolerations: tuple[Mapping[str, Any], ...] = ()
    gpus: int = 0
    gpu_resource: str = NVIDIA_GPU
    arriving: bool = False
    disposable: bool = False


def as_pod_placement(placement: Placement) -> PodPlacement:
    """Returns, with its own type, a placement that shared code has handed back."""
    assert isinstance(placement, PodPlacement)
    return placement


def existing_nodes(node_type: NodeType) -> PodPlacement:
    """Returns the placement that the node type's own keys describe."""
    options = node_type.options
    # Until a cell is planned, the whole selector may be a placeholder.
    selector = options["selector"] if isinstance(options.get("selector"), dict) else {}
    tolerations, arriving = tuple(options.get("tolerations", ())), options.get("autoscaled") is True
    return PodPlacement(selector, tolerations, node_type.gpus, gpu_resource(node_type), arriving)


def gpu_resource(node_type: NodeType) -> str:
    """Returns the name under which the node type's GPUs are requested."""
    return str(node_type.options.get("gpu-resource", NVIDIA_GPU))
