"""Finds bad input in all of a run's lanes before the first is paid for."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from muster.core import console
from muster.core.context import RunContext
from muster.core.errors import InfrastructureError
from muster.core.files import private_folder
from muster.core.paths import matching
from muster.model.backend import Payload
from muster.model.config import Config, steps_of
from muster.model.plan import Cell, Lane, Selection
from muster.model.registry import open_provider
from muster.plan.checking import check_jobs
from muster.plan.worst_case import check_budget
from muster.report import folder
from muster.run import around_lanes
from muster.run.baselines import look_up, warn_of_missing_baselines
from muster.run.lane import LaneRun, measures_coverage, musters_own_paths, payload_key, runs_on_runner
from muster.run.launches import check_secrets
from muster.run.payload import pack, snapshot_of
from muster.run.state import LaneIsBusy, LaneState, check_lane_folder, lane_folder, supervisor_of
from muster.verdict.metrics.limits import Baseline


def check_offline(config: Config, lanes: list[Lane], context: RunContext, states: Path, out: Path) -> None:
    """Checks the budget, secrets, extras, jobs and folders without any request.

    Raises BadInput, and creates nothing.
    """
    cells = [cell for lane in lanes for cell in lane.cells]
    check_budget(config, lanes)
    check_secrets(cells)
    for lane in lanes:
        open_provider(lane.cluster)  # a missing extra shows here
    check_jobs(lanes)
    check_results_folder(out, cells)
    for state in (lane_folder(states, context, lane.id) for lane in lanes):
        check_lane_folder(state)
        if supervisor_of(state) is not None:
            raise LaneIsBusy
    warn_of_missing_baselines(config.root, cells)


def check_results_folder(out: Path, cells: Sequence[Cell]) -> None:
    folder.check(out, [cell.id for cell in cells], coverage=measures_coverage(cells))


def warn_of_missing_includes(root: Path, cells: Sequence[Cell]) -> None:
    """Warns of a `checkout.include` that matches nothing. It is no error, since a later step may make the files."""
    checkouts = [cell.job.settings.checkout for cell in cells if not steps_of(cell.cluster, "prepare")]
    for pattern in dict.fromkeys(pattern for each in checkouts if each for pattern in each.include):
        if not matching(root, pattern):
            console.warning(f"checkout.include: nothing matches `{pattern}` yet, and `job launch` will need it")


def check_with_clusters(config: Config, lanes: Sequence[Lane], context: RunContext, out: Path) -> None:
    """Raises BadInput for a job that its cluster would refuse. Any other failure is left for its lane to meet."""
    ready: dict[str, bool] = {}
    for lane in lanes:
        with tempfile.TemporaryDirectory(dir=private_folder()) as scratch:
            run = LaneRun(config, lane, LaneState(Path(scratch), config.root, out, Selection(), context, []))
            cluster = repr(lane.cluster)
            try:
                if cluster not in ready:
                    ready[cluster] = run.provider.cluster.ensure(run.owner) is None
                if ready[cluster]:
                    run.access = run.provider.cluster.connect()
                    run.pin_images()
                    for cell in (cell for cell in run.lane.cells if not runs_on_runner(cell)):
                        run.backend_for(cell).check(run.launch_of(cell))
            except InfrastructureError:
                ready[cluster] = False


class Payloads(contextlib.ExitStack):
    """The checkouts of a whole run, packed once, so that an edit during the run reaches none of its lanes.

    They are open files without a name, which not even SIGKILL leaves behind.
    """

    def __init__(self, root: Path, states: Path, out: Path) -> None:
        super().__init__()
        self._root, self._states, self._out = root, states, out
        self._packed: dict[str, tuple[Payload, dict[str, IO[bytes]]]] = {}
        self._baselines: dict[str, dict[str, dict[str, Baseline]]] = {}

    def pack(self, lanes: Sequence[Lane]) -> None:
        """Packs each checkout that these lanes need, and that is not packed yet. Raises BadInput."""
        excluded = musters_own_paths(self._out, self._states)
        cells = [cell for lane in lanes for cell in lane.cells]
        results = self._out if measures_coverage(cells) else None
        for lane in lanes:
            self._baselines[lane.id] = look_up(self._root, lane.cells)
            extra = around_lanes.prepared_files(lane)
            for cell in lane.cells:
                if (key := payload_key(cell)) not in self._packed:
                    with tempfile.TemporaryDirectory(dir=private_folder()) as scratch:
                        checkout = cell.job.settings.checkout
                        made = pack(
                            self._root,
                            checkout,
                            Path(scratch),
                            exclude=excluded,
                            extra=extra,
                            results=results,
                            cells=cells,
                        )
                        paths = [made.path, *([snapshot_of(made.path)] if results else [])]
                        self._packed[key] = (made, {path.name: self.enter_context(path.open("rb")) for path in paths})

    def give_to(self, run: LaneRun) -> LaneRun:
        """Copies the lane's payloads and baselines into its state."""
        run.state.baselines = self._baselines[run.lane.id]
        for key in {payload_key(cell) for cell in run.remaining()}:
            payload, files = self._packed[key]
            for name, content in files.items():
                content.seek(0)
                with (run.state.folder / name).open("wb") as copy:
                    shutil.copyfileobj(content, copy, 1 << 20)
            run.state.payloads[key] = (str(run.state.folder / payload.path.name), payload.size, payload.sha256)
        run.state.save()
        return run
