"""The Provider, the Cluster and the Access for this machine, none of which has any state."""

from __future__ import annotations

import shutil
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from muster.core.errors import BadInput
from muster.core.ownership import Owner, Tags
from muster.model.backend import Backend, Launch, Placement
from muster.model.config import NodeType
from muster.model.job import AgentJob, RunnerScript, Workload
from muster.model.provider import Access, Cluster, Diagnosis, Node, Owned
from muster.model.showing import shown_job
from muster.platforms.local.backend import LocalBackend
from muster.platforms.local.jobs import LocalJob, find_jobs


class LocalAccess:
    """Finds, runs and deletes the jobs on this machine."""

    def find(self, tags: Tags) -> list[Owned]:
        return find_jobs(tags)

    def begin_delete(self, owned: Owned) -> None:
        LocalJob(owned.name).remove()

    def backend(self, workload: Workload) -> Backend:
        if not isinstance(workload, AgentJob | RunnerScript):
            raise BadInput("this kind of job needs its own platform; give the cell a `node-type` on one")
        return LocalBackend()

    def nodes(self, placement: Placement) -> list[Node]:
        return [Node(socket.gethostname(), "127.0.0.1", ready=True)]

    def environment(self, placement: Placement, folder: Path) -> dict[str, str]:
        return {}


class LocalCluster:
    """This machine as a Cluster."""

    def ensure(self, owner: Owner) -> None:
        """Does nothing, since the machine is there."""

    def connect(self) -> Access:
        return LocalAccess()


class LocalProvider:
    """The Provider behind `--local`. It needs no login, and makes no pools."""

    cluster: Cluster = LocalCluster()
    pools = None

    def existing_nodes(self, node_type: NodeType) -> Placement:
        return Placement()

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        return [shown_job("LocalJob", launch)]

    def checks(self, node_types: Sequence[NodeType]) -> list[Diagnosis]:
        paths = {name: shutil.which(name) for name in ("sh", "tar")}
        return [Diagnosis(name, bool(path), path or "not on PATH") for name, path in paths.items()]

    def setup_guide(self, node_types: Sequence[NodeType]) -> dict[str, str]:
        return {}
