"""A matrix's combinations, by GitHub's rules."""

from __future__ import annotations

import itertools
import math

from muster.config.matrix import covers
from muster.config.model import AxisValue, Combination, Suite
from muster.errors import BadInput, Problem

MAX_COMBINATIONS = 4096  # before `exclude`


def combinations(suite: Suite) -> list[Combination]:
    matrix = suite.matrix
    count = math.prod(map(len, matrix.axes.values())) + len(matrix.include)
    if max(count, len(matrix.exclude)) > MAX_COMBINATIONS:
        message = f"its matrix has {count:,} combinations, and the most is {MAX_COMBINATIONS:,}; split the suite"
        raise BadInput(Problem(message, suite.place))
    if not matrix.axes:
        return _distinct(list(matrix.include)) or [{}]

    product = (dict(zip(matrix.axes, values, strict=True)) for values in itertools.product(*matrix.axes.values()))
    original = [each for each in product if not any(_agrees(entry, each) for entry in matrix.exclude)]
    added: list[Combination] = []
    for entry in matrix.include:
        on_axes = {name: value for name, value in entry.items() if name in matrix.axes}
        extended = [each for each in original if _agrees(on_axes, each)]
        for each in extended:
            each.update((name, value) for name, value in entry.items() if name not in matrix.axes)
        if not extended:
            added.append(entry)
    if not original and not added:
        raise BadInput(Problem("`exclude` leaves its matrix with no cell", suite.place))
    return [*original, *_distinct(added)]


def _agrees(entry: Combination, combination: dict[str, AxisValue]) -> bool:
    return all(covers(value, combination.get(name)) for name, value in entry.items())


def _distinct(entries: list[Combination]) -> list[Combination]:
    return [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
