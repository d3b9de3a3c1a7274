"""Judges what a further try makes good: a failed test only by passing, and a failed launch only by its tests."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from muster.agent import events
from muster.agent.events import FailedEarlier, PytestEnded, RankEnded, Retried
from muster.agent.reasons import Reason, how_it_ended
from muster.model.result import TestResult
from muster.verdict import blame
from muster.verdict.evidence import Evidence
from muster.verdict.findings import Cause

_TESTS_FAILED = 1


@dataclass(frozen=True)
class TestInLaunch:
    """One test's result in one launch."""

    __test__ = False
    group: str
    result: TestResult
    # It failed by itself, and not because the whole job ended.
    own_failure: bool = False
    skipped_on: frozenset[int] = frozenset()
    # It is no test, but a file that could not be collected, or that skipped itself.
    of_collection: bool = False
    skipped_subtests: frozenset[str] = frozenset()


@dataclass
class Retries:
    """What is left of a job's launches once each retry has made good what it can."""

    # One for each test of each argument list.
    results: list[TestResult] = field(default_factory=list)
    standing_failures: list[TestInLaunch] = field(default_factory=list)
    # The groups whose ranks need not have ended well.
    made_good: set[str] = field(default_factory=set)
    # The ends of ranks in repeated launches that no failed test accounts for.
    unexplained: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def retries_made(evidence: Evidence) -> int:
    return max((each.number for each in evidence.all(Retried)), default=0)


def merge_tries(evidence: Evidence, tests: list[TestInLaunch]) -> Retries:
    """Merges the results of all launches. Without a retry, every failure stands."""
    launches, merged = _Launches(evidence), Retries()
    histories: dict[tuple[int, str], dict[int, list[TestInLaunch]]] = {}
    for test in tests:
        history = histories.setdefault((launches.session(test.group), test.result.id), {})
        history.setdefault(launches.number(test.group), []).append(test)
    for history in histories.values():
        result, failures = _follow([each for _, each in sorted(history.items())])
        last = history[max(history)][0]
        if failures and last.result.outcome == "failed" and launches.is_repeated(last.group):
            if last.of_collection and launches.is_repeated_in_full(last.group):
                merged.notes.append(f"{result.id} could be collected only in a later try: {_first_line(result)}")
                continue
            result = _still_failed(result, "did not run it")
        merged.results.append(result)
        merged.standing_failures += failures
    failed: dict[str, set[str]] = {}
    for test in (each for each in tests if each.result.outcome == "failed"):
        failed.setdefault(test.group, set()).add(test.result.id)
    still_red = {each.group for each in merged.standing_failures}
    for launch in evidence.all(events.Launched):
        group = launch.group
        if group in still_red or not launches.is_repeated(group):
            continue
        if launches.is_repeated_in_full(group):
            merged.made_good.add(group)
        elif group in failed:
            if cause := _unexplained_end(evidence, launch, failed[group]):
                merged.unexplained.append(cause)
            else:
                merged.made_good.add(group)
    labels = {each.group: f"pytest {each.label}".strip() for each in evidence.all(events.Launched)}
    for retry in evidence.all(Retried):
        if retry.why_all:
            merged.notes.append(f"all tests of `{labels.get(retry.group)}` were repeated, since {retry.why_all}")
    return merged


def judged_failures(evidence: Evidence, tests: list[TestInLaunch], *, with_last_try: bool) -> list[TestResult]:
    """Returns each failure of a test, whether or not a retry has made it good."""
    launches, last = _Launches(evidence), retries_made(evidence)
    failed = (each for each in tests if each.result.outcome == "failed" and not each.of_collection)
    return [each.result for each in failed if with_last_try or launches.number(each.group) < last]


def after_earlier_jobs(
    evidence: Evidence, results: list[TestResult], runs: list[TestInLaunch]
) -> tuple[list[TestResult], list[str]]:
    """Marks the tests that failed in one of the cell's earlier jobs. Returns all results, and notes."""
    by_id, notes = {each.id: each for each in results}, []
    last_runs = {each.result.id: [each] for each in runs}
    for earlier in evidence.all(FailedEarlier):
        for failure in (TestResult(**fields) for fields in earlier.tests):
            now = by_id.get(failure.id)
            what = "skipped it" if now else "did not run it"
            dodge = _dodge([TestInLaunch("", failure)], last_runs.get(failure.id, []))
            if now and now.outcome == "passed" and dodge:
                now, what = None, dodge
            if now and now.outcome != "skipped":
                by_id[failure.id] = _flaky(now, failure) if now.outcome == "passed" and not now.flaky else now
            elif earlier.must_pass and evidence.finished:
                by_id[failure.id] = _still_failed(failure, what)
            elif results:
                notes.append(f"{failure.id} failed in an earlier try, and the last try {what}: {_first_line(failure)}")
    return list(by_id.values()), notes


