"""Turns a command's options into the lanes that it is about."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from muster.config.load import load_config
from muster.core.context import RunContext, detect, known_run
from muster.core.errors import BadInput
from muster.core.paths import DEFAULT_RESULTS, find_config
from muster.model.config import Config
from muster.model.plan import Lane, Selection
from muster.model.provider import SlowToReach
from muster.model.registry import open_provider
from muster.plan.clusters import config_for_deleting, lanes_for_deleting
from muster.plan.lanes import plan_lanes
from muster.run.state import LaneState, current_lane, state_root, stored_lanes


@dataclass(frozen=True)
class Planned:
    """The lanes that a command acts on, with all that they were planned from."""

    config: Config
    selection: Selection
    context: RunContext
    lanes: list[Lane]
    out: Path
    # Whether the run's id names a run that exists, and was not just made up.
    run_is_known: bool


def plan_new_run(selection: Selection, inputs: Mapping[str, str], out: Path | None = None) -> Planned:
    """Plans a run that begins now."""
    config = load_config(Path.cwd())
    context = replace(detect(config.root, inputs), began=round(time.time(), 6))
    lanes = plan_lanes(config, selection, context)
    return Planned(config, selection, context, lanes, out or config.root / DEFAULT_RESULTS, known_run() is not None)


def begin_login(plan: Planned) -> None:
    """Has the first lane's login go on while the run gets ready. Whatever is wrong with it shows when it is needed."""
    with contextlib.suppress(BadInput, OSError):
        for lane in plan.lanes[:1]:
            if isinstance(provider := open_provider(lane.cluster), SlowToReach):
                provider.begin_login(lane.node_type)


def plan_earlier_run(
    selection: Selection,
    inputs: Mapping[str, str],
    *,
    run: str | None,
    repo: str | None,
    state: Path | None,
    out: Path | None = None,
    deleting: bool = False,
) -> Planned:
    """Plans a run again, taking what the options leave open from its stored state. `deleting` needs no job file."""
    config = config_for_deleting(Path.cwd()) if deleting else load_config(Path.cwd())
    context = detect(config.root, inputs)
    stored = [
        each
        for each in stored_lanes(state_root(config.root, state), run)
        if selection.suite in (None, each.selection.suite) and selection.lane in (None, each.selection.lane)
    ]
    if stored:
        newest = stored[0]
        context = replace(newest.context, inputs={**newest.context.inputs, **inputs})
        local, container = selection.local or newest.selection.local, selection.container or newest.selection.container
        selection, out = replace(selection, local=local, container=container), out or newest.out
        if selection == Selection(local=local, container=container):
            suites = {each.selection.suite for each in stored}
            # --run names all of a run, of which several lanes may be under way.
            whole = Selection(suites.pop() if len(suites) == 1 else None, local=local, container=container)
            selection = whole if run and len({each.selection.lane for each in stored}) > 1 else newest.selection
        # Its cells were not split into shards, so they have other lanes.
        selection = replace(selection, tests=newest.selection.tests)
    context = replace(context, run=run or context.run, repo=repo or context.repo)
    if deleting:
        lanes = lanes_for_deleting(config.root, selection, context, begun=bool(stored and selection.lane))
    else:
        lanes = plan_lanes(config, selection, context)
    known = bool(run or known_run() or stored)
    return Planned(config, selection, context, lanes, out or config.root / DEFAULT_RESULTS, known)


def lanes_with_or_without_shards(plan: Planned) -> list[Lane]:
    """Returns the plan's lanes, and those that its cells have in a run with `--test`, which does not split them."""
    wholes = {cell.whole_id: None for lane in plan.lanes for cell in lane.cells if cell.shard}
    if not wholes or not wholes.keys() >= set(plan.selection.cells):
        return plan.lanes
    config = replace(plan.config, suites={name: replace(each, shards=1) for name, each in plan.config.suites.items()})
    selection = replace(plan.selection, lane=None, cells=plan.selection.cells or tuple(wholes))
    return plan.lanes + plan_lanes(config, selection, plan.context)


def lane_under_way(state: Path | None, run: str | None = None) -> LaneState:
    """Returns the state of the lane that an earlier step began here."""
    found = find_config(Path.cwd())
    return current_lane(state_root(found[0] if found else Path.cwd(), state), run)
