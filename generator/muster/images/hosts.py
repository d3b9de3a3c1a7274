"""Which cloud's registry a host is, and what a workflow must be given to log in to it. Offline."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from muster import providers
from muster.images.model import Registry
from muster.providers.info import Login

GITHUB = "ghcr.io"
GITHUB_TOKEN = "GITHUB_TOKEN"


@dataclass(frozen=True)
class Cloud:
    """`name` is its module in muster.images.clouds. `providers` are those whose clusters' login also opens it."""

    name: str
    pattern: str
    providers: tuple[str, ...]


_CLOUDS = (
    Cloud("ecr", r"\d{12}\.dkr\.ecr(-fips)?\.[a-z0-9-]+\.amazonaws\.com(\.cn)?", ("eks",)),
    Cloud("acr", r"[a-z0-9-]+\.azurecr\.(io|cn|us)", ("aks", "azureml")),
    Cloud("google", r"[a-z0-9-]+-docker\.pkg\.dev|([a-z]+\.)?gcr\.io", ("gke",)),
)


def cloud_of(host: str) -> Cloud | None:
    return next((cloud for cloud in _CLOUDS if re.fullmatch(cloud.pattern, host)), None)


def uses_github_token(registry: Registry) -> bool:
    return registry.host == GITHUB and not registry.credentials


def has_login(registry: Registry) -> bool:
    return bool(registry.credentials or registry.cluster or (registry.host == GITHUB and os.environ.get(GITHUB_TOKEN)))


def workflow_login(registry: Registry) -> Login:
    if registry.cluster:
        return providers.known()[registry.cluster.provider].login(registry.cluster)
    return Login(secrets={name: name for name in registry.credentials.values()})
