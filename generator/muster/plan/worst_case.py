"""Works out how long a run may take and what it may cost, if every deadline is reached and every retry used."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from muster.core.errors import BadInput, Problem
from muster.model.config import Config
from muster.model.job import Settings
from muster.model.plan import Cell, Lane
from muster.model.provider import Shape
from muster.model.registry import known
from muster.model.source import locate

# The seconds that follow a job's timeout, for stacks, SIGTERM, SIGKILL and fetching the nodes' files.
WIND_DOWN_SECONDS = 120
# How long a finished node waits for its files to be fetched.
FETCH_WAIT = 600
# GitHub ends a job after six hours. A quarter of an hour is left for its other steps.
MAX_LANE_SECONDS = 6 * 3600 - 900
# What a pool is paid for beyond its cells: about 2 minutes to create and 6 to delete.
POOL_OVERHEAD_SECONDS = 8 * 60


def tries(settings: Settings) -> int:
    return 1 + settings.infra_retries + settings.test_retries


def try_seconds(settings: Settings) -> int:
    """Returns how long one try may take, from the request for nodes to the last file.

    `start-timeout` counts twice, since it bounds the pool and then the pods.
    """
    return math.ceil(2 * settings.start_timeout + settings.timeout + WIND_DOWN_SECONDS)


def job_deadline(settings: Settings) -> int:
    """Returns the seconds after which the platform ends a submitted job that muster never came back for."""
    retries_within = settings.test_retries if settings.retry == "failed-tests" else 0
    return math.ceil(try_seconds(settings) + retries_within * settings.timeout + FETCH_WAIT + settings.keep)


def cell_seconds(cell: Cell) -> int:
    return tries(cell.job.settings) * try_seconds(cell.job.settings)


def running_seconds(cell: Cell) -> int:
    """Returns how long a cell takes if the infrastructure works, and every try runs into its timeout."""
    settings = cell.job.settings
    return math.ceil((1 + settings.test_retries) * (settings.timeout + WIND_DOWN_SECONDS))


def lane_seconds(lane: Lane) -> int:
    """Returns how long a runner may work on the lane."""
    return sum(map(cell_seconds, lane.cells))


def lane_keep(lane: Lane) -> int:
    """Returns the longest `keep` of the lane's cells, in seconds."""
    return math.ceil(max(cell.job.settings.keep for cell in lane.cells))


def lane_lifetime(lane: Lane) -> int:
    """Returns for how many seconds the lane's nodes may exist."""
    return lane_seconds(lane) + lane_keep(lane)


def lane_shape(lane: Lane) -> Shape:
    """Returns the nodes that the lane needs."""
    return Shape(lane.node_type, lane.cells[0].job.nodes, sum(map(running_seconds, lane.cells)) + lane_keep(lane))


def price(cell: Cell) -> float | None:
    """Returns the price of one node for an hour, or None if it is unknown. The runner itself is free by default."""
    if cell.node_type.price_per_hour is None and not known()[cell.cluster.provider].remote:
        return 0.0
    return cell.node_type.price_per_hour


def node_cost(cell: Cell, node_seconds: float) -> float | None:
    hourly = price(cell)
    return None if hourly is None else hourly * node_seconds / 3600


def cell_cost(cell: Cell) -> float | None:
    return node_cost(cell, cell.job.nodes.max * (cell_seconds(cell) + cell.job.settings.keep))


def total(costs: Iterable[float | None]) -> float | None:
    """Returns the sum of the costs, or None if any is unknown."""
    listed = list(costs)
    return None if None in listed else sum(cost or 0.0 for cost in listed)


def lanes_cost(lanes: Iterable[Lane]) -> float | None:
    return total(node_cost(lane.cells[0], lane.cells[0].job.nodes.max * lane_lifetime(lane)) for lane in lanes)


def money(amount: float | None, currency: str) -> str:
    return "unknown" if amount is None else f"{amount:,.2f} {currency}"


def check_budget(config: Config, lanes: Sequence[Lane]) -> None:
    """Raises BadInput if a suite's lanes could cost more than its budget, or if nobody can tell."""
    problems = []
    for suite in config.suites.values():
        if suite.budget is None:
            continue
        own = [lane for lane in lanes if lane.suite == suite.name]
        place = locate(config.source, "suites", suite.name, "budget")
        cost = lanes_cost(own)
        if cost is None:
            names = ", ".join(dict.fromkeys(lane.node_type.name for lane in own if price(lane.cells[0]) is None))
            problems.append(Problem(f"cannot be checked without a price; set `price-per-hour` on {names}", place))
        elif round(cost, 2) > suite.budget:
            message = (
                f"this run could cost {money(cost, config.currency)}, above {money(suite.budget, config.currency)}; "
                "run fewer cells, lower `timeout`, `start-timeout`, `keep` or the retries, or raise the budget"
            )
            problems.append(Problem(message, place))
    if problems:
        raise BadInput(*problems)
