"""Amazon EKS: a managed node group for each pool."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.config.model import ClusterConfig
from muster.providers.cloud import keys, logins
from muster.providers.info import ProviderInfo

if TYPE_CHECKING:
    from muster.providers.protocol import Provider


def _open(cluster: ClusterConfig) -> Provider:
    from muster.providers.eks.provider import open_eks

    return open_eks(cluster)


INFO = ProviderInfo(
    description="Amazon EKS, with a managed node group for each pool.",
    open=_open,
    login=lambda cluster: logins.login(cluster, "role"),
    cluster_keys={
        "name": keys.NAME,
        "region": keys.text("The cluster's region, as in us-east-2."),
        "role": keys.text("The ARN of the IAM role that workflows assume, through OIDC or with `credentials`."),
        "credentials": keys.credentials(
            {
                "AWS_ACCESS_KEY_ID": "the access key's id",
                "AWS_SECRET_ACCESS_KEY": "the secret access key",
                "AWS_SESSION_TOKEN": "the session token, if the keys have one",
            }
        ),
        "ephemeral": keys.ephemeral(
            {
                "subnets": keys.texts("Ids of subnets that exist, in at least two zones."),
                "cluster-role": keys.text("The ARN of the control plane's IAM role."),
                "node-role": keys.text("The ARN of the nodes' IAM role."),
            },
            "subnets",
            "cluster-role",
            "node-role",
        ),
    },
    required_keys=("region",),
    node_type_keys={
        **keys.NODE_TYPE_KEYS,
        **keys.DEVICE_PLUGIN,
        "subnets": keys.texts("Subnet ids to choose from. By default those of a node group that is there."),
        "node-role": keys.text("The ARN of the nodes' IAM role. By default that of a node group that is there."),
        "ami-type": keys.text("EKS's amiType. By default Amazon Linux 2023, to suit the machine and its GPUs."),
        "launch-template": keys.section(
            "A launch template of your own, for EFA, placement groups or reservations. It sets the disk.",
            {
                "name": keys.text("Its name."),
                "id": keys.text("Its id, instead of the name."),
                "version": {"type": ["string", "integer"], "description": "Its version; by default its default one."},
            },
        ),
    },
    makes_pools=True,
    extra="aws",
)
