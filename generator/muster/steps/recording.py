"""Writes a cell's result.json, and later what became of its nodes."""

from __future__ import annotations

import contextlib
import shlex
from dataclasses import replace
from pathlib import Path

from muster import console
from muster.agent import events
from muster.agent.reasons import Outcome, Reason
from muster.context import RunContext
from muster.errors import BadInput
from muster.plan.cost import node_cost
from muster.plan.model import Cell
from muster.results.evidence import Evidence
from muster.results.junit import write_cell
from muster.results.model import FILE_NAME, CellResult, Cleanup
from muster.results.verdict import Verdict
from muster.steps.lane import LaneRun
from muster.steps.state import Progress


def record(run: LaneRun, cell: Cell, verdict: Verdict, evidence: Evidence) -> CellResult:
    """Also hands the turn to the lane's next cell."""
    state, cause, progress, coverage = run.state, verdict.cause, run.state.progress, cell.job.settings.coverage
    progress.enter("")
    node_seconds = cell.job.nodes.max * sum(progress.seconds.values())
    hide = console.masked
    result = CellResult(
        suite=cell.suite,
        cell=cell.id,
        matrix=dict(cell.matrix),
        commit=state.context.sha,
        run=state.context.run,
        attempt=_attempt(state.context),
        verdict=cause.reason.outcome,
        reason=cause.reason,
        message=hide(cause.message),
        culprit_rank=cause.culprit,
        excerpt=hide(cause.excerpt),
        ranks=verdict.ranks,
        tests=[replace(t, id=hide(t.id), message=hide(t.message), text=hide(t.text)) for t in verdict.tests],
        notes=[hide(note) for note in verdict.notes],
        earlier_tries=progress.earlier_tries,
        flaky=cause.reason is Reason.OK and any(not Reason(each).may_pass_on_retry for each in progress.earlier_tries),
        versions={
            name: version for ready in evidence.all(events.NodeReady) for name, version in ready.versions.items()
        },
        measured=coverage is not None and bool(verdict.ranks),
        checkouts=sorted({start.checkout for start in evidence.all(events.NodeStarted)}),
        unmeasured=_unmeasured(verdict, evidence) if coverage and not coverage.after_marker else {},
        fail_under=coverage.fail_under if coverage else None,
        rehearse=_rehearsal(cell, state.context),
        seconds={phase: round(seconds, 2) for phase, seconds in progress.seconds.items()},
        node_seconds=round(node_seconds, 1),
        cost=node_cost(cell, node_seconds),
        currency=run.config.currency,
    )
    result.write(run.results_of(cell))
    write_cell(result, run.results_of(cell))
    state.remaining.remove(cell.id)
    state.progress = Progress(submission=progress.submission + 1)
    state.save()
    return result


def stored_result(out: Path, cell: Cell, context: RunContext) -> CellResult | None:
    """What this run has recorded for the cell, in any attempt on this commit."""
    with contextlib.suppress(BadInput):
        result = CellResult.read(out / cell.id / FILE_NAME)
        if (result.run, result.commit) == (context.run, context.sha):
            return result
    return None


def passed_in_earlier_attempt(out: Path, cell: Cell, context: RunContext) -> bool:
    result = stored_result(out, cell, context)
    return result is not None and result.verdict is Outcome.PASSED and result.attempt < _attempt(context)


def record_cleanup(out: Path, cell: Cell, context: RunContext, cleanup: Cleanup) -> None:
    if result := stored_result(out, cell, context):
        replace(result, cleanup=cleanup).write(out / cell.id)


def _attempt(context: RunContext) -> int:
    return int(context.attempt) if context.attempt.isdigit() else 1


def _unmeasured(verdict: Verdict, evidence: Evidence) -> dict[str, str]:
    if evidence.all(events.ContainerStarted):
        return {}
    ends = evidence.all(events.RankEnded)
    measured = {end.rank for end in ends if not end.unmeasured}
    why = {end.rank: end.unmeasured for end in ends if end.rank not in measured}
    why |= {
        rank.rank: "its node's files did not arrive" for rank in verdict.ranks if rank.node not in evidence.collected
    }
    return {str(rank): reason for rank, reason in sorted(why.items())}


def _rehearsal(cell: Cell, context: RunContext) -> str:
    inputs = [word for name, value in context.inputs.items() for word in ("--input", f"{name}={value}")]
    return console.masked(shlex.join(["muster", "run", cell.suite, "--cell", cell.id, *inputs, "--local"]))
