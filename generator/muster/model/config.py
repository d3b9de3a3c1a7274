"""Holds muster.yml as typed values. Durations are seconds; paths are POSIX and relative to the repository's root."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from muster.core.context import RunContext
from muster.core.durations import parse_duration
from muster.core.errors import Place
from muster.core.ownership import Owner, digest, slug
from muster.model.source import Map

# An axis's value is its source text, or an object of such values.
AxisValue = str | Mapping[str, Any]
Combination = Mapping[str, AxisValue]
# A label, several labels, or a runner group, as in a workflow.
RunsOn = str | tuple[str, ...] | Mapping[str, Any]

Phase = Literal["prepare", "teardown"]
ACTIONS: dict[Phase, tuple[str, ...]] = {"prepare": ("run", "manifests", "wait"), "teardown": ("run", "delete")}
# Seconds between two tries of a step, at most.
LONGEST_PAUSE = 60
# What `container: true` asks for.
ANY_ENGINE = "any"


@dataclass(frozen=True)
class ClusterConfig:
    """One of the `clusters`. `options` holds the keys that its platform reads, spelt as in the file."""

    name: str
    provider: str
    namespace: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    place: Place | None = field(default=None, compare=False)
    # The repository's root, for options that name a file.
    root: Path | None = field(default=None, compare=False)
    # All node types on it as the file has them, for a platform whose node types list the machines to search.
    node_types: tuple[NodeType, ...] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class NodeType:
    """One of the `node-types`. `options` holds the keys that its platform reads, spelt as in the file."""

    name: str
    cluster: str
    machines: tuple[str, ...] = ()
    gpus: int = 0
    # Whether `gpus` counts whole NVIDIA or AMD GPUs, which a node's driver can be asked about.
    whole_gpus: bool = True
    spot: Literal["never", "prefer", "always"] = "never"
    price_per_hour: float | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    place: Place | None = field(default=None, compare=False)
    # Whether a lane reserves some of the cluster's own nodes.
    reserved: bool = False
    # The engine that runs the job's image on each node, or ANY_ENGINE. Kubernetes needs none.
    container: str | None = None
    # The runners on which a workflow puts its lanes, in place of the suite's.
    runs_on: RunsOn | None = None

    @property
    def has_pool(self) -> bool:
        """Whether each lane gets nodes of its own. If not, its jobs go to nodes that are already there."""
        return bool(self.machines) or self.reserved


LOCAL_CLUSTER = ClusterConfig("local", "local")
LOCAL_NODE_TYPE = NodeType("local", "local")


@dataclass(frozen=True)
class Matrix:
    """A suite's matrix, with its job globs expanded and its job paths normalised."""

    axes: Mapping[str, tuple[AxisValue, ...]] = field(default_factory=dict)
    include: tuple[Combination, ...] = ()
    exclude: tuple[Combination, ...] = ()


@dataclass(frozen=True)
class Triggers:
    """The events that start a suite. A mapping holds GitHub's own filters, each as a list, and None means off."""

    push: Mapping[str, tuple[str, ...]] | None = None
    pull_request: Mapping[str, tuple[str, ...]] | None = None
    label: str | None = None
    merge_group: bool = False
    workflow_call: bool = False
    # Cron lines, or the words hourly, nightly and weekly.
    schedules: tuple[str, ...] = ()
    # How a pull request from a fork gets tested.
    forks: Literal["never", "run", "reviewed"] = "never"


@dataclass(frozen=True)
class Input:
    """A value that whoever starts a run may choose."""

    default: str = ""
    description: str = ""
    options: tuple[str, ...] = ()


@dataclass(frozen=True)
class Codecov:
    """How a suite's merged coverage is uploaded to Codecov."""

    flags: tuple[str, ...] = ()
    token_secret: str = "CODECOV_TOKEN"


@dataclass(frozen=True)
class Suite:
    """A matrix of jobs, with one workflow and one check."""

    name: str
    matrix: Matrix = field(default_factory=Matrix)
    triggers: Triggers = field(default_factory=Triggers)
    inputs: Mapping[str, Input] = field(default_factory=dict)
    shards: int = 1
    max_parallel: int | None = None
    paths: tuple[str, ...] | None = None
    reuse: bool = False
    budget: float | None = None
    codecov: Codecov | None = None
    runs_on: RunsOn = "ubuntu-24.04"
    runner_container: str | None = None
    checkout_secret: str | None = None
    environment: str | None = None
    cleanup_environment: str | None = None
    steps_before: tuple[Mapping[str, Any], ...] = ()
    steps_after: tuple[Mapping[str, Any], ...] = ()
    place: Place | None = field(default=None, compare=False)

    @property
    def slug(self) -> str:
        """The name as it appears in file names and ids. No two suites of a config share one."""
        return slug(self.name) or digest(self.name)


@dataclass(frozen=True)
class Config:
    """A whole muster.yml, with its placeholders still in place. A Cell has them replaced."""

    root: Path
    file: str
    clusters: Mapping[str, ClusterConfig]
    node_types: Mapping[str, NodeType]
    suites: Mapping[str, Suite]
    source: Map = field(compare=False, repr=False)
    action: str | None = None
    currency: str = "USD"
    kinds: tuple[Mapping[str, Any], ...] = ()


@dataclass(frozen=True)
class Step:
    """One step of a cluster's `prepare` or `teardown`. It has one of `run`, `manifests`, `wait` and `delete`."""

    name: str
    run: str | None = None
    manifests: Sequence[str] = ()
    wait: Sequence[str] = ()
    delete: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Sequence[str] = ()
    namespace: str | None = None
    outputs: Sequence[str] = ()
    retries: int = 0
    timeout: float = 900

    @property
    def worst_seconds(self) -> float:
        """How long the step takes if every try runs into its timeout."""
        return (1 + self.retries) * self.timeout + self.retries * LONGEST_PAUSE


def steps_of(cluster: ClusterConfig, phase: Phase) -> list[Step]:
    return [_step(keys, f"{phase} {number}") for number, keys in enumerate(cluster.options.get(phase, ()), 1)]


def _step(keys: Mapping[str, Any], position: str) -> Step:
    read: dict[str, Any] = {"name": f"{position}: {keys['name']}" if "name" in keys else position}
    if "timeout" in keys:
        read["timeout"] = parse_duration(keys["timeout"])
    return Step(**{**keys, **read})


def with_engine(cluster: ClusterConfig, engine: str) -> ClusterConfig:
    """Returns a cluster on this machine whose jobs are containers of this engine, or of ANY_ENGINE.

    Only such a one asks an engine anything, so a job without containers waits for none.
    """
    return replace(cluster, options={**cluster.options, "container": engine})


def is_per_run(cluster: ClusterConfig) -> bool:
    """Returns whether muster makes this cluster for each run, and deletes it afterwards."""
    return "ephemeral" in cluster.options


def for_run(cluster: ClusterConfig, context: RunContext, suite: str = "") -> ClusterConfig:
    """Gives an `ephemeral` cluster its name: the same in all lanes of a suite's attempt, and another in a re-run.

    Lanes whose placeholders make different clusters get different names. A `name` in the file is only a hint.
    """
    if not is_per_run(cluster):
        return cluster
    owner = Owner(context.repo, context.run, context.attempt, suite, lane="")
    made_of = json.dumps(dict(cluster.options), sort_keys=True, default=str)
    name = owner.name(cluster.name, made_of, hint=cluster.options.get("name", cluster.name), limit=32)
    return replace(cluster, options={**cluster.options, "name": name})
