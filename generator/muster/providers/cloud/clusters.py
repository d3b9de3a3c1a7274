"""What making a cluster for a run is on every cloud."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from muster.agent.reasons import Reason
from muster.errors import InfrastructureError
from muster.ownership import Tags
from muster.providers.cloud.api import CloudApi
from muster.providers.protocol import Owned, Pending


class ClusterMaker(ABC):
    """The cloud's own refusal of a second cluster with the same name is what makes many lanes get one cluster."""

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
        """Asks for whatever is missing. None once the cluster and its system nodes are there."""

    @abstractmethod
    def find(self, tags: Tags) -> list[Owned]: ...

    @abstractmethod
    def begin_delete(self, owned: Owned) -> None: ...
