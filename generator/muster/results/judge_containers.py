"""The verdict on a job that another system's controller ran. Its word is needed for a pass, but is not enough."""

from __future__ import annotations

from muster.agent import events
from muster.agent.events import ContainerEnded
from muster.agent.reasons import Outcome, Reason
from muster.results import blame
from muster.results.evidence import Evidence
from muster.results.judge_tests import judge_tests
from muster.results.model import RankResult, RankStatus
from muster.results.verdict import Cause, Verdict


def judge_containers(evidence: Evidence) -> Verdict:
    logs = {(each.node, each.name): each.log for each in evidence.all(events.ContainerStarted)}
    ends = {(each.node, each.name): each for each in evidence.all(ContainerEnded)}
    numbers = {key: number for number, key in enumerate(sorted({*logs, *ends}, key=lambda key: key[::-1]))}
    failed = {numbers[key]: end for key, end in ends.items() if end.exit_code != 0 and not end.tolerated}
    cause = _cause(evidence, dict(sorted(failed.items())))
    ranks = []
    for (node, name), number in numbers.items():
        end = ends.get((node, name))
        status = _status(number, end, cause)
        ranks.append(RankResult(number, node, end.exit_code if end else None, status, logs.get((node, name), ""), name))
    # From JUnit files that the job left. Whether a failed test fails the job is its own command's to decide.
    tests = judge_tests(evidence)
    overlooked = cause.reason is Reason.OK and tests.failures
    notes = [f"the job succeeded, though it reports {len(tests.failures)} failed test(s)"] if overlooked else []
    return Verdict(cause, ranks, tests.results, notes)


def _cause(evidence: Evidence, failed: dict[int, ContainerEnded]) -> Cause:
    faults = sorted(
        evidence.decisive_faults(), key=lambda fault: (fault.reason is not Reason.CANCELLED, not fault.gone)
    )
    if outranking := [fault for fault in faults if fault.reason.outcome is not Outcome.TIMED_OUT]:
        return Cause.of(outranking[0])
    suspects = {number: end for number, end in failed.items() if not blame.lost_a_peer(end.exit_code, end.tail)}
    if suspects:
        first, *others = suspects.values()
        more = f"; {len(others)} more container(s) failed too" if others else ""
        message = f"{first.name} {blame.how_it_ended(first.exit_code)}{more}"
        return Cause(Reason.EXIT_CODE, message, blame.last_lines(first.tail), tuple(suspects))
    if faults:
        return Cause.of(faults[0])
    if failed:
        first = next(iter(failed.values()))
        return Cause(Reason.EXIT_CODE, f"{first.name} lost a peer; the cause is unknown", blame.last_lines(first.tail))
    if not (endings := evidence.all(events.ControllerEnded)):
        return Cause(Reason.NO_EVIDENCE, "the job's controller never reported its end")
    if refusal := next((each for each in endings if not each.succeeded), None):
        return Cause(Reason.CONTROLLER, refusal.message or "the job's controller reports that it failed")
    return Cause(Reason.OK, endings[0].message or "the job succeeded")


def _status(number: int, end: ContainerEnded | None, cause: Cause) -> RankStatus:
    if number in cause.at_fault:
        return "culprit" if number == cause.culprit else "failed"
    if end is None:
        return "stopped"
    if end.exit_code == 0:
        return "passed"
    return "victim" if blame.lost_a_peer(end.exit_code, end.tail) else "failed"
