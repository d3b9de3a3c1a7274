"""This machine, as a cluster that is always there."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.providers.info import ProviderInfo

if TYPE_CHECKING:
    from muster.config.model import ClusterConfig
    from muster.providers.protocol import Provider


def _open(cluster: ClusterConfig) -> Provider:
    from muster.providers.local.provider import LocalProvider

    return LocalProvider()


INFO = ProviderInfo("Processes on the machine that runs muster.", _open, needs_image=False, remote=False)
