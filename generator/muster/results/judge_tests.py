"""One result for each test, from what every rank reported of it."""

from __future__ import annotations

from dataclasses import dataclass, field

from muster.agent import events
from muster.agent.events import GroupStopped, RankEnded, TestReported, TestStarted
from muster.agent.reasons import Reason
from muster.results import blame
from muster.results.evidence import Evidence
from muster.results.model import TestResult


@dataclass
class _Run:
    """One test in one launch."""

    test: str
    group: str
    started: dict[int, TestStarted] = field(default_factory=dict)
    reports: dict[int, list[TestReported]] = field(default_factory=dict)

    def with_outcome(self, outcome: str) -> dict[int, TestReported]:
        return {rank: reports[0] for rank, reports in sorted(self.reports.items()) if reports[0].outcome == outcome}


@dataclass(frozen=True)
class Tests:
    results: list[TestResult]
    # Failures of the tests' own, as against those that the whole job's end brought about.
    failures: list[TestResult]
    groups_with_failures: set[str]
    not_run: list[str]


def judge_tests(evidence: Evidence) -> Tests:
    runs: dict[tuple[str, str], _Run] = {}
    for start in evidence.all(TestStarted):
        runs.setdefault((start.group, start.test), _Run(start.test, start.group)).started[start.rank] = start
    for report in evidence.all(TestReported):
        run = runs.setdefault((report.group, report.test), _Run(report.test, report.group))
        run.reports.setdefault(report.rank, []).append(report)
    ended = {(each.group, each.rank): each for each in evidence.all(RankEnded)}
    stops = {(each.group, each.test): each for each in evidence.all(GroupStopped)}
    sizes = {each.group: each.world_size for each in evidence.all(events.Launched)}
    ended_the_job = {fault.message for fault in evidence.all(events.Fault)}

    results: dict[str, TestResult] = {}
    failures, groups = [], set()
    for key, run in runs.items():
        ranks = range(sizes.get(run.group, 0)) if run.started else run.reports
        stop = stops.get(key)
        result = _judge(run, {rank: ended.get((run.group, rank)) for rank in {*ranks, *run.started}}, stop)
        if result.outcome == "failed":
            groups.add(run.group)
            if not (stop and stop.message in ended_the_job) or _own_failures(run):
                failures.append(result)
        if run.test not in results or results[run.test].outcome != "failed":
            results[run.test] = result
    collected = [test for each in evidence.all(events.TestsCollected) for test in each.tests]
    not_run = [test for test in dict.fromkeys(collected) if test not in results]
    return Tests(list(results.values()), failures, groups, not_run)


def _own_failures(run: _Run) -> dict[int, TestReported]:
    """pytest's text begins with the first exception of a chain, and marks each one's lines with an E."""

    def first_exception(report: TestReported) -> str:
        first = report.text.split("During handling of the above exception")[0]
        return "\n".join(line for line in first.splitlines() if line.startswith("E ")) or report.message

    failed = run.with_outcome("failed")
    return {rank: each for rank, each in failed.items() if not blame.mentions_lost_peer(first_exception(each))}


def _judge(run: _Run, ends: dict[int, RankEnded | None], stop: GroupStopped | None) -> TestResult:
    failed, skipped = run.with_outcome("failed"), run.with_outcome("skipped")
    unfinished = {rank: end for rank, end in sorted(ends.items()) if rank not in run.reports}
    seconds = max((report.seconds for reports in run.reports.values() for report in reports), default=0.0)
    own = _own_failures(run)
    places: list[TestReported | TestStarted] = [*own.values(), *run.started.values(), *failed.values()]
    file, line = (places[0].file, places[0].line) if places else ("", None)
    if not (failed or unfinished or stop):
        if len(skipped) == len(run.reports):
            return TestResult(run.test, "skipped", seconds, [], next(iter(skipped.values())).message, "", file, line)
        return TestResult(run.test, "passed", seconds, file=file, line=line)

    crashed = {
        rank: end
        for rank, end in unfinished.items()
        if end and not end.stopped and not blame.lost_a_peer(end.exit_code, end.tail)
    }
    at_fault, message = _cause(run, own, crashed, list(unfinished), stop)
    sections: dict[str, list[int]] = {}
    for rank in own or ({} if at_fault else failed):
        sections.setdefault("\n\n".join(report.text for report in run.reports[rank]), []).append(rank)
    for rank, end in crashed.items():
        sections.setdefault(blame.last_lines_of_crash(end.tail), []).append(rank)
    texts = [f"On {blame.named(ranks)}:\n{text}" for text, ranks in sections.items()]
    blocked = [end for rank, end in ends.items() if end and stop and (rank in unfinished or rank in failed)]
    text = "\n\n".join(filter(None, [*texts, blame.stacks(blocked)]))
    return TestResult(run.test, "failed", seconds, at_fault, message, text, file, line)


def _cause(
    run: _Run,
    own: dict[int, TestReported],
    crashed: dict[int, RankEnded],
    unfinished: list[int],
    stop: GroupStopped | None,
) -> tuple[list[int], str]:
    if own:
        return sorted({*own, *crashed}), next(iter(own.values())).message
    if crashed:
        return list(crashed), f"the process {blame.how_it_ended(next(iter(crashed.values())).exit_code)}"
    if skipped := run.with_outcome("skipped"):
        why = next(iter(skipped.values())).message
        return list(skipped), f"{blame.named(skipped)} skipped the test ({why}), and the others waited for it"
    if stop and stop.reason is Reason.EARLY_EXIT and (passed := run.with_outcome("passed")):
        return list(passed), f"{blame.named(passed)} left the test while the others waited in a collective"
    if failed := run.with_outcome("failed"):
        return [], next(iter(failed.values())).message
    if stop:
        return unfinished if len(unfinished) < len(run.started) else [], stop.message
    return [], f"no result came from {blame.named(unfinished)}"
