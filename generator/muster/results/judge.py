"""The one place that decides how a try ended. A pass needs evidence from every rank."""

from __future__ import annotations

from dataclasses import replace

from muster.agent import events
from muster.agent.events import RankEnded
from muster.agent.reasons import Outcome, Reason
from muster.results import blame
from muster.results.evidence import Evidence
from muster.results.judge_containers import judge_containers
from muster.results.judge_ranks import failure_of, rank_results
from muster.results.judge_tests import Tests, judge_tests
from muster.results.model import TestResult
from muster.results.verdict import Cause, Verdict

_PYTEST_FOUND_NOTHING = 5
_BEFORE_LAUNCH = (Reason.SETUP, Reason.VERSION_MISMATCH)
_DEADLINES = (Reason.TIMEOUT, Reason.SILENCE)


def is_settled(evidence: Evidence) -> bool:
    """Whether further events could neither change the verdict nor add to its evidence."""
    if evidence.all(events.GaveUp):
        return True
    faults = evidence.decisive_faults()
    if evidence.job.controlled:
        return bool(evidence.all(events.ControllerEnded) or (faults and not evidence.all(events.ContainerStarted)))
    if faults and not evidence.all(events.RankStarted):
        platform = any(fault.reason.outcome is Outcome.INFRASTRUCTURE for fault in faults)
        return platform or not evidence.awaited() & evidence.started
    return not evidence.awaited()


def judge(evidence: Evidence) -> Verdict:
    if evidence.job.controlled:
        verdict = judge_containers(evidence)
    else:
        tests = judge_tests(evidence)
        cause = _interruption(evidence) or _failure(evidence, tests) or _pass(evidence, tests)
        notes = [f"{len(tests.not_run)} collected test(s) did not run"] if tests.not_run else []
        if evidence.all(events.RankStarted) and (missing := evidence.started - evidence.collected):
            notes.append(f"the last output, coverage and files of {blame.named(missing, 'node')} did not arrive")
        results = tests.results + list(_broken_sessions(evidence, tests).values())
        verdict = Verdict(cause, rank_results(evidence, cause), results, notes)
    notes = [event.message for event in evidence.all(events.Notice)]
    notes += [fault.message for fault in evidence.all(events.Fault) if fault.message not in verdict.cause.message]
    notes += [f"node {end.node}: {gap}" for end in evidence.all(events.NodeEnded) for gap in end.gaps]
    return replace(verdict, notes=list(dict.fromkeys(notes + verdict.notes)))


def _interruption(evidence: Evidence) -> Cause | None:
    """What kept the code from a fair try. It outranks whatever the ranks went on to say."""
    faults = evidence.decisive_faults()
    ranked = (
        [fault for fault in faults if fault.reason is Reason.CANCELLED]
        + [fault for fault in faults if fault.gone]
        + [fault for fault in faults if fault.reason in _BEFORE_LAUNCH]
        + [fault for fault in faults if fault.reason.outcome is Outcome.INFRASTRUCTURE]
    )
    if ranked:
        return replace(Cause.of(ranked[0]), excerpt=blame.last_lines(ranked[0].excerpt))
    if evidence.finished:
        return None
    gave_up_on_peer = any(stop.reason is Reason.NODE_LOST for stop in evidence.all(events.GroupStopped))
    if evidence.job.elastic and 0 in evidence.collected and evidence.all(events.RankStarted) and not gave_up_on_peer:
        stopped = {each.node for each in evidence.all(events.NodeStopped)} & {0}
        return Cause(Reason.NODE_LOST, "node 0, which hosts the rendezvous, was shut down") if stopped else None
    if stopped := {each.node for each in evidence.all(events.NodeStopped)}:
        return Cause(Reason.NODE_LOST, f"{blame.named(stopped, 'node')} got SIGTERM while the job ran")
    if evidence.cut_off and (silent := ({0} | evidence.cut_off) - evidence.collected):
        return Cause(Reason.NODE_LOST, f"{blame.named(silent, 'node')} stopped answering")
    if evidence.cut_off:
        return Cause(Reason.NETWORK, f"{blame.named(evidence.cut_off, 'node')} lost the connection to node 0")
    return None


