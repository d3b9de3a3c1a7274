"""This machine, as a cluster that is always there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.config.container_keys import check_container_args, container_keys
from muster.config.runner_keys import runs_on_key
from muster.model.registry import ProviderInfo

if TYPE_CHECKING:
    from muster.model.config import ClusterConfig
    from muster.model.provider import Provider


def _open(cluster: ClusterConfig) -> Provider:
    if "container" in cluster.options:
        from muster.platforms.local.containers.provider import ContainerProvider

        return ContainerProvider(cluster)
    from muster.platforms.local.provider import LocalProvider

    return LocalProvider()


INFO = ProviderInfo(
    title="this machine",
    description="Processes or containers on the machine that runs muster.",
    open=_open,
    node_type_keys={
        "runs-on": runs_on_key("The GitHub runner of this node type's lanes in a workflow. Default: the suite's."),
        **container_keys("docker", "podman"),
    },
    validate=check_container_args,
    needs_image=False,
    remote=False,
)
