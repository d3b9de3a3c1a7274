"""What the clouds' API clients, and their makers of a cluster for one run, have in common."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from muster.agent.reasons import Reason
from muster.clients.kube.endpoint import Credentials, Source
from muster.core.errors import InfrastructureError
from muster.core.ownership import Tags
from muster.core.retry import Pending
from muster.model.config import ClusterConfig, is_per_run
from muster.model.provider import ClusterGone, Owned

SETUP_ADVICE = "`muster doctor --setup` prints the rights that are needed."


def missing_rights(who: str, rights: list[str]) -> InfrastructureError:
    """Returns the error for a login that lacks these rights in the cloud."""
    return InfrastructureError(Reason.PERMISSION, f"{who} lacks {', '.join(rights)}\n{SETUP_ADVICE}")


class CloudApi(ABC):
    """One cluster in its cloud. A Kubernetes client also gets its login here, and nothing is asked before then."""

    # Where in the cloud the cluster is looked for, as messages name it.
    place: str

    def __init__(self, cluster: ClusterConfig, name: str | None = None) -> None:
        self.cluster = cluster
        self.options: Mapping[str, Any] = cluster.options
        self._name = name or cluster.options.get("name")
        # Cleanup works from several threads, and no SDK promises that making a client is safe in them.
        self._lock = threading.RLock()
        self._source: Source | None = None

    @property
    def name(self) -> str:
        if not self._name:
            raise ClusterGone(f"cluster {self.cluster.name} exists only during a run")
        return self._name

    def log_in(self) -> Credentials:
        return self._located().log_in()

    def kubeconfig_entries(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        return self._located().kubeconfig_entries()

    def missing(self) -> InfrastructureError:
        """Returns the error for a cluster that is not there, or cannot be entered any more."""
        if is_per_run(self.cluster):
            return ClusterGone(f"cluster {self.name} does not exist in {self.place}")
        return InfrastructureError(
            Reason.PROVIDER,
            f"there is no cluster {self.name} in {self.place}. Check the keys of cluster {self.cluster.name}.",
        )

    def _located(self) -> Source:
        if self._source is None:
            self._source = self._locate()
        return self._source

    @abstractmethod
    def _locate(self) -> Source:
        """Asks the cloud for the cluster's address, and returns a way to log in there."""

    @abstractmethod
    def identity(self) -> str:
        """Logs in, and returns as whom."""

    @abstractmethod
    def environment(self, folder: Path) -> dict[str, str]:
        """Returns a script's variables: the cluster's place, and an OIDC login, which unlike keys is not inherited."""


class ClusterMaker(ABC):
    """Makes, finds and deletes the cluster of one run.

    Many lanes get one cluster because the cloud itself refuses a second one with the same name.
    """

    default_machine: str

    def __init__(self, api: CloudApi) -> None:
        self._cloud = api
        self.settings: Mapping[str, Any] = api.options["ephemeral"]
        system = self.settings.get("system-nodes", {})
        self.machine: str = system.get("machine", self.default_machine)
        self.count: int = system.get("count", 2)

    def pending(self) -> Pending:
        return Pending(f"waiting for cluster {self._cloud.name} to be created")

    def failed(self, why: str, reason: Reason = Reason.PROVIDER) -> InfrastructureError:
        return InfrastructureError(reason, f"cluster {self._cloud.name} could not be created: {why}")

    @abstractmethod
    def advance(self, tags: Tags) -> Pending | None:
        """Asks for whatever is missing. Returns None once the cluster and its system nodes are there."""

    @abstractmethod
    def find(self, tags: Tags) -> list[Owned]:
        """Returns the clusters that carry these tags."""

    @abstractmethod
    def begin_delete(self, owned: Owned) -> None:
        """Asks for a cluster to be deleted. It is safe to repeat."""
