"""Azure Kubernetes Service: an agent pool for each pool."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.config.model import ClusterConfig
from muster.providers.cloud import azure, keys
from muster.providers.info import ProviderInfo

if TYPE_CHECKING:
    from muster.providers.protocol import Provider


def _open(cluster: ClusterConfig) -> Provider:
    from muster.providers.aks.provider import open_aks

    return open_aks(cluster)


INFO = ProviderInfo(
    description="Azure Kubernetes Service, with an agent pool for each pool.",
    open=_open,
    login=azure.login,
    cluster_keys={
        "name": keys.NAME,
        **azure.CLUSTER_KEYS,
        "ephemeral": keys.ephemeral({"location": keys.text("The region, as in eastus.")}, "location"),
    },
    required_keys=azure.REQUIRED_KEYS,
    node_type_keys={**keys.NODE_TYPE_KEYS, **keys.DEVICE_PLUGIN},
    makes_pools=True,
    extra="azure",
)
