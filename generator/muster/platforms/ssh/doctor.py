"""Tries each SSH host for `muster doctor`."""

from __future__ import annotations

from collections.abc import Sequence

from muster.config.container_keys import engines_for
from muster.core.errors import InfrastructureError
from muster.core.threads import side_by_side
from muster.model.config import ClusterConfig, NodeType
from muster.model.provider import Diagnosis
from muster.platforms.ssh import hosts_of
from muster.platforms.ssh.rack import HostState, Rack, as_candidates


def checks(rack: Rack, cluster: ClusterConfig, node_types: Sequence[NodeType]) -> list[Diagnosis]:
    hosts = list(dict.fromkeys(host for each in node_types for host in hosts_of(each)))
    states = rack.survey(hosts, at_most_old=0)
    for node_type in node_types:
        judged = as_candidates({host: states[host] for host in hosts_of(node_type)})
        states |= {host: state for host, state in judged.items() if state.error}
    found = side_by_side(lambda host: _examine_host(rack, host, states[host]), hosts)
    usable = {host for host, each in zip(hosts, found, strict=True) if each.passed}
    pairs = [(each, host) for each in node_types if each.container for host in hosts_of(each) if host in usable]
    return found + side_by_side(lambda pair: _examine_engine(rack, cluster, *pair), pairs)


def _examine_host(rack: Rack, host: str, state: HostState) -> Diagnosis:
    if state.error:
        return Diagnosis(f"host {host}", False, str(state.error))
    try:
        facts = rack.host(host).ask("examine")
    except InfrastructureError as error:
        return Diagnosis(f"host {host}", False, str(error))
    use = "leased" if state.busy else "free"
    detail = f"{use}, with Python {facts['python']}, and jobs' files in {facts['workdir']}"
    return Diagnosis(f"host {host}", True, detail)


def _examine_engine(rack: Rack, cluster: ClusterConfig, node_type: NodeType, host: str) -> Diagnosis:
    subject, names = f"node type {node_type.name}: engine on {host}", engines_for(cluster, node_type)
    try:
        engine = rack.host(host).ask("find_engine", names=names, gpus=bool(node_type.gpus))
    except InfrastructureError as error:
        return Diagnosis(subject, False, str(error))
    gpus = f", with {engine['gpus']} of {node_type.gpus} GPU(s)" if node_type.gpus else ""
    return Diagnosis(subject, engine["gpus"] >= (node_type.gpus or 0), f"{engine['name']}{gpus}")
