"""Gives a test, through the fixtures, pools that it makes, resizes and runs jobs on."""

from __future__ import annotations

import functools
import itertools
import json
import os
import secrets
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.agent.threads import wait_until
from muster.config.load import load_config, parse_config
from muster.config.matrix import JOB, NODE_TYPE
from muster.core.context import detect
from muster.core.errors import BadInput
from muster.core.ownership import Owner
from muster.core.paths import find_config, repository_root
from muster.core.retry import Pending, until_done, with_retries
from muster.core.suggest import hint
from muster.core.threads import side_by_side
from muster.model.backend import Placement
from muster.model.config import LOCAL_CLUSTER, Config, Matrix, is_per_run
from muster.model.job import Nodes
from muster.model.plan import Cell, Lane, Selection
from muster.model.provider import Node, Ready, Shape
from muster.model.registry import known, open_provider
from muster.model.source import Map
from muster.plan.clusters import STAND_IN_JOB
from muster.plan.lanes import plan_lanes
from muster.run.deletion.by_tags import delete_tagged
from muster.run.lane import LaneRun, runs_on_runner
from muster.run.pool import LanePool
from muster.run.state import LaneState
from muster.testing.jobs import StartedJob
from muster.verdict.metrics.rules import baseline_files

SUITE = "pytest"


class Muster:
    """The value of the `muster` and `muster_session` fixtures."""

    def __init__(self, start: Path, node_type: str, folder: Path) -> None:
        self._planner, self._node_type, self._folder = Planner(start), node_type, folder
        self._pools: list[Pool] = []

    def __enter__(self) -> Muster:
        return self

    def __exit__(self, *exception: object) -> None:
        side_by_side(Pool.delete, self._pools)

    def pool(self, nodes: int = 1, *, wait: bool = True, node_type: str | None = None, lifetime: float = 7200) -> Pool:
        """Makes a pool, and with `wait` returns once its nodes are ready.

        Should pytest be killed, `muster sweep` removes the pool after `lifetime` seconds.
        """
        if nodes < 1:
            raise BadInput(f"a pool needs at least one node, not {nodes}")
        pool = Pool(self._planner, node_type or self._node_type, nodes, int(lifetime), self._folder)
        # Listed before anything is asked for, so that a pool which is only half made is removed too.
        self._pools.append(pool)
        pool._begin()
        if wait:
            pool.wait()
        return pool

    def pools(self) -> list[Pool]:
        """Returns this fixture's pools that exist, as far as the cloud knows."""
        return [pool for pool in self._pools if pool._exists()]


