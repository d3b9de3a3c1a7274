"""Clusters that the user seems to have, and where muster came from. Only files are read; no cluster is asked."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class Found:
    """The keys of a cluster and of a node type on it. `todo` is what a workflow still needs to reach it."""

    origin: str
    cluster: Mapping[str, Any]
    node_type: Mapping[str, Any]
    todo: str


def _load(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        return None


def _get(document: Any, key: str, kind: type) -> Any:
    value = document.get(key) if isinstance(document, dict) else None
    return value if isinstance(value, kind) else kind()


def from_eksctl(file: str, text: str) -> Found | None:
    document = _load(text)
    name, region = (_get(_get(document, "metadata", dict), key, str) for key in ("name", "region"))
    if not (name and region):
        return None
    groups = [*_get(document, "managedNodeGroups", list), *_get(document, "nodeGroups", list)]
    group: Any = max(groups, key=lambda each: (_gpus(_machines(each)[0]), _machines(each) != ["m5.large"]), default={})
    machines = _machines(group)
    node_type = {"machine": machines, "gpus": _gpus(machines[0]), "spot": _get(group, "spot", bool)}
    return Found(
        origin=file,
        cluster={"provider": "eks", "name": name, "region": region},
        node_type={key: value for key, value in node_type.items() if value},
        todo="role: arn:aws:iam::ACCOUNT:role/NAME",
    )


def _machines(group: Any) -> list[str]:
    mixed = _get(_get(group, "instancesDistribution", dict), "instanceTypes", list)
    listed = [_get(group, "instanceType", str), *_get(group, "instanceTypes", list), *mixed]
    return [each for each in listed if isinstance(each, str) and "." in each] or ["m5.large"]


def _gpus(machine: str) -> int:
    """Every G and P instance has at least one. The file asks the user to check the number."""
    return int(re.match(r"[gp]r?\d", machine) is not None)


def from_kubeconfig() -> Found | None:
    """The current context. Of several files, the first to say something wins, as with kubectl."""
    paths = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    documents = []
    for path in filter(None, paths.split(os.pathsep)):
        try:
            documents.append(_load(Path(path).read_text(encoding="utf-8", errors="replace")))
        except OSError:
            continue
    current = next(filter(None, (_get(each, "current-context", str) for each in documents)), None)
    contexts = (context for each in documents for context in _get(each, "contexts", list))
    context = next((each for each in contexts if _get(each, "name", str) == current), None)
    if context is None:
        return None
    namespace = _get(_get(context, "context", dict), "namespace", str) or "default"
    cluster = {"provider": "kubernetes", "context": current, "namespace": namespace}
    return Found("the current kube context", cluster, {}, todo="kubeconfig-secret: KUBECONFIG_DATA")


def action_home() -> str | None:
    """OWNER/REPO@COMMIT, if muster was installed from a repository on GitHub."""
    try:
        origin = json.loads(metadata.distribution("muster-ci").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        return None
    commit = _get(_get(origin, "vcs_info", dict), "commit_id", str)
    home = re.fullmatch(r"\w+://(?:[^/@]*@)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?", _get(origin, "url", str))
    return f"{home[1]}@{commit}" if home and commit else None
