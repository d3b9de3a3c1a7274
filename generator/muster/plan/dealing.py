"""With `reuse`, deals the cells that need the same nodes into lanes."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from muster.config.matrix import NODE_TYPE
from muster.config.model import Suite
from muster.plan.deadlines import LANE_LIMIT, cell_seconds
from muster.plan.model import Cell, Lane


def deal(suite: Suite, cells: Sequence[Cell]) -> list[Lane]:
    """`max-parallel` lanes (one without it), and more only where nodes differ or a lane could overrun its limit."""
    groups = _groups(cells)
    counts = [_fewest_lanes(group) for group in groups]
    for _ in range(min(suite.max_parallel or 1, len(cells)) - sum(counts)):
        divisible = [index for index, group in enumerate(groups) if counts[index] < len(group)]
        counts[max(divisible, key=lambda index: _seconds(groups[index]) / counts[index])] += 1
    hands = [hand for group, count in zip(groups, counts, strict=True) for hand in _hands(group, count)]
    return [Lane(f"{suite.slug}_lane-{number}", tuple(hand)) for number, hand in enumerate(hands, 1)]


def _groups(cells: Sequence[Cell]) -> list[list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        # The axis keeps cells apart under `--local` as well, where they all have the same node type.
        needs = (cell.matrix.get(NODE_TYPE, "local"), cell.cluster, cell.node_type, cell.job.nodes)
        groups.setdefault(repr(needs), []).append(cell)
    return list(groups.values())


def _fewest_lanes(cells: Sequence[Cell]) -> int:
    count = math.ceil(sum(min(cell_seconds(cell), LANE_LIMIT) for cell in cells) / LANE_LIMIT)
    most_in_one = max(LANE_LIMIT // min(map(cell_seconds, cells)), 1)
    count = max(count, math.ceil(len(cells) / most_in_one))
    while any(len(hand) > 1 and _seconds(hand) > LANE_LIMIT for hand in _hands(cells, count)):
        count += 1
    return count


def _hands(cells: Sequence[Cell], count: int) -> list[list[Cell]]:
    """The longest cell first, each to the lane with the least work. A lane keeps the matrix's order."""
    lanes: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    seconds = [cell_seconds(cell) for cell in cells]
    for index in sorted(range(len(cells)), key=lambda index: -seconds[index]):
        work, number, held = lanes[0]
        heapq.heapreplace(lanes, (work + seconds[index], number, [*held, index]))
    return [[cells[index] for index in held] for held in sorted(sorted(held) for _, _, held in lanes)]


def _seconds(cells: Sequence[Cell]) -> int:
    return sum(map(cell_seconds, cells))
