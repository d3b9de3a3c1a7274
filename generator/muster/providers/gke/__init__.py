"""Google Kubernetes Engine: a node pool for each pool."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.config.model import ClusterConfig
from muster.providers.cloud import keys, logins
from muster.providers.info import ProviderInfo

if TYPE_CHECKING:
    from muster.providers.protocol import Provider


def _open(cluster: ClusterConfig) -> Provider:
    from muster.providers.gke.provider import open_gke

    return open_gke(cluster)


INFO = ProviderInfo(
    description="Google Kubernetes Engine (Standard), with a node pool for each pool.",
    open=_open,
    login=lambda cluster: logins.login(cluster, "workload-identity-provider"),
    cluster_keys={
        "name": keys.NAME,
        "project": keys.text("The project's id."),
        "location": keys.text("The cluster's zone or region."),
        "workload-identity-provider": keys.text(
            "For OIDC: projects/NUMBER/locations/global/workloadIdentityPools/POOL/providers/PROVIDER."
        ),
        "service-account": keys.text("The email address of the service account to act as after OIDC."),
        "credentials": keys.credentials({"GOOGLE_CREDENTIALS": "a service account's key, as JSON"}),
        "ephemeral": keys.ephemeral(
            {
                "network": keys.text("The VPC network. By default the project's default network."),
                "subnetwork": keys.text("The subnetwork."),
                "node-service-account": keys.text("The nodes' service account. By default Compute Engine's."),
            }
        ),
    },
    required_keys=("project", "location"),
    node_type_keys={
        **keys.NODE_TYPE_KEYS,
        "accelerator": keys.text("The GPU to attach, as in nvidia-tesla-t4. Known for A2, A3, A4, G2 and G4 machines."),
        "node-service-account": keys.text("The nodes' service account. By default that of a pool that is there."),
    },
    makes_pools=True,
    extra="gcp",
)
