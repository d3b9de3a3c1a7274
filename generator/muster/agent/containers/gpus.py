"""Lists the GPUs of this machine that its user may hand to containers."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

NVIDIA, AMD = "nvidia", "amd"
SELECTORS = ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass(frozen=True)
class Gpu:
    """One GPU. `device` is NVIDIA's index for it, or the path of AMD's render node."""

    vendor: str
    device: str
    uuid: str = ""


def visible_gpus(env: Mapping[str, str], topology: Path = _AMD_TOPOLOGY) -> list[Gpu]:
    """Returns the GPUs that a program would get with these variables, in its order. They are all of one vendor."""
    nvidia, amd = _nvidia_gpus(env), _amd_gpus(topology)
    # With "void", whatever gave this process its GPUs has already left the others out.
    if env.get("NVIDIA_VISIBLE_DEVICES") not in ("all", "void"):
        nvidia = _selected(nvidia, env.get("NVIDIA_VISIBLE_DEVICES"))
    nvidia = _selected(nvidia, env.get("CUDA_VISIBLE_DEVICES"))
    amd = _selected(amd, env.get("ROCR_VISIBLE_DEVICES"))
    amd = _selected(amd, env.get("HIP_VISIBLE_DEVICES", env.get("CUDA_VISIBLE_DEVICES")))
    return max(nvidia, amd, key=len)


def _nvidia_gpus(env: Mapping[str, str]) -> list[Gpu]:
    try:
        command = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        listing = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [Gpu(NVIDIA, index, uuid) for index, uuid in re.findall(r"^(\d+), (GPU-\S+)$", listing, re.MULTILINE)]


def _amd_gpus(topology: Path) -> list[Gpu]:
    gpus = []
    for path in sorted(topology.glob("[0-9]*/properties"), key=lambda each: int(each.parent.name)):
        with contextlib.suppress(OSError):  # a GPU that this user may not use cannot be read
            values = dict(re.findall(r"^(\w+) (\d+)$", path.read_text(), re.MULTILINE))
            if minor := int(values.get("drm_render_minor", 0)):  # a processor has none
                gpus.append(Gpu(AMD, f"/dev/dri/renderD{minor}", f"GPU-{int(values.get('unique_id', 0)):016x}"))
    return gpus


def _selected(gpus: list[Gpu], selector: str | None) -> list[Gpu]:
    """Reads a list of indexes and UUIDs as the drivers do: up to the first entry that names no further GPU."""
    if selector is None or not gpus:
        return gpus
    chosen: list[Gpu] = []
    for word in (each.strip() for each in selector.split(",")):
        if word.startswith("MIG-") and gpus[0].vendor == NVIDIA:
            named = [Gpu(NVIDIA, word, word)]
        elif word.isdecimal():
            named = gpus[int(word) : int(word) + 1]
        else:
            named = [gpu for gpu in gpus if word.startswith("GPU-") and gpu.uuid.startswith(word)]
        if len(named) != 1 or named[0] in chosen:
            break
        chosen += named
    return chosen


def amd_devices(gpus: Sequence[Gpu]) -> list[str]:
    """Returns the device files that a container needs for those of these GPUs that are AMD's."""
    render_nodes = [gpu.device for gpu in gpus if gpu.vendor == AMD]
    return ["/dev/kfd", *render_nodes] if render_nodes else []


def groups_of(devices: Sequence[str]) -> list[int]:
    """Returns the groups that own these files, by number, since an image may give their names to others."""
    return sorted({os.stat(each).st_gid for each in devices if os.path.exists(each)} - {0})
