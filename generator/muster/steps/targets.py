"""The clusters that `sweep` and `doctor` visit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from muster.config.model import ClusterConfig, Config, NodeType
from muster.config.suggest import hint
from muster.context import RunContext
from muster.errors import BadInput, Problem
from muster.plan.lanes import plan_lanes
from muster.plan.model import Selection


@dataclass(frozen=True)
class Target:
    cluster: ClusterConfig
    node_types: list[NodeType] = field(default_factory=list)


def find_targets(config: Config, context: RunContext, names: Sequence[str]) -> tuple[list[Target], list[Problem]]:
    """All clusters, or those with these names, and what is wrong with the suites.

    A suite is planned only to replace placeholders, so a broken job file does not keep a cluster from being swept.
    """
    for name in names:
        if name not in config.clusters:
            raise BadInput(f"there is no cluster `{name}`; {hint(name, list(config.clusters))}")
    wanted = [cluster for name, cluster in config.clusters.items() if name in names or not names]
    targets = []
    for cluster in wanted:
        node_types = [each for each in config.node_types.values() if each.cluster == cluster.name]
        if not _has_placeholder(cluster):
            targets.append(Target(cluster, node_types))
    varying = {cluster.name for cluster in wanted if _has_placeholder(cluster)}
    problems: list[Problem] = []
    for suite in config.suites if varying else ():
        try:
            lanes = plan_lanes(config, Selection(suite), context)
        except BadInput as error:
            problems += error.problems
            continue
        for lane in (lane for lane in lanes if lane.cluster.name in varying):
            target = next((each for each in targets if each.cluster == lane.cluster), None)
            if target is None:
                targets.append(target := Target(lane.cluster))
            if lane.node_type not in target.node_types:
                target.node_types.append(lane.node_type)
    return targets, problems


def _has_placeholder(cluster: ClusterConfig) -> bool:
    """What only `prepare` and `teardown` vary in is still one cluster."""
    keys = {key: value for key, value in cluster.options.items() if key not in ("prepare", "teardown")}
    return "${{" in repr((cluster.namespace, keys))