class _SharedPool(LanePool):
    """A cloud's pool that the test and each of its jobs poll, from their own threads.

    Once ready it stays so, since a fallback would take it from under a job.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._lock, self._was_ready = threading.RLock(), False

    def poll(self) -> Pending | Ready:
        with self._lock:
            state = Ready() if self._was_ready else super().poll()
            self._was_ready = isinstance(state, Ready)
            return state

    def mark_in_use(self) -> None:
        """Marks the pool only once it is ready: a job on some nodes can start while the others are on their way."""
        with self._lock:
            if self._was_ready:
                super().mark_in_use()

    def replace(self) -> None:
        with self._lock:
            self._was_ready = False
            super().replace()


class Pool:
    """A set of nodes on which a test runs jobs.

    On a node type without `machine`, nothing is made: the pool stands for nodes that are already there.
    """

    def __init__(self, planner: Planner, node_type: str, nodes: int, lifetime: int, folder: Path) -> None:
        self.size = nodes
        self._planner = planner
        # A cell without a real job, which says what the pool's cluster and node type are.
        self._base_cell = planner.cell(node_type)
        context, lane = planner.context, f"pool-{secrets.token_hex(4)}"
        self._owner = Owner(context.repo, context.run, context.attempt, SUITE, lane, lifetime)
        self._folder = folder / lane
        self._provider = open_provider(self._base_cell.cluster)
        self._cloud_pool: _SharedPool | None = None
        if self._provider.pools and self._base_cell.node_type.has_pool:
            shape = Shape(self._base_cell.node_type, Nodes(nodes, nodes), lifetime)
            self._cloud_pool = _SharedPool(self._provider.pools, shape, self._owner, self._folder)
        self._jobs: list[StartedJob] = []
        self._job_numbers = itertools.count(1)
        self._uses_this_machine = self._resized = self._deleted = False

    def __repr__(self) -> str:
        return f"<muster pool {self.name} of {self.size} x {self._base_cell.node_type.name}>"

    @property
    def name(self) -> str:
        return self._cloud_pool.request.name if self._cloud_pool else self._owner.lane

    def nodes(self) -> list[Node]:
        """Returns the pool's nodes, each with a `name`, an `address` and `ready`."""
        if not known()[self._base_cell.cluster.provider].remote:
            return [Node(f"local-{number}", "127.0.0.1", True) for number in range(0 if self._deleted else self.size)]
        return with_retries(lambda: self._access.nodes(self._placement()))

    def wait(self, timeout: float = 900) -> None:
        """Waits until the pool has `size` nodes, all ready. Raises TimeoutError after `timeout` seconds."""
        if wait_until(lambda: not self._waiting_for(), timeout, interval=0.5):
            return
        if missing := self._waiting_for():
            raise TimeoutError(f"{self!r} was not ready within {timeout:g} s: {missing}")

    def resize(self, nodes: int, *, wait: bool = True) -> None:
        if nodes < 0:
            raise BadInput(f"a pool cannot have {nodes} nodes")
        if self._cloud_pool and self._provider.pools:
            # Until it is ready, a cloud refuses changes, and a fallback would undo them.
            self.wait()
            with_retries(functools.partial(self._provider.pools.resize, self._cloud_pool.request, nodes), seconds=900)
        self.size, self._resized = nodes, True
        if wait:
            self.wait()

    def start(self, file: str | os.PathLike[str] | None = None, **keys: Any) -> StartedJob:
        """Submits a job file, or the job that `keys` describe, which by default runs on all of the pool's nodes.

        Keys are a job file's, with `_` for `-`. Beside a file they act as a suite's `defaults`.
        """
        if self._deleted:
            raise BadInput(f"{self!r} has been deleted")
        config = self._planner.config
        given = {name.replace("_", "-"): value for name, value in keys.items()}
        path = os.path.relpath(config.root / file, config.root) if file else None
        defaults = given if file else {"nodes": self.size, **given}
        cell = self._planner.cell(self._base_cell.node_type.name, path, defaults)
        if names := ", ".join(baseline_files(cell.job.settings.expect)):
            raise BadInput(
                f"expect.metrics: {names}: a baseline belongs to a cell of a suite, and a test's job is none; "
                "use `min` and `max`, or compare `result.metrics` in the test"
            )
        if cell.job.nodes.request:
            raise BadInput(f"{file} says which nodes to ask for, and this pool has its own; run it as a suite's job")
        cell = replace(cell, id=f"job-{next(self._job_numbers)}")
        if runs_on_runner(cell):
            self._uses_this_machine = True
            self.wait()
        folder = self._folder / "state" / cell.id
        state = LaneState(folder, config.root, self._folder, Selection(), self._planner.context, [cell.id])
        state.save()
        run = LaneRun(config, Lane(self._owner.lane, (cell,)), state)
        run.owner, run.provider, run.access, run.pool = self._owner, self._provider, self._access, self._cloud_pool
        self._jobs.append(StartedJob(run))
        return self._jobs[-1]

    def delete(self) -> None:
        """Cancels its jobs, and returns once they and the nodes are gone. Safe to repeat."""
        if self._deleted:
            return
        with ExitStack() as removals:
            providers = [self._provider]
            if self._uses_this_machine:
                providers.append(open_provider(LOCAL_CLUSTER))
            for provider in providers:
                removals.callback(delete_tagged, provider, self._owner.selector(), wait=True, force=True)
            side_by_side(StartedJob._stop, self._jobs)
        self._deleted = True

    def _begin(self) -> None:
        # A cluster that is made for each run is not a test's to make: nothing here would remove it.
        if not is_per_run(self._base_cell.cluster):
            until_done(lambda: self._provider.cluster.ensure(self._owner))
        self._access = with_retries(self._provider.cluster.connect)
        if self._cloud_pool:
            self._cloud_pool.begin()

    def _placement(self) -> Placement:
        if self._cloud_pool:
            return self._cloud_pool.request.placement
        return self._provider.existing_nodes(self._base_cell.node_type)

    def _waiting_for(self) -> str:
        """Says what is still missing, or returns "" if the pool is ready."""
        if self._cloud_pool and isinstance(state := self._cloud_pool.poll(), Pending):
            return state.message or "it is being made"
        if not (self._cloud_pool and self._resized):
            return ""
        nodes = self.nodes()
        ready = sum(node.ready for node in nodes)
        return "" if ready == len(nodes) == self.size else f"{ready} of its {len(nodes)} nodes are ready"

    def _exists(self) -> bool:
        if self._cloud_pool and self._provider.pools:
            return bool(with_retries(functools.partial(self._provider.pools.find, self._owner.selector())))
        return not self._deleted


class Planner:
    """Plans a test's jobs as cells, with the node types and clusters of the project's muster.yml.

    Without a muster.yml there is only the local node type.
    """

    def __init__(self, start: Path) -> None:
        if find_config(start):
            self.config = load_config(start)
        else:
            self.config = _config_of_job(repository_root(start), None, STAND_IN_JOB)
        self.context = detect(self.config.root)

    def cell(self, node_type: str, file: str | None = None, keys: Mapping[str, Any] = STAND_IN_JOB) -> Cell:
        config = self.config
        if node_type not in config.node_types:
            raise BadInput(f"muster.yml has no node type `{node_type}`; {hint(node_type, list(config.node_types))}")
        own = _config_of_job(config.root, file, keys)
        suite = replace(own.suites[SUITE], matrix=Matrix({**own.suites[SUITE].matrix.axes, NODE_TYPE: (node_type,)}))
        source = Map(config.source.place, {**config.source, "suites": own.source["suites"]}.items())
        # The fixture always removes its pools, whatever a job file's `keep` says.
        lanes = plan_lanes(replace(config, suites={SUITE: suite}, source=source), Selection(keep=0), self.context)
        if len(lanes) > 1:
            raise BadInput(f"`{file}` matches {len(lanes)} files; start one job at a time")
        return lanes[0].cells[0]


def _config_of_job(root: Path, file: str | None, keys: Mapping[str, Any]) -> Config:
    """Returns a config whose only suite runs this job file, or the job that `keys` describe."""
    suite = {"defaults": keys, **({"matrix": {JOB: [file]}} if file else {})}
    return parse_config(root, "start()", json.dumps({"suites": {SUITE: suite}}, default=str, ensure_ascii=False))
