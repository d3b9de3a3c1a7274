"""Kubernetes documents that are handed to the cluster's own controllers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Manifests:
    documents: tuple[Mapping[str, Any], ...]
