"""The cells and lanes that a run consists of."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from muster.model.config import ClusterConfig, Combination, NodeType
from muster.model.images import Build
from muster.model.job import Job


@dataclass(frozen=True)
class Shard:
    """One of the `count` parts of a cell's tests. `index` starts at 1, and `cell` is the id of the whole."""

    cell: str
    index: int
    count: int

    @property
    def id(self) -> str:
        return f"{self.cell}_shard-{self.index}-of-{self.count}"


@dataclass(frozen=True)
class Cell:
    """One combination of a suite's matrix, with every placeholder replaced."""

    id: str
    suite: str
    matrix: Combination
    cluster: ClusterConfig
    node_type: NodeType
    job: Job
    # Moved to this machine by `--local`.
    rehearsed: bool = False
    # The suite's `paths`, for this cell.
    paths: tuple[str, ...] = ()
    # Built for the run, before the job starts.
    images: tuple[Build, ...] = ()
    # Those of the node type that the matrix names, also in a rehearsal.
    gpus: int = 0
    # The name under which the cluster is given the logins for `images`, if they need any.
    registry_logins: str | None = None
    shard: Shard | None = None
    # The ids that `--test` has narrowed it to.
    only_tests: tuple[str, ...] = ()

    @property
    def whole_id(self) -> str:
        """Its id before it was split into shards."""
        return self.shard.cell if self.shard else self.id

    def as_fallback(self) -> Cell:
        """Returns the cell as it runs on a cluster that lacks its job's operator."""
        return replace(self, job=self.job.fallback or self.job)


@dataclass(frozen=True)
class Lane:
    """Cells that run in turn on one pool. They share their suite, cluster, node type and number of nodes."""

    id: str
    cells: tuple[Cell, ...]

    @property
    def suite(self) -> str:
        return self.cells[0].suite

    @property
    def cluster(self) -> ClusterConfig:
        return self.cells[0].cluster

    @property
    def node_type(self) -> NodeType:
        return self.cells[0].node_type


@dataclass(frozen=True)
class Selection:
    """The part of a config that a command was asked for. Several values for one axis mean any of them."""

    suite: str | None = None
    only: tuple[tuple[str, str], ...] = ()
    lane: str | None = None
    cells: tuple[str, ...] = ()
    local: bool = False
    # Overrides each job's `keep`.
    keep: float | None = None
    # With `local`: rehearse in containers of each job's image.
    container: bool = False
    # Ids of pytest's tests. With any, cells run only these, and are not split into shards.
    tests: Sequence[str] = ()
