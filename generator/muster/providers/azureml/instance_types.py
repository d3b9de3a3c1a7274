"""Instance types as people wrote them over the years, turned into what today's extension accepts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from muster.ownership import slug

API_VERSION = "amlarc.azureml.com/v1alpha1"
KIND = "InstanceType"
# The extension gives the instance type of this name to jobs that ask for none.
DEFAULT_NAME = "defaultinstancetype"
GPU = "nvidia.com/gpu"
_DEFAULT_AMOUNTS = {"cpu": "1", "memory": "4Gi"}
_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)(m|k|[MGTPE]|[KMGTPE]i)?")
_SCALES = {None: 1.0, "m": 1e-3, "k": 1e3}
_SCALES |= {letter: 1000.0**power for power, letter in enumerate("MGTPE", 2)}
_SCALES |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)}


@dataclass(frozen=True)
class InstanceType:
    name: str
    selector: Mapping[str, str] = field(default_factory=dict)
    requests: Mapping[str, str] = field(default_factory=lambda: dict(_DEFAULT_AMOUNTS))
    limits: Mapping[str, str | int] = field(default_factory=lambda: dict(_DEFAULT_AMOUNTS))

    def as_default(self) -> InstanceType:
        return replace(self, name=DEFAULT_NAME)

    def spec(self) -> dict[str, Any]:
        selector = {"nodeSelector": dict(self.selector)} if self.selector else {}
        return {**selector, "resources": {"requests": dict(self.requests), "limits": dict(self.limits)}}

    def manifest(self, labels: Mapping[str, str]) -> dict[str, Any]:
        metadata = {"name": self.name, "labels": dict(labels)}
        return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": self.spec()}


def legal_name(name: str) -> str:
    """`gpu_instance` is no name for a Kubernetes object; `gpu-instance` is."""
    return name if re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name) else slug(name)


def normalise(name: str, selector: Any, resources: Any) -> InstanceType:
    """Raises ValueError, with words that follow the instance type's name."""
    if not 0 < len(legal_name(name)) <= 63:
        raise ValueError("needs a name of 1 to 63 letters, digits and hyphens")
    sections = _present(resources, "resources")
    if unknown := sections.keys() - {"requests", "limits"}:
        raise ValueError(f"has `{min(unknown)}` under resources, which holds only `requests` and `limits`")
    asked, capped = (_present(sections.get(key), f"resources.{key}") for key in ("requests", "limits"))
    requests: dict[str, str] = {}
    limits: dict[str, str | int] = {}
    for key, default in _DEFAULT_AMOUNTS.items():
        request = requests[key] = str(asked.get(key, capped.get(key, default)))
        limit = limits[key] = str(capped.get(key, request))
        if _amount(key, request) > _amount(key, limit):
            raise ValueError(f"requests more {key} ({request}) than its limit ({limit})")
    # Devices are whole, and the extension takes them under limits only.
    for key, count in (asked | capped).items():
        if key in _DEFAULT_AMOUNTS:
            continue
        if "/" not in key:
            raise ValueError(f"has the resource `{key}`; use cpu, memory or a device such as {GPU}")
        if not str(count).isdecimal():
            raise ValueError(f"has {count!r} for {key}, which must be a whole number")
        if int(count):
            limits[key] = int(count)
    labels = {key: _label(value) for key, value in _present(selector, "node_selector").items()}
    return InstanceType(legal_name(name), labels, requests, limits)


def _present(mapping: Any, what: str) -> dict[str, Any]:
    if mapping is not None and not isinstance(mapping, Mapping):
        raise ValueError(f"has {mapping!r} as its {what}, which must be a mapping")
    return {str(key): value for key, value in (mapping or {}).items() if value is not None}


def _amount(key: str, text: str) -> float:
    match = _QUANTITY.fullmatch(text)
    if not match or not float(match[1]):
        raise ValueError(f"has {text!r} for {key}; give an amount above zero, such as {_DEFAULT_AMOUNTS[key]}")
    return float(match[1]) * _SCALES[match[2]]


def _label(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
