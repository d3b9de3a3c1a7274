"""One lane as a step sees it: its plan, its state, and the way to its nodes."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from muster.config.load import load_config
from muster.core.context import source_digest
from muster.core.ownership import Owner, digest
from muster.core.retry import with_retries
from muster.model.backend import Backend, Launch, Payload, Placement
from muster.model.config import LOCAL_CLUSTER, Config, steps_of
from muster.model.plan import Cell, Lane
from muster.model.provider import Access, Provider
from muster.model.registry import open_provider
from muster.plan.lanes import plan_lanes
from muster.plan.worst_case import lane_shape
from muster.report.coverage.totals import SOURCES
from muster.report.folder import own_paths
from muster.run import around_lanes, launches
from muster.run.payload import pack, snapshot_of
from muster.run.pool import LanePool
from muster.run.state import LaneState, all_lanes


class LaneRun:
    """A lane that is under way. Every step takes one, and any process can make it again from the stored state."""

    def __init__(self, config: Config, lane: Lane, state: LaneState) -> None:
        self.config, self.lane, self.state = config, lane, state
        self.owner = launches.owner_of(lane, state.context)
        self.provider = open_provider(lane.cluster)
        # Cancels the current job, for a caller that runs the steps in a thread, which no signal reaches.
        self.cancelled = threading.Event()

    @classmethod
    def resume(cls, state: LaneState) -> LaneRun:
        """Plans the lane again from the state that an earlier step left."""
        config = load_config(state.root)
        run = cls(config, plan_lanes(config, state.selection, state.context)[0], state)
        if state.remaining:
            run.pin_images()
        return run

    def pin_images(self) -> None:
        """Names the lane's images by digest, after building those that no earlier step has."""
        self.lane = around_lanes.with_images(self.state.root, self.lane, self.state.context, self.state.folder)

    @cached_property
    def access(self) -> Access:
        return with_retries(self.provider.cluster.connect)

    @cached_property
    def pool(self) -> LanePool | None:
        """The lane's pool, or None on nodes that are already there."""
        pools, node_type = self.provider.pools, self.lane.node_type
        if pools is None or not node_type.has_pool:
            return None
        return LanePool(pools, lane_shape(self.lane), self.owner, self.state.folder)

    @property
    def placement(self) -> Placement:
        return self.pool.request.placement if self.pool else self.provider.existing_nodes(self.lane.node_type)

    def remaining(self) -> list[Cell]:
        """Returns the cells that have no result yet. It is the first one's turn."""
        cells = (cell for cell in self.lane.cells if cell.id in self.state.remaining)
        return [cell.as_fallback() if cell.id in self.state.fallbacks else cell for cell in cells]

    def results_of(self, cell: Cell) -> Path:
        return self.state.out / cell.id

    def access_for(self, cell: Cell) -> Access:
        """Returns the way to where the cell's job runs, which for a runner script is this machine."""
        return open_provider(LOCAL_CLUSTER).cluster.connect() if runs_on_runner(cell) else self.access

    def backend_for(self, cell: Cell) -> Backend:
        return self.access_for(cell).backend(cell.job.workload)

    def launch_of(self, cell: Cell) -> Launch:
        """Returns the Launch of the cell's current try."""
        state = self.state
        name = launches.job_name(cell, self.owner, state.progress.submission)
        folder = state.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        launch = launches.build_launch(
            cell,
            self.owner,
            self.placement,
            name=name,
            now=time.time(),
            token=state.token,
            root=state.root,
            folder=folder,
        )
        later = (each.job.workload.main_image() for each in self.remaining()[1:])
        downloads = downloads_name(self.lane, cell, self.owner)
        return replace(launch, next_image=next(filter(None, later), None), downloads_name=downloads)

    def payload_for(self, cell: Cell) -> Payload:
        """Returns the archive that the cell's nodes get. It is packed once for all cells that need the same."""
        state, key = self.state, payload_key(cell)
        if key not in state.payloads:
            excluded = musters_own_paths(state.out, state.folder.parent)
            # What `prepare` does to tracked files is no change of the code: it happens in only one of a run's lanes.
            if not steps_of(cell.cluster, "prepare"):
                state.source = source_digest(state.root, excluded)
            checkout, extra = cell.job.settings.checkout, around_lanes.prepared_files(self.lane)
            cells = self.lane.cells
            results = state.out if measures_coverage(cells) else None
            packed = pack(
                state.root, checkout, state.folder, exclude=excluded, extra=extra, results=results, cells=cells
            )
            state.payloads[key] = (str(packed.path), packed.size, packed.sha256)
            state.save()
        path, size, sha256 = state.payloads[key]
        snapshot, stored = snapshot_of(Path(path)), self.results_of(cell) / SOURCES
        if measures_coverage([cell]) and snapshot.exists() and stored.parent.is_dir():
            shutil.copyfile(snapshot, stored)
        return Payload(Path(path), size, sha256)


def measures_coverage(cells: Iterable[Cell]) -> bool:
    return any(cell.job.settings.coverage for cell in cells)


def downloads_name(lane: Lane, cell: Cell, owner: Owner) -> str:
    """Returns a name for the lane's downloads, or nothing unless this cell and another of the lane may install."""
    if not _may_install(cell) or sum(map(_may_install, lane.cells)) < 2:
        return ""
    # On the node, a PIP_NO_CACHE_DIR from `pod` or `container-args` would pass for the image's, and be dropped.
    if "_NO_CACHE" in repr((cell.job.settings.options, cell.node_type.options)):
        return ""
    return owner.name("downloads", owner.began, hint="downloads", limit=40)


def _may_install(cell: Cell) -> bool:
    settings = cell.job.settings
    has_commands = any(role.pytest is None for role in cell.job.workload.agent_roles())
    return bool(settings.setup or settings.packages or settings.python or has_commands)


def payload_key(cell: Cell) -> str:
    """Returns a key that is the same for cells whose nodes get the same files."""
    return digest(repr((cell.job.settings.checkout, [step.outputs for step in steps_of(cell.cluster, "prepare")])))


def musters_own_paths(out: Path, states: Path) -> list[Path]:
    """Returns muster's own files in these two folders, which may also hold source."""
    return [*own_paths(out), *(state.folder for state in all_lanes(states))]


def runs_on_runner(cell: Cell) -> bool:
    return cell.job.workload.on_runner


def providers_of(lane: Lane, opened: Provider | None = None) -> list[Provider]:
    """Returns every provider that can hold something of the lane's. A runner script adds this machine."""
    also_here = any(map(runs_on_runner, lane.cells)) and lane.cluster.provider != LOCAL_CLUSTER.provider
    return [opened or open_provider(lane.cluster), *([open_provider(LOCAL_CLUSTER)] if also_here else [])]
