"""From a config to the lanes that a command works on."""

from __future__ import annotations

from dataclasses import replace

from muster.config.model import Config
from muster.config.suggest import hint
from muster.config.validation import in_file_order
from muster.context import RunContext
from muster.errors import BadInput, Problem
from muster.plan.cells import CellBuilder
from muster.plan.dealing import deal
from muster.plan.model import Cell, Lane, Selection
from muster.plan.selecting import Slot, check_inputs, narrow, select_suites, slots_of


def plan_lanes(config: Config, selection: Selection, context: RunContext) -> list[Lane]:
    """Never empty. Narrowing takes cells out of lanes, and never moves one to another lane.

    Raises BadInput with the mistakes of all the cells.
    """
    suites = select_suites(config, selection)
    check_inputs(suites, context.inputs)
    slots = {suite.name: slots_of(suite) for suite in suites}
    wanted = {slot.id for slot in narrow([slot for each in slots.values() for slot in each], selection)}

    builder = CellBuilder(config, selection, context)
    problems: list[Problem] = []
    lanes: list[Lane] = []
    for suite in suites:
        own = slots[suite.name]
        if not suite.reuse:
            chosen = [slot for slot in own if slot.id in wanted and selection.lane in (None, slot.id)]
            lanes += [Lane(cell.id, (cell,)) for cell in _build(builder, chosen, own, problems)]
        elif any(slot.id in wanted for slot in own):
            lanes += deal(suite, _build(builder, own, own, problems))
    if problems:
        raise BadInput(*in_file_order(problems))

    narrowed = [replace(lane, cells=tuple(cell for cell in lane.cells if cell.id in wanted)) for lane in lanes]
    if found := [lane for lane in narrowed if lane.cells and selection.lane in (None, lane.id)]:
        return found
    ids = [lane.id for lane in lanes] + [slot.id for each in slots.values() for slot in each if not slot.suite.reuse]
    if selection.lane in ids:
        raise BadInput(f"lane {selection.lane} has none of the cells that were asked for")
    raise BadInput(f"there is no lane `{selection.lane}`; {hint(selection.lane or '', ids)}")


def _build(builder: CellBuilder, chosen: list[Slot], all_slots: list[Slot], problems: list[Problem]) -> list[Cell]:
    siblings = [slot.matrix for slot in all_slots]
    cells = []
    for slot in chosen:
        try:
            cells.append(builder.build(slot, siblings))
        except BadInput as error:
            problems += error.problems
    return cells
