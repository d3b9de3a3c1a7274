"""The Provider, the Cluster and the Access for this machine, where its jobs may be containers."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from muster.agent.containers.docker import Docker, Podman
from muster.agent.containers.engine import DAEMON_IS_AWAY
from muster.agent.containers.gpus import NVIDIA, Gpu, visible_gpus
from muster.core import console
from muster.core.errors import InfrastructureError
from muster.core.files import write_privately
from muster.core.ownership import Tags
from muster.model.backend import Backend, Launch
from muster.model.config import ANY_ENGINE, ClusterConfig, NodeType
from muster.model.images import RegistryLogin
from muster.model.job import Workload
from muster.model.provider import Access, Diagnosis, Owned, PartlyListed
from muster.platforms.local.containers.backend import ContainerBackend, choose_engine
from muster.platforms.local.containers.inventory import answering_engines, find_labelled, remove_labelled
from muster.platforms.local.containers.layout import containers_of, describe_gpus, lacks_toolkit, read_mounts, share_out
from muster.platforms.local.containers.order import LOGINS
from muster.platforms.local.jobs import LocalJob
from muster.platforms.local.provider import LocalAccess, LocalCluster, LocalProvider

_warn_once = functools.cache(console.warning)


class ContainerAccess(LocalAccess):
    """Also finds the jobs of which only an engine has anything left. It is an ImagePuller."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self._cluster = cluster

    def find(self, tags: Tags) -> list[Owned]:
        engines, complaints = answering_engines(self._cluster.options["container"])
        labelled = [each for engine in engines for each in find_labelled(engine, tags)]
        # A folder's tags win, since only they can say that the job is being kept.
        found = list({each.name: each for each in [*labelled, *super().find(tags)]}.values())
        in_use = self._engines_in_use()
        for program, complaint in complaints.items():
            if program in in_use or (ANY_ENGINE in in_use and not engines):
                raise PartlyListed(f"containers may be left, since {complaint}", found)
            if ANY_ENGINE in in_use and DAEMON_IS_AWAY.search(complaint):
                _warn_once(f"containers may be left, since {complaint}")
        return found

    def _engines_in_use(self) -> set[str]:
        """Returns what `container` is known to ask for. A sweep asks each engine, whatever the node types are."""
        wanted, node_types = self._cluster.options["container"], self._cluster.node_types
        if wanted != ANY_ENGINE or not node_types:
            return {wanted}
        return {each.container for each in node_types if each.container}

    def begin_delete(self, owned: Owned) -> None:
        if owned.handle:  # then its name is only a label, and no folder's
            remove_labelled(owned.handle, owned.tags)
        else:
            super().begin_delete(owned)

    def backend(self, workload: Workload) -> Backend:
        plain = super().backend(workload)
        return plain if workload.on_runner else ContainerBackend()

    def store_logins(self, name: str, tags: Tags, logins: Sequence[RegistryLogin]) -> None:
        """Keeps them as a job without nodes, which every layer of cleanup then removes with its lane."""
        holder = LocalJob(name)
        holder.tag(tags)
        auths = {host: auth for login in logins for host, auth in login.auths().items()}
        write_privately(holder.folder / LOGINS, json.dumps(auths))


class ContainerCluster(LocalCluster):
    """This machine as a Cluster, with its engines."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self._cluster = cluster

    def connect(self) -> Access:
        return ContainerAccess(self._cluster)


class ContainerProvider(LocalProvider):
    """The Provider for a node type with `container`, and behind `--local --container`."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self.cluster = ContainerCluster(cluster)

    def render(self, launch: Launch) -> list[dict[str, Any]]:
        """Adds each container's command, with words in capitals for what only the machine that runs it knows."""
        cell = launch.cell
        engine = Podman() if cell.node_type.container == Podman.name else Docker()
        gpus = [Gpu(NVIDIA, f"GPU_{number}", f"GPU_{number}") for number in range(launch.spec.max_nodes * cell.gpus)]
        shares = share_out(gpus, launch.spec.max_nodes, cell.gpus)
        containers = containers_of(launch, shares, read_mounts(cell, on_this_machine=False).made)
        hosts = {each.name: f"ADDRESS_{node}" for node, each in enumerate(containers)}
        commands = {each.name: engine.run_command(replace(each, hosts=hosts)) for each in containers}
        return [
            *super().render(launch),
            {"kind": "Network", "name": launch.name, "labels": dict(launch.tags)},
            *({"kind": "Container", "name": name, "command": command} for name, command in commands.items()),
        ]

    def checks(self, node_types: Sequence[NodeType]) -> list[Diagnosis]:
        return [
            *super().checks(node_types),
            *(line for each in node_types if each.container for line in _examine(each)),
        ]


def _examine(node_type: NodeType) -> Iterator[Diagnosis]:
    subject = f"node type {node_type.name}"
    try:
        engine = choose_engine(node_type.container or ANY_ENGINE)
    except InfrastructureError as error:
        yield Diagnosis(f"{subject}: engine", False, str(error))
        return
    yield Diagnosis(f"{subject}: engine", True, f"{engine.name}{', rootless' if engine.rootless else ''}")
    if node_type.gpus:
        gpus = visible_gpus(os.environ)
        nodes = len(gpus) // node_type.gpus
        yield Diagnosis(f"{subject}: GPUs", bool(nodes), f"{describe_gpus(gpus)}: enough for {nodes} node(s)")
        if lacks_toolkit(gpus):
            yield Diagnosis(f"{subject}: NVIDIA Container Toolkit", False, "nvidia-ctk is not on PATH; install it")
