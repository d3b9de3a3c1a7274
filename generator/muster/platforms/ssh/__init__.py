"""Machines that can be reached over SSH, and that have no scheduler."""

from __future__ import annotations

from typing import TYPE_CHECKING

from muster.config.container_keys import container_keys
from muster.config.keys import WORDS, listing, record, text
from muster.core.errors import BadInput, Problem
from muster.model.registry import ProviderInfo
from muster.platforms.remote import keys

if TYPE_CHECKING:
    from muster.model.config import ClusterConfig, NodeType
    from muster.model.plan import Cell
    from muster.model.provider import Provider

_HOST_WITH_ADDRESS = {
    "name": text("The name or address that ssh logs in to.", **keys.HOST),
    "address": text("Where the other hosts reach it. Default: the address at which the login arrives.", **keys.HOST),
}


def hosts_of(node_type: NodeType) -> dict[str, str | None]:
    """Returns {name: the address that is given for it} of a node type's hosts."""
    listed = ({"name": each} if isinstance(each, str) else each for each in node_type.options.get("hosts", ()))
    return {each["name"]: each.get("address") for each in listed}


def _open(cluster: ClusterConfig) -> Provider:
    from muster.platforms.remote.provider import RemoteProvider
    from muster.platforms.ssh.site import SshSite

    return RemoteProvider(SshSite(cluster))


def _validate(cluster: ClusterConfig, node_type: NodeType) -> None:
    if not hosts_of(node_type):
        raise BadInput(Problem("needs `hosts`, the machines from which a run takes its nodes", node_type.place))
    for as_written in cluster.node_types:
        if as_written.name == node_type.name and hosts_of(as_written).keys() != hosts_of(node_type).keys():
            message = (
                "`hosts` cannot hold a placeholder, since `muster sweep` has to know them all; write a node type each"
            )
            raise BadInput(Problem(message, node_type.place))
    keys.validate(cluster, node_type)


def _check_cell(cell: Cell) -> None:
    keys.check_cell(cell)
    if (listed := len(hosts_of(cell.node_type))) < cell.job.nodes.min:
        job = cell.job.file or f"suite {cell.suite}"
        message = f"lists {listed} host(s), and {job} needs {cell.job.nodes.min} nodes; add hosts, or lower its `nodes`"
        raise BadInput(Problem(message, cell.node_type.place))


INFO = ProviderInfo(
    title="SSH hosts",
    description="Linux machines that muster logs in to, of which each run leases some.",
    open=_open,
    login=keys.login,
    check_login=keys.check_login,
    cluster_keys=keys.LOGIN_KEYS,
    node_type_keys={
        "hosts": listing(
            "The machines from which a lane leases its nodes, best first.",
            {"anyOf": [{**WORDS, **keys.HOST}, record("A host.", _HOST_WITH_ADDRESS, required=["name"])]},
            minItems=1,
        ),
        **container_keys("docker", "podman", "apptainer", "singularity"),
    },
    reserves_nodes=True,
    needs_image=False,
    validate=_validate,
    check_cell=_check_cell,
    size_of=lambda node_type: len(hosts_of(node_type)),
)
