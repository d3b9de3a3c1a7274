"""Keeps count of a cell's tries, in its jobs and between them, and of the tests that failed in earlier ones."""

from __future__ import annotations

from dataclasses import asdict, replace

from muster.agent.events import FailedEarlier
from muster.agent.reasons import Outcome, Reason
from muster.model.backend import Launch
from muster.model.job import Settings
from muster.model.plan import Cell
from muster.run.lane import LaneRun
from muster.run.state import LaneProgress
from muster.verdict.evidence import Evidence
from muster.verdict.findings import Verdict
from muster.verdict.retries import retries_made
from muster.verdict.tests import failures_to_remember

# Failures that another try would only repeat.
_SAME_NEXT_TIME = (Reason.VERSION_MISMATCH, Reason.NO_TESTS, Reason.WRONG_CODE, Reason.RANKS_APART, Reason.UNPROVEN)
# The lane's state is written at each phase, so it keeps only so many tracebacks.
_MAX_TRACEBACKS = 100


def launch_with_retries(run: LaneRun, cell: Cell) -> Launch:
    """Returns the Launch of the cell's current job, which may use the `test-retries` that are left."""
    launch, left = run.launch_of(cell), _test_retries_left(cell.job.settings, run.state.progress.earlier_tries)
    if not (left and _repeats_tests(cell)):
        return launch
    return replace(launch, spec=replace(launch.spec, test_retries=left))


def unused_retry_key(cell: Cell) -> list[str]:
    """Returns a note if `retry: failed-tests` cannot have its effect on this job."""
    settings = cell.job.settings
    if settings.retry != "failed-tests":
        return []
    if not settings.test_retries:
        return ["`retry: failed-tests` repeats nothing without `test-retries`; add `test-retries: 1`"]
    if not _repeats_tests(cell):
        return ["`retry: failed-tests` applies to `pytest` and `pytest-each`, so `test-retries` repeats this whole job"]
    return []


def earlier_failures(cell: Cell, progress: LaneProgress) -> FailedEarlier:
    return FailedEarlier(progress.failed_tests, must_pass=_repeats_tests(cell))


def tries_before_the_last(progress: LaneProgress, evidence: Evidence) -> list[str]:
    """Returns the reason of each try that came before this job's last one."""
    return [*progress.earlier_tries, *[str(Reason.TEST_FAILED)] * retries_made(evidence)]


def deserves_another_job(cell: Cell, verdict: Verdict, earlier: list[str]) -> bool:
    settings, reason = cell.job.settings, verdict.cause.reason
    if _lacks_a_baseline(verdict):
        return False
    if reason.may_pass_on_retry:
        return sum(Reason(each).may_pass_on_retry for each in earlier) < settings.infra_retries
    own_failure = reason.outcome in (Outcome.FAILED, Outcome.TIMED_OUT) and reason not in _SAME_NEXT_TIME
    return own_failure and _test_retries_left(settings, earlier) > 0


def book_failed_job(progress: LaneProgress, verdict: Verdict, evidence: Evidence) -> None:
    """Notes the tries that a job has used, and the tests that failed in them."""
    reason = verdict.cause.reason
    progress.earlier_tries = [*tries_before_the_last(progress, evidence), str(reason)]
    # A test that failed as its node went is not flaky.
    failures = failures_to_remember(evidence, with_last_try=not reason.may_pass_on_retry)
    known = {each["id"]: each for each in progress.failed_tests} | {each.id: asdict(each) for each in failures}
    tests = list(known.values())
    progress.failed_tests = tests[:_MAX_TRACEBACKS] + [each | {"text": ""} for each in tests[_MAX_TRACEBACKS:]]


def _repeats_tests(cell: Cell) -> bool:
    return cell.job.settings.retry == "failed-tests" and any(role.pytest for role in cell.job.workload.agent_roles())


def _test_retries_left(settings: Settings, earlier: list[str]) -> int:
    return settings.test_retries - sum(not Reason(each).may_pass_on_retry for each in earlier)


def _lacks_a_baseline(verdict: Verdict) -> bool:
    """Says whether the job is fit to be recorded, and no other try could pass until it has been."""
    return verdict.only_baselines and any(each.state == "unproven" for each in verdict.metrics.values())