def worst_of(results: Iterable[TestResult]) -> TestResult:
    """Returns the first failure of a test that ran several times, or else a pass, which no skip may hide."""
    chosen, *others = results
    for each in others:
        if chosen.outcome != "failed" and each.outcome != "skipped" and (each.outcome == "failed" or not chosen.flaky):
            chosen = each
    return chosen


class _Launches:
    """Knows of each group which argument list it ran, and in which try."""

    def __init__(self, evidence: Evidence) -> None:
        self._sessions = {each.group: each.session for each in evidence.all(events.Launched)}
        self._retries = {each.group: each for each in evidence.all(Retried)}
        self._collected = {each.group: each.tests for each in evidence.all(events.TestsCollected)}
        self._by_session: dict[int, list[Retried]] = {}
        for retry in self._retries.values():
            self._by_session.setdefault(self.session(retry.group), []).append(retry)

    def session(self, group: str) -> int:
        return self._sessions.get(group, 0)

    def number(self, group: str) -> int:
        return self._retries[group].number if group in self._retries else 0

    def is_repeated(self, group: str) -> bool:
        return bool(self._later(group))

    def is_repeated_in_full(self, group: str) -> bool:
        """Says whether a later try began with all tests, and collected each one that this group had."""
        had = set(self._collected.get(group, ()))
        return any(each.why_all and had.issubset(self._collected.get(each.group, ())) for each in self._later(group))

    def _later(self, group: str) -> list[Retried]:
        return [each for each in self._by_session.get(self.session(group), []) if each.number > self.number(group)]


def _follow(tries: list[list[TestInLaunch]]) -> tuple[TestResult, list[TestInLaunch]]:
    """Follows one test through its tries. Returns its result, and the failures that no later try has made good."""
    result: TestResult | None = None
    failures: list[TestInLaunch] = []
    for runs in tries:
        now = worst_of(each.result for each in runs)
        if result is None or now.outcome == "failed":
            result, failures = now, [each for each in runs if each.result.outcome == "failed"]
        elif not failures:
            result = worst_of([result, now])
        elif now.outcome == "skipped":
            result = _still_failed(failures[0].result, "skipped it")
        elif dodge := _dodge(failures, runs):
            result = _still_failed(failures[0].result, dodge)
        else:
            result, failures = _flaky(now, failures[0].result), []
    assert result
    return result, failures


def _dodge(failures: list[TestInLaunch], runs: list[TestInLaunch]) -> str:
    """Says how runs that passed have left out the very thing that had failed, or returns nothing."""
    at_fault = {rank for each in failures for rank in each.result.ranks if rank not in each.skipped_on}
    if ranks := {rank for each in runs for rank in each.skipped_on if rank in at_fault}:
        return f"skipped it on {blame.named(ranks)}"
    subtests = {heading for each in runs for heading in each.skipped_subtests}
    if any(heading in each.result.text for each in failures for heading in subtests):
        return "skipped the subtest that had failed"
    return ""


def _flaky(passed: TestResult, failure: TestResult) -> TestResult:
    where = f"{blame.named(failure.ranks)}: " if failure.ranks else ""
    message = failure.message if failure.message.startswith(where[:-2]) else where + failure.message
    return replace(passed, flaky=True, message=message, text=failure.text)


def _still_failed(failure: TestResult, what: str) -> TestResult:
    first, newline, rest = failure.message.partition("\n")
    return replace(failure, message=f"{first} (the retry {what}, so this failure stands){newline}{rest}")


def _first_line(result: TestResult) -> str:
    return result.message.partition("\n")[0]


def _unexplained_end(evidence: Evidence, launch: events.Launched, failed: set[str]) -> Cause | None:
    """Returns a cause unless these failed tests account for how each rank of the launch ended."""
    group = launch.group
    ends = {each.rank: each for each in evidence.of_group(RankEnded, group)}
    meant = {each.rank: each.exit_code for each in evidence.of_group(PytestEnded, group)}
    last_test = {each.rank: each.test for each in evidence.of_group(events.TestStarted, group)}
    with_failures = {each.rank for each in evidence.of_group(events.TestReported, group) if each.outcome == "failed"}
    for rank in range(launch.world_size):
        if (end := ends.get(rank)) is None:
            return Cause(Reason.NO_EVIDENCE, f"rank {rank} was not seen to end in an earlier try", group=group)
        if rank in meant:
            is_explained = end.exit_code == meant[rank] == _TESTS_FAILED and rank in with_failures
        else:
            is_explained = last_test.get(rank) in failed
        if not (is_explained or end.stopped or not end.exit_code):
            message = f"rank {rank} {how_it_ended(end.exit_code)} in an earlier try, and no failed test explains that"
            return Cause(Reason.EXIT_CODE, message, blame.last_lines_of_crash(end.tail), (rank,), group)
    return None