def _failure(evidence: Evidence, tests: Tests) -> Cause | None:
    if evidence.job.elastic and _passing_group(evidence):
        return None
    if tests.failures:
        first = tests.failures[0]
        where = f" on {blame.named(first.ranks)}" if first.ranks else ""
        more = f", and {len(tests.failures) - 1} more test(s)" if tests.failures[1:] else ""
        return Cause(Reason.TEST_FAILED, f"{first.id} failed{where}{more}", first.text, tuple(first.ranks))
    faults = evidence.decisive_faults()
    by_ranks = [cause for group in _groups(evidence, tests) if (cause := _failure_of_group(evidence, group))]
    own = [cause for cause in by_ranks if cause.at_fault and cause.reason is not Reason.EARLY_EXIT]
    if differ := [fault for fault in faults if fault.reason is Reason.TESTS_DIFFER]:
        return Cause.of(differ[0])
    if own:
        return own[-1] if evidence.job.elastic else own[0]
    if faults:
        fault = min(faults, key=lambda each: each.reason not in _DEADLINES)
        return _timed_out(evidence, fault) if fault.reason in _DEADLINES else Cause.of(fault)
    if by_ranks and evidence.job.elastic and evidence.cut_off:
        return Cause(Reason.NODE_LOST, f"`restarts` ran out after losing {blame.named(evidence.cut_off, 'node')}")
    return by_ranks[0] if by_ranks else None


def _groups(evidence: Evidence, tests: Tests) -> list[str]:
    """In order of time, less those that a failed test accounts for."""
    starts = sorted(evidence.all(events.RankStarted), key=lambda each: each.time if evidence.job.elastic else 0)
    return [group for group in dict.fromkeys(each.group for each in starts) if group not in tests.groups_with_failures]


def _failure_of_group(evidence: Evidence, group: str) -> Cause | None:
    ranks = [each for each in evidence.all(RankEnded) if each.group == group]
    if evidence.job.pytest and ranks and all(each.exit_code == _PYTEST_FOUND_NOTHING for each in ranks):
        if evidence.job.allow_no_tests:
            return None
        message = f"no tests collected by `pytest {_label(evidence, group)}`; set `allow-no-tests` if that is as meant"
        return Cause(Reason.NO_TESTS, message, group=group)
    return failure_of(evidence, group)


def _timed_out(evidence: Evidence, fault: events.Fault) -> Cause:
    last_group = next((each.group for each in reversed(evidence.all(events.RankStarted))), None)
    ranks = [each for each in evidence.all(RankEnded) if each.group == last_group]
    left = [each.rank for each in ranks if each.exit_code == 0 and not each.stopped]
    test = next((stop.test for stop in evidence.all(events.GroupStopped) if stop.message == fault.message), "")
    details = (f", in {test}" if test else "") + (f"; {blame.named(left)} had exited with code 0" if left else "")
    return Cause(fault.reason, fault.message + details, blame.stacks(ranks), group=last_group)


def _broken_sessions(evidence: Evidence, tests: Tests) -> dict[str, TestResult]:
    """A pytest that failed outside any test, as for a name that does not exist, must show among the tests."""
    broken = {}
    for group in _groups(evidence, tests) if evidence.job.pytest else []:
        if (cause := _failure_of_group(evidence, group)) and cause.reason is not Reason.EARLY_EXIT:
            name = _label(evidence, group) or "pytest"
            broken[group] = TestResult(name, "failed", 0.0, list(cause.at_fault), cause.message, cause.excerpt)
    return broken


def _label(evidence: Evidence, group: str) -> str:
    return next((each.label for each in evidence.all(events.Launched) if each.group == group), "")


def _passing_group(evidence: Evidence) -> str | None:
    sizes = {each.group: each.world_size for each in evidence.all(events.RankStarted)}
    return next((group for group, size in sizes.items() if _all_passed(evidence, group, size)), None)


def _all_passed(evidence: Evidence, group: str, size: int) -> bool:
    codes = (0, _PYTEST_FOUND_NOTHING) if evidence.job.pytest and evidence.job.allow_no_tests else (0,)
    ends = (each for each in evidence.all(RankEnded) if each.group == group)
    return {each.rank for each in ends if each.exit_code in codes and not each.stopped} == set(range(size))


def _pass(evidence: Evidence, tests: Tests) -> Cause:
    """Nothing is known to have failed, which is not yet a pass."""
    job, launches = evidence.job, evidence.all(events.Launched)
    if job.elastic:
        group = _passing_group(evidence)
        needed = {0} | {each.node for each in evidence.all(events.RankStarted) if each.group == group}
    else:
        complete = launches and all(_all_passed(evidence, each.group, each.world_size) for each in launches)
        group, needed = launches[-1].group if complete else None, set(range(job.nodes))
    if missing := needed - evidence.collected:
        return Cause(Reason.NO_EVIDENCE, f"the results of {blame.named(missing, 'node')} did not arrive")
    if group is None or not evidence.finished:
        return Cause(Reason.NO_EVIDENCE, "the job ended without showing that every rank had passed")
    if job.pytest and not job.allow_no_tests:
        if tests.not_run:
            return Cause(Reason.NO_TESTS, f"pytest ended without running {tests.not_run[0]}, which it had collected")
        if not any(test.outcome == "passed" for test in tests.results):
            what = "every test was skipped" if tests.results else "no tests collected"
            return Cause(Reason.NO_TESTS, f"{what}; set `allow-no-tests` if that is as meant")
    return Cause(Reason.OK, "every rank passed", group=group)
