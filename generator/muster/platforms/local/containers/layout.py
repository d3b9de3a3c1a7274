"""Works out a job's containers from its cell: their names, their mounts and each one's share of the GPUs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster.agent.containers.arguments import mount_refusal
from muster.agent.containers.engine import SHARED, Container, Mount
from muster.agent.containers.gpus import NVIDIA, SELECTORS, Gpu, visible_gpus
from muster.agent.downloads import MOUNTED_AT
from muster.agent.reasons import Reason
from muster.config.container_keys import host_path_of
from muster.core.errors import BadInput, InfrastructureError, Place, Problem
from muster.model.backend import Launch
from muster.model.plan import Cell
from muster.platforms.local.downloads import holder_of
from muster.platforms.local.jobs import LocalJob

_NVIDIA_TOOLKIT = ("nvidia-ctk", "nvidia-container-runtime-hook")


def container_name(job: str, node: int) -> str:
    return f"{job}-{node}"


def containers_of(launch: Launch, shares: Sequence[Sequence[Gpu]], mounts: Sequence[Mount]) -> list[Container]:
    """Returns a container for each share of the GPUs. Their addresses are known only once the network is there."""
    job, cell = LocalJob(launch.name), launch.cell
    is_shared = cell.job.settings.shared is not None
    return [
        Container(
            name=container_name(job.name, node),
            image=cell.job.workload.main_image() or "",
            folder=str(job.node(node).root),
            labels=dict(launch.tags),
            env={"MUSTER_SHARED": SHARED} if is_shared else {},
            mounts=[*([Mount(str(job.shared), SHARED)] if is_shared else []), *mounts, *_downloads(launch, node)],
            gpus=share,
            arguments=list(cell.node_type.options.get("container-args", ())),
            network=job.name,
        )
        for node, share in enumerate(shares)
    ]


def _downloads(launch: Launch, node: int) -> list[Mount]:
    return [Mount(str(holder_of(launch).downloads(node)), MOUNTED_AT)] if launch.downloads_name else []


@dataclass
class Mounts:
    """The job's `mounts` that can be made here, and a sentence on each of the others."""

    made: list[Mount] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def read_mounts(cell: Cell, *, on_this_machine: bool = True) -> Mounts:
    """Reads the job's `mounts`. Raises BadInput. Unless it is `on_this_machine`, a folder is taken to be there."""
    mounts = Mounts()
    for target, keys in cell.job.settings.options.get("mounts", {}).items():
        if "host-path" not in keys:
            mounts.left_out.append(f"nothing is mounted at {target}: on this machine only `host-path` can be")
            continue
        source = host_path_of(keys)
        why = mount_refusal(source, target)
        if not why and on_this_machine and not os.path.exists(source):
            why = f"this machine has no {source}"
            if cell.rehearsed:
                mounts.left_out.append(f"nothing is mounted at {target}: {why}")
                continue
        if why:
            place = Place(cell.job.file, key="mounts") if cell.job.file else None
            raise BadInput(Problem(f"cannot mount {source} at {target}: {why}", place))
        mounts.made.append(Mount(source, target, bool(keys.get("read-only"))))
    return mounts


def usable_gpus(cell: Cell) -> list[Gpu]:
    """Returns the GPUs that the cell's nodes can share out. Raises InfrastructureError if they are too few."""
    gpus = visible_gpus(os.environ) if cell.gpus else []
    if cell.rehearsed:
        # The nodes warn of what they lack, whereas an engine that cannot hand over a GPU would not start them.
        return [] if lacks_toolkit(gpus) else gpus
    if len(gpus) < (nodes := cell.job.nodes.max) * cell.gpus:
        needs = f"{nodes} node(s) of type {cell.node_type.name} need {nodes * cell.gpus} GPU(s)"
        fix = "Lower `nodes` or `gpus`, or run it on a machine with more"
        raise InfrastructureError(Reason.NO_DEVICES, f"{needs}, and {describe_gpus(gpus)}. {fix}")
    return gpus


def lacks_toolkit(gpus: Sequence[Gpu]) -> bool:
    """Says whether these are NVIDIA's GPUs, and the programs that hand them to a container are missing."""
    return any(gpu.vendor == NVIDIA for gpu in gpus) and not any(map(shutil.which, _NVIDIA_TOOLKIT))


def describe_gpus(gpus: Sequence[Gpu]) -> str:
    chosen = "".join(f", with {name}={os.environ[name]!r}" for name in SELECTORS if name in os.environ)
    count = len(gpus) or "none that nvidia-smi or AMD's driver lists"
    return f"this machine has {count}{chosen}"


def share_out(gpus: Sequence[Gpu], nodes: int, each: int, in_use: Sequence[str] = ()) -> list[list[Gpu]]:
    """Returns each node's GPUs: neighbours, and if possible none whose `device` other jobs have `in_use`.

    Only a rehearsal can have too few. Its nodes then get fewer, and if there is not even one for each, they share.
    """
    each = min(each, max(len(gpus) // nodes, 1)) if gpus else 0
    least_used = sorted(gpus, key=lambda gpu: in_use.count(gpu.device))
    return [[least_used[(node * each + index) % len(gpus)] for index in range(each)] for node in range(nodes)]
