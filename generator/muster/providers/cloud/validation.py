"""Mistakes in a cloud's keys that the schema cannot see."""

from __future__ import annotations

from collections.abc import Iterable

from muster.config.model import ClusterConfig, NodeType
from muster.errors import BadInput, Problem
from muster.providers.per_run import is_per_run


def reject(cluster: ClusterConfig, node_type: NodeType, of_cluster: Iterable[str], of_node_type: Iterable[str]) -> None:
    """Raises BadInput with one cloud's own findings and those that hold for all of them, if there are any."""
    cluster_mistakes, node_type_mistakes = list(of_cluster), list(of_node_type)
    if "name" not in cluster.options and not is_per_run(cluster):
        cluster_mistakes.append("give the cluster's `name` in the cloud, or `ephemeral` for a new cluster in each run")
    if node_type.machines and node_type.selector:
        node_type_mistakes.append("`machine` makes new nodes and `selector` picks nodes that are there; keep one")
    if not node_type.machines and (unused := sorted(node_type.options.keys() - {"node-setup"})):
        node_type_mistakes.append(f"`{unused[0]}` describes a new pool, which needs `machine`")
    problems = [Problem(each, cluster.place) for each in cluster_mistakes]
    problems += [Problem(each, node_type.place) for each in node_type_mistakes]
    if problems:
        raise BadInput(*problems)
