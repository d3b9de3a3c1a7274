"""What the schema and the workflow generator need to know of a provider, without importing its SDK."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from muster.config.model import ClusterConfig, NodeType
    from muster.jobfiles.model import Job
    from muster.jobfiles.source import Source
    from muster.providers.protocol import Provider


@dataclass(frozen=True)
class Login:
    """What a workflow's step must be given to reach a cluster."""

    # {environment variable: name of the repository secret}
    secrets: Mapping[str, str] = field(default_factory=dict)
    oidc: bool = False


@dataclass(frozen=True)
class ProviderInfo:
    """The keys are JSON Schema properties, each with a description. `open` does the heavy imports."""

    description: str
    open: Callable[[ClusterConfig], Provider]
    login: Callable[[ClusterConfig], Login] = lambda cluster: Login()
    cluster_keys: Mapping[str, Any] = field(default_factory=dict)
    required_keys: tuple[str, ...] = ()
    node_type_keys: Mapping[str, Any] = field(default_factory=dict)
    makes_pools: bool = False
    needs_image: bool = True
    # Whether its jobs outlive the runner, so that workflows need a cleanup job and a sweeper.
    remote: bool = True
    extra: str | None = None
    # Offline, while planning, once placeholders are replaced. Raises BadInput.
    validate: Callable[[ClusterConfig, NodeType], None] = lambda cluster, node_type: None
    # For a service that takes Azure ML job files as they are. Elsewhere muster converts them.
    read_azureml_job: Callable[[Source, dict[str, Any]], Job] | None = None
    # Offline, but it may use the `extra`: only before a run, and in `muster plan`. Raises BadInput.
    check_job: Callable[[Job], None] | None = None
    # Whether the workflow gets a job that runs `muster cluster up` before the lanes.
    head_start: Callable[[ClusterConfig], bool] = lambda cluster: False
    # (something shared, the state it must be in). Lanes that claim one thing in different states run in turn.
    claim: Callable[[ClusterConfig], tuple[str, str] | None] = lambda cluster: None
