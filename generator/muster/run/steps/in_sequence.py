"""Takes each lane through all the steps, for `muster run`: in turn, or side by side in processes of their own.

Only a signal interrupts an SDK's call in time to delete, which is why lanes do not share a process.
"""

from __future__ import annotations

import itertools
import queue
import signal
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import wait as wait_for
from pathlib import Path
from typing import IO, TextIO

from muster.core import console
from muster.core.console.screen import SCREEN
from muster.core.context import RunContext, on_github, source_digest
from muster.core.errors import (
    BadInput,
    Cancelled,
    CancelledWithLeftovers,
    InfrastructureError,
    LaneAbandoned,
    MusterError,
)
from muster.core.files import remove_tree
from muster.core.threads import in_background, side_by_side
from muster.model.config import Config, steps_of
from muster.model.plan import Cell, Lane, Selection
from muster.model.registry import known, must_take_turns
from muster.model.result import exit_code, worst_exit_code
from muster.plan.matrix import outlines_of
from muster.plan.parts import most_shards, room_for_shards
from muster.report.discovery import FoundResults
from muster.report.folder import FolderIsBusy
from muster.report.publishing import merge_into, publish, red_if_stopped, write_red
from muster.run import around_lanes
from muster.run.deletion.on_interrupt import deleting_on_failure, supervising
from muster.run.lane import LaneRun, musters_own_paths
from muster.run.preflight import Payloads, check_offline, check_results_folder, check_with_clusters
from muster.run.results import claim_cells, own_results
from muster.run.selection import keep_durations, read_durations
from muster.run.signals import cancellable
from muster.run.steps.create_pool import create_pool, open_lane
from muster.run.steps.delete_pool import delete_lanes, is_narrowed
from muster.run.steps.stream_logs import wait_for_jobs

# Not `-m`, which would let a module in the user's checkout take a library's place.
_ENTRY = "import sys; sys.path[:] = {!r}; from muster.cli import main; main()"


def run_lanes(
    config: Config,
    lanes: list[Lane],
    selection: Selection,
    context: RunContext,
    states: Path,
    out: Path,
    parallel: int | None = None,
    *,
    may_move: bool = False,
) -> int:
    """Runs the suites in turn, and returns the exit code. With `may_move`, the results may go beside a busy `out`."""
    root, cells = config.root, [cell for lane in lanes for cell in lane.cells]
    # `prepare` may make files that are to be shipped.
    prepared = [lane for lane in lanes if steps_of(lane.cluster, "prepare")]
    narrowed, codes = is_narrowed(selection) or bool(selection.tests), []
    with cancellable(), Payloads(root, states, out) as payloads:
        with red_if_stopped(out):
            check_offline(config, lanes, context, states, out)
            durations = read_durations(root, cells)
            source = source_digest(root, musters_own_paths(out, states))
            payloads.pack([lane for lane in lanes if lane not in prepared])
            out = _claim_folder(out, cells, context, source, may_move)

        def own() -> FoundResults:
            return own_results(out, cells, context)

        def opened(lane: Lane) -> LaneRun:
            run = open_lane(config, lane, selection, context, states, out, source)
            keep_durations(durations, run.state.folder)
            return payloads.give_to(run)

        # This is what stays if muster is killed.
        write_red(out, FoundResults(), {"The run has not reached its end.": MusterError.exit_code})
        totals, faults = None, {}
        with red_if_stopped(out, own):
            try:
                with around_lanes.whole_run(root, lanes, context, narrowed=narrowed):
                    payloads.pack(prepared)
                    # A lane that is alone finds out for itself.
                    if len(lanes) > 1:
                        check_with_clusters(config, lanes, context, out)
                    for _, members in itertools.groupby(lanes, lambda lane: lane.suite):
                        of_suite = list(members)
                        if (window := _window(config, of_suite, parallel)) > 1:
                            codes += run_side_by_side(map(opened, of_suite), window)
                            # A lane whose process was killed has not deleted its nodes.
                            if any(codes):
                                codes.append(_delete(of_suite, context, out, wait=False))
                        else:
                            codes += map(finish_lane, map(opened, of_suite))
                    # Pools take minutes to go, so the results are merged meanwhile.
                    whole = _whole_suites(config, cells)
                    merged = merge_into(root, out, own().cells, partial=narrowed, from_artifacts=False, whole=whole)
                    codes.append(_delete([lane for lane in lanes if lane.node_type.has_pool], context, out, wait=True))
                    totals = merged
            except MusterError as error:
                if totals is None:
                    raise
                # `teardown` has failed, or a cluster's deletion, which must not cost the report.
                faults[str(error)] = error.exit_code
            findings = own()
            if any(codes) and not (findings.missing or exit_code(findings.results)):
                faults["A lane or its deletion did not end well. The run's log says why."] = worst_exit_code(codes)
            return worst_exit_code([*codes, publish(root, out, findings, totals, faults, partial=narrowed)])


