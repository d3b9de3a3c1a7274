"""Clusters and their pools. Each subpackage is one provider, and describes itself in its INFO."""

from __future__ import annotations

import importlib.util
import pkgutil
import shlex
import sys
from collections.abc import Iterable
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
            f"Run: {_install_command(info.extra)}"
        ) from error


def _install_command(extra: str) -> str:
    """Names this Python, where muster is installed already, so that only the extra's packages are fetched."""
    with_pip = [sys.executable, "-m", "pip", "install"]
    installer = with_pip if importlib.util.find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, f"muster-ci[{extra}]"])


def must_take_turns(clusters: Iterable[ClusterConfig]) -> bool:
    """Whether two of them need one thing in a cloud to be in different states."""
    claims = {claim for each in clusters if (claim := known()[each.provider].claim(each))}
    return len({thing for thing, _ in claims}) < len(claims)
