"""Finds the clusters that `sweep`, `doctor` and a deletion visit, also when a job file is gone or broken."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from muster.config.load import load_config, parse_config
from muster.config.matrix import JOB
from muster.config.parsing import parse_yaml
from muster.core import console
from muster.core.context import RunContext
from muster.core.errors import BadInput, Problem
from muster.core.files import read_text
from muster.core.paths import find_config
from muster.core.suggest import hint
from muster.model.config import ANY_ENGINE, LOCAL_CLUSTER, LOCAL_NODE_TYPE, ClusterConfig, Config, NodeType, with_engine
from muster.model.plan import Cell, Lane, Selection
from muster.model.registry import known
from muster.model.source import as_text, section, without_anchors
from muster.plan.lanes import plan_lanes

STAND_IN_JOB = {"run": "true", "image": "none"}


def config_for_deleting(start: Path) -> Config:
    """Returns the config, with stand-ins for its jobs if it cannot be read with its own."""
    try:
        return load_config(start)
    except BadInput as error:
        return _without_jobs(start, error)


def lanes_for_deleting(start: Path, selection: Selection, context: RunContext, *, begun: bool = False) -> list[Lane]:
    """Returns the selected lanes or, if they cannot be planned, stand-ins with their tags and clusters.

    `begun` says that a saved state vouches for the lane, so the mistake cannot be in the selection.
    """
    whole_suite = Selection(selection.suite, local=selection.local, container=selection.container)
    try:
        return plan_lanes(load_config(start), selection, context)
    except BadInput as error:
        if not begun and _can_plan(start, whole_suite, context):
            raise  # the mistake is in the selection
        cause = error
    config = _without_jobs(start, cause)
    # A suite that has been renamed since may be any of those that are there now.
    renamed = selection.suite if begun and selection.suite not in config.suites else None
    try:
        lanes = plan_lanes(config, replace(whole_suite, suite=None) if renamed else whole_suite, context)
    except BadInput:
        raise cause from None
    # There, a cell's id need not be that of its lane.
    reused = any(config.suites[lane.suite].reuse or config.suites[lane.suite].shards > 1 for lane in lanes)
    cells = [replace(cell, suite=renamed or cell.suite) for lane in lanes for cell in lane.cells]
    if not selection.lane and (selection.only or (selection.cells and reused)):
        raise BadInput(*cause.problems, "without the job files, select by suite or --lane, not by --only or --cell")
    return _stand_in_lanes(cells, selection)


def _stand_in_lanes(cells: list[Cell], selection: Selection) -> list[Lane]:
    """Returns a lane with each selected id on each cluster where it may have run."""
    lane_ids = [selection.lane] if selection.lane else selection.cells
    if not lane_ids:
        return [Lane(cell.id, (cell,)) for cell in _one_per_cluster(cells)]
    lanes = []
    for lane_id in lane_ids:
        cell_ids = selection.cells if selection.lane and selection.cells else [lane_id]
        for cell in _one_per_cluster(_likely_cells(cells, lane_id)):
            lanes.append(Lane(lane_id, tuple(replace(cell, id=each) for each in cell_ids)))
    return lanes


def _can_plan(start: Path, selection: Selection, context: RunContext) -> bool:
    try:
        return bool(plan_lanes(load_config(start), selection, context))
    except BadInput:
        return False


def _likely_cells(cells: list[Cell], lane: str) -> list[Cell]:
    """Returns the cells that the lane with this id may have held.

    An id is its suite's slug and its values, so a lane's id mostly tells its node type.
    """
    parts = lane.split("_")
    of_suite = [cell for cell in cells if cell.id.partition("_")[0] == parts[0]] or cells
    return [cell for cell in of_suite if set(cell.id.split("_")) <= set(parts)] or of_suite


def _one_per_cluster(cells: list[Cell]) -> list[Cell]:
    """Returns a cell for each suite and cluster, and for this machine, where the job may have been a script."""
    here = [replace(cell, cluster=LOCAL_CLUSTER, node_type=LOCAL_NODE_TYPE) for cell in cells]
    return list({(cell.suite, repr(cell.cluster)): cell for cell in [*here, *cells]}.values())


def _without_jobs(start: Path, cause: BadInput) -> Config:
    """Reads the config with a stand-in for every job. Raises `cause` if the jobs are not all that is wrong."""
    if not (found := find_config(start)):
        raise cause
    try:
        source = without_anchors(parse_yaml(read_text(*found), found[1], []))
        keys: Any = as_text(source)
        keys["suites"] = {name: _suite_without_jobs(keys["suites"][name]) for name in section(source, "suites")}
        config = parse_config(*found, json.dumps(keys, ensure_ascii=False))
    except (BadInput, TypeError, AttributeError):
        raise cause from None
    _warn_once(str(cause.problems[0]))
    return config


def _suite_without_jobs(suite: Mapping[str, Any]) -> dict[str, Any]:
    matrix = {name: values for name, values in (suite.get("matrix") or {}).items() if name != JOB}
    included = [{name: value for name, value in each.items() if name != JOB} for each in matrix.pop("include", [])]
    excluded = [each for each in matrix.pop("exclude", []) if JOB not in each]
    # A cell without a node type runs here, which is searched in any case.
    rules = {"include": list(filter(None, included)), "exclude": excluded}
    matrix |= {rule: entries for rule, entries in rules.items() if entries}
    kept = {key: suite[key] for key in ("inputs", "reuse", "shards") if suite.get(key)}
    return {**kept, "defaults": STAND_IN_JOB, **({"matrix": matrix} if matrix else {})}


@functools.cache
def _warn_once(problem: str) -> None:
    console.warning(f"going by tags alone, since the jobs cannot be planned: {problem}")


@dataclass(frozen=True)
class ClusterTarget:
    """A cluster to visit, with the node types that are on it."""

    cluster: ClusterConfig
    node_types: list[NodeType] = field(default_factory=list)


def find_targets(
    config: Config, context: RunContext, names: Sequence[str], *, any_input: bool = False
) -> tuple[list[ClusterTarget], list[Problem]]:
    """Returns the clusters with these names, or all without any, and what is wrong with the suites.

    A suite is planned only to replace placeholders, so a broken job file does not keep a cluster from being swept.
    With `any_input`, that is done for each combination of its inputs' `options`, as any of them may have run.
    """
    for name in names:
        if name not in config.clusters:
            raise BadInput(f"there is no cluster `{name}`; {hint(name, list(config.clusters))}")
    wanted = [cluster for name, cluster in config.clusters.items() if name in names or not names]
    targets = []
    for cluster in wanted:
        node_types = [each for each in config.node_types.values() if each.cluster == cluster.name]
        if not known()[cluster.provider].remote and (any_input or any(each.container for each in node_types)):
            # A rehearsal of any node type can have left containers.
            cluster = replace(with_engine(cluster, ANY_ENGINE), node_types=tuple(node_types or [LOCAL_NODE_TYPE]))
        if not _has_placeholder(cluster):
            targets.append(ClusterTarget(cluster, node_types))
    varying = {cluster.name for cluster in wanted if _has_placeholder(cluster)}
    problems: list[Problem] = []
    for suite in config.suites.values() if varying else ():
        # Only inputs that a cluster mentions can make another one of it.
        mentioned = repr([config.clusters[name] for name in varying]) if any_input else ""
        choices = {
            key: each.options for key, each in suite.inputs.items() if each.options and f"inputs.{key}" in mentioned
        }
        contexts = [
            replace(context, inputs=dict(zip(choices, each, strict=True))) for each in product(*choices.values())
        ]
        try:
            lanes = [lane for each in contexts for lane in plan_lanes(config, Selection(suite.name), each)]
        except BadInput as error:
            problems += error.problems
            continue
        for lane in (lane for lane in lanes if lane.cluster.name in varying):
            target = next((each for each in targets if each.cluster == lane.cluster), None)
            if target is None:
                target = ClusterTarget(lane.cluster)
                targets.append(target)
            if lane.node_type not in target.node_types:
                target.node_types.append(lane.node_type)
    return targets, problems


def _has_placeholder(cluster: ClusterConfig) -> bool:
    """Says whether the entry can stand for several clusters. Placeholders in `prepare` and `teardown` do not count."""
    keys = {key: value for key, value in cluster.options.items() if key not in ("prepare", "teardown")}
    return "${{" in repr((cluster.namespace, keys))
