"""Finds and reads muster.yml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.config import schema
from muster.config.container_keys import engine_of
from muster.config.kubernetes_keys import NVIDIA_GPU, PLACEMENT_OPTIONS, PREPARE_KEYS, WHOLE_GPUS
from muster.config.matrix import MatrixReader
from muster.config.parsing import parse_yaml
from muster.config.placeholders import has_placeholder, holds_placeholder
from muster.config.runner_keys import runners_of
from muster.config.suites import build_suite, suite_problems
from muster.config.validation import conform, in_file_order
from muster.core.errors import BadInput, Problem
from muster.core.files import read_text
from muster.core.paths import find_config, repository_root
from muster.core.suggest import hint
from muster.model import registry
from muster.model.config import LOCAL_CLUSTER, LOCAL_NODE_TYPE, ClusterConfig, Config, NodeType, Suite
from muster.model.source import Map, Value, items, locate, section, texts, without_anchors

_SPOT: Mapping[Any, Any] = {True: "always", False: "never", "prefer": "prefer"}


def load_config(start: Path) -> Config:
    """Reads the muster.yml of the repository that holds `start`. Raises BadInput with all of the file's mistakes.

    Job files are read later, when cells are planned.
    """
    found = find_config(start)
    if not found:
        raise BadInput(f"there is no muster.yml in {repository_root(start)} or its .github; `muster init` writes one")
    return parse_config(*found, read_text(*found))


def parse_config(root: Path, file: str, text: str) -> Config:
    """Turns the text of muster.yml into a Config. Raises BadInput with all of its mistakes."""
    problems: list[Problem] = []
    source = without_anchors(parse_yaml(text, file, problems))
    keys = conform(source, schema.CONFIG, problems, unfilled=True)

    clusters = {LOCAL_CLUSTER.name: LOCAL_CLUSTER}
    for name, node in _named_entries(source, "clusters", problems).items():
        clusters[name] = read_cluster(name, node, root, problems, unfilled=True)
    node_types = {LOCAL_NODE_TYPE.name: LOCAL_NODE_TYPE}
    for name, node in _named_entries(source, "node-types", problems).items():
        node_types[name] = read_node_type(name, node, clusters, problems, unfilled=True)
    for name in clusters.keys() - {LOCAL_CLUSTER.name}:
        on_it = tuple(each for each in node_types.values() if each.cluster == name)
        clusters[name] = replace(clusters[name], node_types=on_it)

    suites = {name: section(section(source, "suites"), name) for name in section(source, "suites")}
    reader = MatrixReader(root, {*node_types, *section(source, "node-types")}, problems)
    matrices = {name: reader.read(section(node, "matrix")) for name, node in suites.items()}
    problems += _suite_problems(suites) + _stray_placeholders(source, suites)
    if problems:
        raise BadInput(*in_file_order(problems))
    return Config(
        root=root,
        file=file,
        clusters=clusters,
        node_types=node_types,
        suites={name: build_suite(name, keys["suites"][name], matrices[name], suites[name].place) for name in suites},
        source=source,
        action=keys.get("action"),
        currency=keys.get("currency", Config.currency),
        kinds=tuple(keys.get("kinds", ())),
    )


def _named_entries(source: Map, key: str, problems: list[Problem]) -> dict[str, Map]:
    """Returns the clusters or the node types by name. An entry that is called `local` is reported and left out."""
    named = section(source, key)
    if "local" in named:
        problems.append(Problem("`local` is built in; choose another name", named["local"].place))
    return {name: section(named, name) for name in named if name != "local"}


def _stray_placeholders(source: Map, suites: dict[str, Map]) -> list[Problem]:
    """Finds the placeholders in keys that all cells share, which nothing would replace."""
    per_cell: list[Value] = [section(source, key) for key in ("clusters", "node-types", "images")]
    for suite in suites.values():
        per_cell += [section(suite, "defaults"), section(suite, "matrix"), *items(suite.get("paths"))]
        for steps in section(suite, "steps").values():
            per_cell += [step for step in items(steps) if isinstance(step, Map)]
    allowed = {id(text) for node in per_cell for text in texts(node)}
    message = "cannot hold a placeholder, since it is the same for all cells; write the value itself"
    return [Problem(message, text.place) for text in texts(source) if id(text) not in allowed and has_placeholder(text)]


def _suite_problems(suites: dict[str, Map]) -> list[Problem]:
    problems: list[Problem] = []
    by_slug: dict[str, str] = {}
    for name, node in suites.items():
        problems += suite_problems(node)
        other = by_slug.setdefault(Suite(name).slug, name)
        if other != name:
            problems.append(Problem(f"would share its workflow file with `{other}`; rename one", node.place))
    return problems


def provider_of(source: Map) -> str | None:
    """Returns the provider that a cluster names, or None if muster does not know it."""
    provider = source.get("provider")
    return str(provider) if isinstance(provider, str) and provider in registry.known() else None


def read_cluster(
    name: str, source: Map, root: Path, problems: list[Problem], *, unfilled: bool = False
) -> ClusterConfig:
    """Reads one entry of `clusters`, and adds its mistakes to `problems`.

    `unfilled` says that its placeholders have not been replaced yet.
    """
    provider = provider_of(source)
    if provider and (steps := source.keys() & PREPARE_KEYS.keys() - registry.known()[provider].cluster_keys.keys()):
        message = "works only on Kubernetes; move its commands to the job's `setup`, or to the suite's `steps`"
        problems += [Problem(message, locate(source, key)) for key in sorted(steps)]
        source = Map(source.place, (entry for entry in source.items() if entry[0] not in steps))
    keys = conform(source, schema.cluster(provider), problems, unfilled=unfilled)
    if holds_placeholder(keys.get("provider")):
        problems.append(Problem("cannot be a placeholder; define a cluster for each", locate(source, "provider")))
    options = {key: value for key, value in keys.items() if key not in schema.CLUSTER_KEYS}
    return ClusterConfig(name, provider or "", keys.get("namespace"), options, source.place, root)


def read_node_type(
    name: str, source: Map, clusters: Mapping[str, ClusterConfig], problems: list[Problem], *, unfilled: bool = False
) -> NodeType:
    """Reads one entry of `node-types`, and adds its mistakes to `problems`.

    While it is `unfilled`, a number or a choice that is a placeholder reads as its default.
    """
    cluster = source.get("cluster")
    provider = None
    if isinstance(cluster, str) and cluster in clusters:
        provider = clusters[cluster].provider or None
    elif isinstance(cluster, str) and cluster and not (unfilled and has_placeholder(cluster)):
        problems.append(Problem(f"there is no cluster `{cluster}`; {hint(cluster, clusters)}", cluster.place))
    found: list[Problem] = []
    keys = conform(source, schema.node_type(provider), found, unfilled=unfilled)
    if provider and not registry.known()[provider].makes_pools:
        message = f"the {provider} provider makes no nodes; remove this key to use the nodes that are there"
        found += [Problem(message, locate(source, key)) for key in ("machine", "spot") if keys.get(key)]
    elif keys.get("spot") and not keys.get("machine"):
        found.append(Problem("applies to a pool that muster makes; add `machine`", locate(source, "spot")))
    if keys.get("container-args") and not keys.get("container"):
        found.append(Problem("applies to containers; add `container: true`", locate(source, "container-args")))
    problems += found
    if found:
        return NodeType(name, "")

    def typed(key: str, kind: Any, default: Any) -> Any:
        return keys[key] if isinstance(keys.get(key), kind) else default

    return NodeType(
        name=name,
        cluster=keys["cluster"],
        machines=tuple(dict.fromkeys(keys.get("machine", ()))),
        gpus=typed("gpus", int, 0),
        whole_gpus=keys.get("gpu-resource", NVIDIA_GPU) in WHOLE_GPUS,
        spot=_SPOT.get(keys.get("spot"), "never"),
        price_per_hour=typed("price-per-hour", int | float, None),
        options={
            key: value for key, value in keys.items() if key in PLACEMENT_OPTIONS or key not in schema.NODE_TYPE_KEYS
        },
        place=source.place,
        reserved=bool(provider and registry.known()[provider].reserves_nodes),
        container=engine_of(keys.get("container")),
        runs_on=runners_of(keys.get("runs-on")),
    )
