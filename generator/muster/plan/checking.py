"""What a provider says of a cell's job. It can take seconds, so cleanup and supervision plan without it."""

from __future__ import annotations

from collections.abc import Sequence

from muster import providers
from muster.errors import BadInput, Problem
from muster.plan.model import Lane


def extras_to_check(lanes: Sequence[Lane]) -> set[str]:
    infos = (providers.known()[lane.cluster.provider] for lane in lanes)
    return {info.extra for info in infos if info.check_job and info.extra}


def check_jobs(lanes: Sequence[Lane]) -> None:
    """Offline. Raises BadInput with the mistakes of all the cells."""
    problems: list[Problem] = []
    for cell in (cell for lane in lanes for cell in lane.cells):
        if check := providers.known()[cell.cluster.provider].check_job:
            try:
                check(cell.job)
            except BadInput as error:
                problems += [each for each in error.problems if each not in problems]
    if problems:
        raise BadInput(*problems)
