"""Finds the platforms. Each folder under muster.platforms describes itself in its INFO, without importing an SDK."""

from __future__ import annotations

import importlib.util
import pkgutil
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

from muster.core.errors import BadInput

if TYPE_CHECKING:
    from muster.model.config import ClusterConfig, NodeType
    from muster.model.job import ForeignFile, Job
    from muster.model.plan import Cell
    from muster.model.provider import Provider


@dataclass(frozen=True)
class Login:
    """What a workflow's step must be given to reach a cluster."""

    # {environment variable: name of the repository secret}
    secrets: Mapping[str, str] = field(default_factory=dict)
    oidc: bool = False


@dataclass(frozen=True)
class ProviderInfo:
    """What muster knows of a platform without importing its SDK, which `open` does.

    The keys are JSON Schema properties, each with a description.
    """

    title: str
    description: str
    open: Callable[[ClusterConfig], Provider]
    login: Callable[[ClusterConfig], Login] = lambda cluster: Login()
    cluster_keys: Mapping[str, Any] = field(default_factory=dict)
    required_keys: tuple[str, ...] = ()
    node_type_keys: Mapping[str, Any] = field(default_factory=dict)
    # Whether it runs Kubernetes manifests.
    is_kubernetes: bool = False
    makes_pools: bool = False
    # Whether every lane's pool is a reservation of nodes that the cluster already has.
    reserves_nodes: bool = False
    # Whether all its jobs run in their image. If not, a node type can ask for that with `container`.
    needs_image: bool = True
    # Whether its jobs run on other machines. Workflows then need a cleanup job and a sweeper, `doctor` checks the
    # cluster, a missing price is unknown rather than free, and jobs do not install beside the runner's own Python.
    remote: bool = True
    # Whether a scheduled workflow has to remove what its runs leave behind, if it is remote.
    needs_sweeper: bool = True
    extra: str | None = None
    # Offline, while planning, once placeholders are replaced. Raises BadInput.
    validate: Callable[[ClusterConfig, NodeType], None] = lambda cluster, node_type: None
    # Offline, while planning, once the job is read. Raises BadInput for what the platform cannot honour.
    check_cell: Callable[[Cell], None] = lambda cell: None
    # Before a run: raises BadInput if a secret that the login needs is missing.
    check_login: Callable[[ClusterConfig], object] = lambda cluster: None
    # A pattern for the hosts of the registries that its login also opens. Its Provider is then a RegistryOpener.
    registry_hosts: str | None = None
    # For a service that takes Azure ML job files as they are. Elsewhere muster converts them.
    read_azureml_job: Callable[[ForeignFile, dict[str, Any]], Job] | None = None
    # For a scheduler that has scripts of its own. It returns None for any other script, which runs on the runner.
    read_script: Callable[[ForeignFile], Job | None] = lambda source: None
    # Offline, but it may use the `extra`: only before a run, and in `muster plan`. Raises BadInput.
    check_job: Callable[[Job], None] | None = None
    # Whether the workflow gets a job that runs `muster cluster up` before the lanes.
    may_create_cluster: Callable[[ClusterConfig], bool] = lambda cluster: False
    # (something shared, the state it must be in). Lanes that need one thing in different states run in turn.
    required_state: Callable[[ClusterConfig], tuple[str, str] | None] = lambda cluster: None
    # How many nodes a node type has, where muster.yml shows that.
    size_of: Callable[[NodeType], int | None] = lambda node_type: None

    def opens_registry(self, host: str) -> bool:
        return bool(self.registry_hosts and re.fullmatch(self.registry_hosts, host))


@cache
def known() -> dict[str, ProviderInfo]:
    """Returns each platform's INFO, by the name that a cluster's `provider` gives it."""
    folder = importlib.import_module("muster.platforms").__path__
    packages = sorted(module.name for module in pkgutil.iter_modules(folder) if module.ispkg)
    modules = {name: importlib.import_module(f"muster.platforms.{name}") for name in packages}
    return {name: module.INFO for name, module in modules.items() if hasattr(module, "INFO")}


def runs_images(cluster: ClusterConfig, node_type: NodeType) -> bool:
    """Returns whether jobs on this node type run in their `image`."""
    return known()[cluster.provider].needs_image or bool(node_type.container)


def open_provider(cluster: ClusterConfig) -> Provider:
    """Returns the cluster's Provider. It imports the SDK, and makes no request."""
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
    """Returns the command that adds an extra to this very Python, so that only the extra's packages are fetched."""
    with_pip = [sys.executable, "-m", "pip", "install"]
    installer = with_pip if importlib.util.find_spec("pip") else ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, f"muster-ci[{extra}]"])


def must_take_turns(clusters: Iterable[ClusterConfig]) -> bool:
    """Returns whether two of the clusters need one thing in a cloud to be in different states."""
    required = {pair for each in clusters if (pair := known()[each.provider].required_state(each))}
    return len({thing for thing, _ in required}) < len(required)
