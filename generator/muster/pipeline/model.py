"""A cluster's `prepare` and `teardown` steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from muster.config.durations import parse_duration
from muster.config.model import ClusterConfig

Phase = Literal["prepare", "teardown"]
ACTIONS: dict[Phase, tuple[str, ...]] = {"prepare": ("run", "manifests", "wait"), "teardown": ("run", "delete")}
LONGEST_PAUSE = 60


@dataclass(frozen=True)
class Step:
    name: str
    run: str | None = None
    manifests: Sequence[str] = ()
    wait: Sequence[str] = ()
    delete: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()
    namespace: str | None = None
    outputs: Sequence[str] = ()
    retries: int = 0
    timeout: float = 900

    @property
    def worst_seconds(self) -> float:
        return (1 + self.retries) * self.timeout + self.retries * LONGEST_PAUSE


def steps_of(cluster: ClusterConfig, phase: Phase) -> list[Step]:
    return [_step(keys, f"{phase} {number}") for number, keys in enumerate(cluster.options.get(phase, ()), 1)]


def _step(keys: Mapping[str, Any], position: str) -> Step:
    read: dict[str, Any] = {"name": f"{position}: {keys['name']}" if "name" in keys else position}
    if "timeout" in keys:
        read["timeout"] = parse_duration(keys["timeout"])
    return Step(**{**keys, **read})
