"""Turns a combination of the matrix into a Cell: its node type, cluster and job, with placeholders replaced."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from muster.config.load import read_cluster, read_node_type
from muster.config.matrix import JOB, NODE_TYPE
from muster.config.placeholders import Placeholders, holds_placeholder
from muster.core.context import RunContext
from muster.core.errors import BadInput, Place, Problem
from muster.core.paths import normalise
from muster.jobfiles.load import JobReader
from muster.model import registry
from muster.model.config import (
    ANY_ENGINE,
    LOCAL_CLUSTER,
    LOCAL_NODE_TYPE,
    ClusterConfig,
    Combination,
    Config,
    NodeType,
    for_run,
    with_engine,
)
from muster.model.plan import Cell, Selection
from muster.model.source import Map, Text, items, section
from muster.plan import parts
from muster.plan.images import CellImages
from muster.plan.matrix import CellOutline


class CellBuilder:
    """Builds the cells of one run, which share its config, selection and context."""

    def __init__(self, config: Config, selection: Selection, context: RunContext) -> None:
        self._config = config
        self._selection = selection
        self._context = context
        self._jobs = JobReader(config)

    def build(self, outline: CellOutline, siblings: list[Combination]) -> Cell:
        """Returns the outline's cell, or raises BadInput. `siblings` is all the combinations of its suite."""
        context, local = self._context, self._selection.local
        values: dict[str, Any] = {
            "sha": context.sha,
            "short-sha": context.sha[:7],
            "run": context.run,
            "cell": outline.id,
            "inputs": {name: context.inputs.get(name, each.default) for name, each in outline.suite.inputs.items()},
        }
        images = values["images"] = CellImages(self._config, Placeholders(outline.matrix, values, siblings))
        name = str(outline.value(NODE_TYPE))
        guarded = Placeholders(outline.matrix, values, siblings, guarded=True)
        node_type, cluster = self._node_type_and_cluster(name, guarded)
        gpus = node_type.gpus
        if local:
            cluster = LOCAL_CLUSTER
            node_type = replace(LOCAL_NODE_TYPE, container=ANY_ENGINE if self._selection.container else None)
        else:
            registry.known()[cluster.provider].validate(cluster, node_type)
            cluster = for_run(cluster, context, outline.suite.name)
        if node_type.container and not registry.known()[cluster.provider].remote:
            cluster = with_engine(cluster, node_type.container)
        values |= {"gpus": str(node_type.gpus), "namespace": cluster.namespace or "default"}

        file = outline.matrix.get(JOB)
        suite = section(section(self._config.source, "suites"), outline.suite.name)
        defaults = section(suite, "defaults")
        placeholders = Placeholders(outline.matrix, values, siblings)
        in_image = registry.runs_images(cluster, node_type)
        job = self._jobs.read(str(file) if file else None, defaults, placeholders, cluster, node_type)
        if job.workload.lacks_image() and in_image:
            place = Place(job.file) if job.file else defaults.place
            where = "with --container" if local else f"on node type {name}, whose nodes are containers"
            raise BadInput(Problem(f"needs an `image` to run {where}", place))
        if self._selection.keep is not None:
            job = replace(job, settings=replace(job.settings, keep=self._selection.keep))
        paths = _suite_paths(suite, placeholders)
        return images.attach(
            Cell(outline.id, outline.suite.name, outline.matrix, cluster, node_type, job, local, paths, gpus=gpus)
        )

    def build_parts(self, outline: CellOutline, siblings: list[Combination]) -> list[Cell]:
        """Returns the cells that run the outline: itself or its shards."""
        whole, count = self.build(outline, siblings), outline.suite.shards
        if tests := self._selection.tests:
            return [parts.with_only(self._config.root, whole, tests)]
        if count == 1 or not parts.runs_pytest(whole):
            return [whole]
        if why := parts.why_whole(whole):
            notes = (*whole.job.notes, f"{whole.id} is not split into shards: {why}")
            return [replace(whole, job=replace(whole.job, notes=notes))]
        cells = []
        for shard in parts.shards_of(whole, count):
            # `muster.cell` keeps apart what runs side by side, but all shards have to go by the same durations.
            cell = self.build(replace(outline, id=shard.id), siblings)
            settings = replace(cell.job.settings, durations=whole.job.settings.durations)
            cells.append(replace(cell, shard=shard, job=replace(cell.job, settings=settings)))
        return cells

    def _node_type_and_cluster(self, name: str, placeholders: Placeholders) -> tuple[NodeType, ClusterConfig]:
        problems: list[Problem] = []
        node_type = self._config.node_types[name]
        if source := self._filled("node-types", name, placeholders):
            node_type = read_node_type(name, source, self._config.clusters, problems)
        if problems:
            raise BadInput(*problems)
        cluster = self._config.clusters[node_type.cluster]
        if source := self._filled("clusters", cluster.name, placeholders):
            filled = read_cluster(cluster.name, source, self._config.root, problems)
            cluster = replace(filled, node_types=cluster.node_types)
        if problems:
            raise BadInput(*problems)
        return node_type, cluster

    def _filled(self, key: str, name: str, placeholders: Placeholders) -> Map | None:
        """Returns an entry under `key` in muster.yml with its placeholders replaced, or None if it has none."""
        source = section(section(self._config.source, key), name)
        if not holds_placeholder(source):
            return None
        problems: list[Problem] = []
        filled = placeholders.fill_map(source, problems)
        if problems:
            raise BadInput(*problems)
        return filled


def _suite_paths(suite: Map, placeholders: Placeholders) -> tuple[str, ...]:
    """Returns the suite's `paths` for one cell, with placeholders replaced and each pattern normalised."""
    problems: list[Problem] = []
    filled = items(placeholders.fill(suite["paths"], problems)) if "paths" in suite else []
    problems += [Problem("must be a path or a glob", each.place) for each in filled if not isinstance(each, Text)]
    if problems:
        raise BadInput(*problems)
    return tuple(_normalised_pattern(each) for each in filled if isinstance(each, Text))


def _normalised_pattern(pattern: Text) -> str:
    negation = "!" if pattern.startswith("!") else ""
    return negation + normalise(pattern.removeprefix("!"), pattern.place)
