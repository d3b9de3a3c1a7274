"""Clusters and their pools. Each subpackage is one provider, and describes itself in its INFO."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import TYPE_CHECKING

from muster.errors import BadInput

if TYPE_CHECKING:
    from muster.config.model import ClusterConfig
    from muster.providers.info import ProviderInfo
    from muster.providers.protocol import Provider


@cache
def known() -> dict[str, ProviderInfo]:
    packages = sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in packages}
    return {name: module.INFO for name, module in modules.items() if hasattr(module, "INFO")}


def open_provider(cluster: ClusterConfig) -> Provider:
    """Imports the provider's SDK, and makes no request."""
    info = known()[cluster.provider]
    try:
        return info.open(cluster)
    except ModuleNotFoundError as error:
        if info.extra is None:
            raise
        raise BadInput(
            f"cluster {cluster.name} needs muster's `{info.extra}` extra ({error.name} is not installed). "
            f"In a clone of muster, run: pip install '.[{info.extra}]'"
        ) from error