def _whole_suites(config: Config, cells: list[Cell]) -> list[str]:
    """Returns the suites that have no other cells than these. The merge itself sees whether a shard is absent."""
    chosen, suites = {cell.whole_id for cell in cells}, {cell.suite for cell in cells}
    return [suite for suite in suites if all(outline.id in chosen for outline in outlines_of(config.suites[suite]))]


def _claim_folder(out: Path, cells: list[Cell], context: RunContext, source: str, may_move: bool) -> Path:
    """Returns the results folder: `out`, or one beside it if another run has some of these cells there."""
    place, number = out, 1
    while True:
        try:
            claim_cells(place, cells, context, source)
        except FolderIsBusy:
            if not may_move:
                raise
            number += 1
            place = out.with_name(f"{out.name}-{number}")
            check_results_folder(place, cells)
        else:
            if place != out:
                console.notice(f"another run is at work in {out.name}, so this one's results go to {place.name}")
            return place


def _window(config: Config, lanes: list[Lane], asked: int | None) -> int:
    """Returns how many of a suite's lanes run at once."""
    if must_take_turns(lane.cluster for lane in lanes):
        return 1
    # `max-parallel` was chosen for the cluster, not for the one machine that a rehearsal has.
    cells = [cell for lane in lanes for cell in lane.cells]
    if cells[0].rehearsed:
        return min(asked or 1, len(lanes))
    # Shards are meant to run side by side, but not on the same GPUs.
    share_gpus = any(cell.gpus and not known()[cell.cluster.provider].remote for cell in cells)
    usual = 1 if share_gpus else min(most_shards(cells), room_for_shards(cells) or len(lanes))
    return min(asked or config.suites[lanes[0].suite].max_parallel or usual, len(lanes))


def finish_lane(run: LaneRun) -> int:
    """Takes an opened lane through its cells, and asks for its deletion. Returns 0 unless that fails."""
    lane, context, out = run.lane, run.state.context, run.state.out
    code = 0
    with supervising(run):
        try:
            with deleting_on_failure(run):
                create_pool(run, wait=False)
                wait_for_jobs(run)
                code = _delete([lane], context, out, wait=not lane.node_type.has_pool)
        except LaneAbandoned:
            _delete([lane], context, out, wait=not lane.node_type.has_pool)
        finally:
            remove_tree(run.state.folder)
    return code


def _delete(lanes: list[Lane], context: RunContext, out: Path, *, wait: bool) -> int:
    """Deletes the lanes' nodes, and returns the exit code after printing any failure."""
    try:
        delete_lanes(lanes, context, out, whole_suites=False, wait=wait)
    except InfrastructureError as error:
        console.error(str(error))
        return error.exit_code
    return 0


def run_side_by_side(runs: Iterable[LaneRun], window: int) -> list[int]:
    """Runs each lane in a process of its own, `window` at once, and returns the exit codes.

    A lane is taken from `runs` only when there is room for it.
    """
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    children: list[subprocess.Popen[bytes]] = []
    codes: list[int] = []
    watchers, waiting = [], iter(runs)
    try:
        while True:
            if len(children) - len(codes) < window and (run := next(waiting, None)):
                children.append(_start(run))
                watchers.append(in_background(_watch, children[-1], run.lane.id, ended))
            elif len(codes) < len(children):
                codes.append(ended.get())
            else:
                break
    except BaseException as error:
        for child in children:
            child.send_signal(signal.SIGTERM)
        wait_for(watchers)
        if isinstance(error, Cancelled) and any(child.wait() == MusterError.exit_code for child in children):
            raise CancelledWithLeftovers from None
        raise
    for watcher in watchers:
        watcher.result()
    return codes


def _start(run: LaneRun) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _ENTRY.format(sys.path), "job", "finish", str(run.state.folder)]
    # Nothing is written to its input, whose end tells the lane that this process is gone.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def _watch(child: subprocess.Popen[bytes], lane: str, ended: queue.SimpleQueue[int]) -> None:
    """Passes on a lane's output until its process ends, and then puts its exit code into `ended`."""
    try:
        side_by_side(lambda streams: _relay(*streams, lane), [(child.stdout, sys.stdout), (child.stderr, sys.stderr)])
    finally:
        code = child.wait()
        assert child.stdin
        child.stdin.close()
        ended.put(code if code in (0, BadInput.exit_code, Cancelled.exit_code) else MusterError.exit_code)


def _relay(source: IO[bytes] | None, target: TextIO, lane: str) -> None:
    """Prints a lane's lines behind its name. The lane has defused its text, so a workflow command in it is its own."""
    assert source
    with source:
        for raw in source:
            line = raw.decode(target.encoding or "utf-8", "replace").removesuffix("\n")
            if not (on_github() and line.startswith("::")):
                SCREEN.write(target, f"{lane} | {line}")
            elif not line.startswith(("::group::", "::endgroup::")):  # groups cannot overlap
                SCREEN.write(target, line)
