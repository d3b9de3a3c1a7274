"""Plans the lanes that a command works on, from the config and the selection."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

from muster.config.matrix import NODE_TYPE
from muster.config.validation import in_file_order
from muster.core.context import RunContext
from muster.core.errors import BadInput, Problem
from muster.core.suggest import hint
from muster.model.config import Config, Suite
from muster.model.plan import Cell, Lane, Selection
from muster.model.registry import known
from muster.plan.cells import CellBuilder
from muster.plan.matrix import CellOutline, check_inputs, narrow, outlines_of, select_suites
from muster.plan.parts import most_shards, whole_id
from muster.plan.worst_case import MAX_LANE_SECONDS, cell_seconds, running_seconds


def plan_lanes(config: Config, selection: Selection, context: RunContext) -> list[Lane]:
    """Returns the selected lanes, at least one, or raises BadInput with the mistakes of all the cells.

    Narrowing the selection takes cells out of lanes, and never moves one to another lane.
    """
    suites = select_suites(config, selection)
    check_inputs(suites, context.inputs)
    outlines = {suite.name: outlines_of(suite) for suite in suites}
    everything = [outline for each in outlines.values() for outline in each]
    # Whether a cell has shards shows only once its job is read, so until then a shard's id stands for the whole.
    split = {outline.id for outline in everything if outline.suite.shards > 1}
    _check_names_are_free(everything, split)
    wholes = {name: whole_id(name) if whole_id(name) in split else name for name in selection.cells}
    wanted = {outline.id for outline in narrow(everything, replace(selection, cells=tuple(wholes.values())))}
    lane_names = (selection.lane, whole_id(selection.lane)) if selection.lane else ()

    builder = CellBuilder(config, selection, context)
    problems: list[Problem] = []
    lanes: list[Lane] = []
    for suite in suites:
        of_suite = outlines[suite.name]
        if not suite.reuse:
            chosen = [each for each in of_suite if each.id in wanted and (not lane_names or each.id in lane_names)]
            lanes += [Lane(cell.id, (cell,)) for cell in _build_cells(builder, chosen, of_suite, problems)]
        elif any(outline.id in wanted for outline in of_suite):
            lanes += split_into_lanes(suite, _build_cells(builder, of_suite, of_suite, problems))
    if problems:
        raise BadInput(*in_file_order(problems))

    cells = [cell for lane in lanes for cell in lane.cells if cell.whole_id in wanted]
    asked = {cell.id for cell in _asked_for(cells, selection, wholes)}
    narrowed = [replace(lane, cells=tuple(cell for cell in lane.cells if cell.id in asked)) for lane in lanes]
    if found := [lane for lane in narrowed if lane.cells and selection.lane in (None, lane.id)]:
        return found
    built = {cell.whole_id for lane in lanes for cell in lane.cells}
    ids = [lane.id for lane in lanes] + [each.id for each in everything if not (each.suite.reuse or each.id in built)]
    if selection.lane in ids:
        raise BadInput(f"lane {selection.lane} has none of the cells that were asked for")
    raise BadInput(f"there is no lane `{selection.lane}`; {hint(selection.lane or '', ids)}")


def _check_names_are_free(outlines: Sequence[CellOutline], split: set[str]) -> None:
    for outline in outlines:
        if outline.id != whole_id(outline.id) and whole_id(outline.id) in split:
            message = f"the cell {outline.id} has the id of a shard of {whole_id(outline.id)}; change its matrix value"
            raise BadInput(Problem(message, outline.suite.place))


def _asked_for(cells: Sequence[Cell], selection: Selection, wholes: Mapping[str, str]) -> Sequence[Cell]:
    """Returns the cells that can have a test of `--test`, or else that `--cell` names or splits. Raises BadInput."""
    if selection.tests:
        # The process of one lane has all the run's ids, of which some may be another lane's.
        held = {test for cell in cells for test in cell.only_tests}
        if (unknown := [test for test in selection.tests if test not in held]) and not (selection.lane and held):
            raise BadInput(
                f"--test: no cell can have `{unknown[0]}`. "
                "It needs a job with `pytest`, or an entry of `pytest-each` that holds the test"
            )
        return [cell for cell in cells if cell.only_tests]
    ids = [cell.id for cell in cells]
    for name, whole in wholes.items():
        if name != whole and name not in ids and any(cell.whole_id == whole for cell in cells):
            raise BadInput(f"there is no cell `{name}`; {hint(name, ids)}")
    return [cell for cell in cells if not wholes or cell.id in wholes or cell.whole_id in wholes]


def _build_cells(
    builder: CellBuilder, chosen: list[CellOutline], of_suite: list[CellOutline], problems: list[Problem]
) -> list[Cell]:
    siblings = [outline.matrix for outline in of_suite]
    cells = []
    for outline in chosen:
        try:
            for cell in builder.build_parts(outline, siblings):
                cells.append(cell)
                known()[cell.cluster.provider].check_cell(cell)
        except BadInput as error:
            problems += error.problems
    return cells


def split_into_lanes(suite: Suite, cells: Sequence[Cell]) -> list[Lane]:
    """Splits a suite's cells into lanes, as `reuse` does.

    There are `max-parallel` lanes, and more only where nodes differ or a lane could overrun its limit. Without that
    key, the same nodes get one lane, or one for each shard.
    """
    groups = _grouped_by_nodes(cells)
    counts = [_fewest_lanes(group) for group in groups]
    if not suite.max_parallel:
        counts = [max(count, most_shards(group)) for count, group in zip(counts, groups, strict=True)]
    for _ in range(min(suite.max_parallel or 1, len(cells)) - sum(counts)):
        divisible = [index for index, group in enumerate(groups) if counts[index] < len(group)]
        counts[max(divisible, key=lambda index: _seconds(groups[index]) / counts[index])] += 1
    shares = [share for group, count in zip(groups, counts, strict=True) for share in _balanced(group, count)]
    return [Lane(f"{suite.slug}_lane-{number}", tuple(share)) for number, share in enumerate(shares, 1)]


def _grouped_by_nodes(cells: Sequence[Cell]) -> list[list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        # The axis keeps cells apart under `--local` as well, where they all have the same node type.
        needs = (cell.matrix.get(NODE_TYPE, "local"), cell.cluster, cell.node_type, cell.job.nodes)
        groups.setdefault(repr(needs), []).append(cell)
    return list(groups.values())


def _fewest_lanes(cells: Sequence[Cell]) -> int:
    def is_enough(count: int) -> bool:
        return all(_fits(share) for share in _balanced(cells, count))

    counts = range(1, len(cells) + 1)
    return counts[bisect.bisect_left(counts, True, key=is_enough)]


def _fits(cells: Sequence[Cell]) -> bool:
    """Says whether one lane has room for every cell to reach its timeout, and for one to use all waits and retries too.

    Room for all of that in every cell would leave two cells to a lane at the default timeouts.
    """
    worst_delay = max(cell_seconds(cell) - running_seconds(cell) for cell in cells)
    return len(cells) == 1 or _seconds(cells) + worst_delay <= MAX_LANE_SECONDS


def _balanced(cells: Sequence[Cell], count: int) -> list[list[Cell]]:
    """Splits the cells into `count` shares of about equal work, each in the matrix's order.

    It takes the longest cell first, and gives each to the lane with the least work.
    """
    # A heap of (seconds of work, the lane's number, its cells' indexes).
    lanes: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    seconds = [running_seconds(cell) for cell in cells]
    for index in sorted(range(len(cells)), key=lambda index: -seconds[index]):
        work, number, indexes = lanes[0]
        heapq.heapreplace(lanes, (work + seconds[index], number, [*indexes, index]))
    in_matrix_order = sorted(sorted(indexes) for _, _, indexes in lanes)
    return [[cells[index] for index in indexes] for indexes in in_matrix_order]


def _seconds(cells: Sequence[Cell]) -> int:
    return sum(map(running_seconds, cells))
