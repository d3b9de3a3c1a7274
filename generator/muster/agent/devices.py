"""Asks a node's GPU driver what the ranks will get, and describes a shortage."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from .events import DevicesSeen
from .process import Process
from .scripts import script
from .threads import background

_MOUNTED_DRIVER = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "PATH": "/usr/local/nvidia/bin"}
GPU_ADVICE = (
    "Check the node's driver. On Kubernetes, the usual cures are `pod: {runtimeClassName: nvidia}`, and a device plugin"
)
_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Without persistence mode, a driver takes several seconds for each GPU.
_SECONDS_TO_ANSWER = 120


def with_mounted_driver(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` with the driver that GKE mounts into a pod on its paths, which only CUDA's own images have."""
    extended = dict(env)
    for variable, folder in _MOUNTED_DRIVER.items():
        present = env.get(variable, "")
        if os.path.isdir(folder) and folder not in present.split(os.pathsep):
            # Last, so that an image's compatibility libraries still win.
            extended[variable] = f"{present}{os.pathsep}{folder}" if present else folder
    return extended


def ask_driver(node: int, needed: int, env: Mapping[str, str], scratch: Path) -> DevicesSeen:
    """Asks the driver how many GPUs the ranks will see.

    It does so in a process of its own, which has the ranks' environment and which a broken driver may crash or hang.
    """
    report = scratch / "devices.json"
    process = Process([sys.executable, "-I", "-S", script("ask_driver"), str(report)], env, scratch, lambda _: None)
    waiting = background(process.wait)
    waiting.join(_SECONDS_TO_ANSWER)
    if waiting.is_alive():
        return DevicesSeen(node, needed, 0, f"the driver did not answer within {_SECONDS_TO_ANSWER} s")
    if code := process.wait():
        process.drain(1)
        last_line = "".join(process.tail().strip().splitlines()[-1:])
        return DevicesSeen(node, needed, 0, f"asking the driver ended with exit code {code} {last_line}".strip())
    count, answer = json.loads(report.read_text())
    chosen = "".join(f", with {name}={env[name]!r}" for name in _SELECTORS if name in env and count < needed)
    return DevicesSeen(node, needed, count, answer + chosen)


def advice(env: Mapping[str, str]) -> str:
    """Returns what to do about too few GPUs on the node that has these variables."""
    if "KUBERNETES_SERVICE_HOST" in env:
        return GPU_ADVICE
    return "Check with nvidia-smi or rocm-smi that the node's driver works, and that it has the node type's `gpus`"


def shortage(seen: DevicesSeen, needed: int) -> str:
    return f"node {seen.node} has {seen.count} of {needed} GPU(s): {seen.answer}"
