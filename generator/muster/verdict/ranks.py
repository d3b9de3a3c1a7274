"""Judges the ranks of muster's own jobs: whether all of them passed, and else which one is at fault."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from muster.agent import events
from muster.agent.events import RankEnded
from muster.agent.reasons import Outcome, Reason, how_it_ended
from muster.model.result import RankResult, RankStatus
from muster.verdict import blame
from muster.verdict.evidence import Evidence
from muster.verdict.findings import Cause, Finding


def check_ranks(evidence: Evidence, made_good: Collection[str]) -> Finding:
    """Makes the `ranks` check.

    It is proven if every rank was seen to start and to end well, and its node to hand in its files. The ranks of
    a group that a retry has `made_good` may have failed.
    """
    job, starts = evidence.job, evidence.deciding_ranks()
    if job.elastic:
        group = evidence.passing_group()
        nodes = {0} | {each.node for each in starts if group}
    else:
        launches = evidence.all(events.Launched)
        complete = (
            {each.session for each in launches} == set(range(job.sessions))
            and {each.group for each in starts} == {each.group for each in launches}
            and all(each.group in made_good or evidence.all_passed(each.group, each.world_size) for each in launches)
        )
        group = launches[-1].group if complete else None
        nodes = set(range(job.nodes))
    ends = (each for each in evidence.all(RankEnded) if each.group not in made_good)
    not_passed = {each.rank for each in ends if each.exit_code or each.stopped}
    if group is None and not_passed:
        stops = [each for each in evidence.all(events.GroupStopped) if each.group not in made_good]
        if stops := [each for each in stops if each.reason is Reason.TEST_FAILED]:
            return Finding.failed(Reason.EXIT_CODE, f"{blame.named(not_passed)} had to be stopped: {stops[0].message}")
        return Finding.failed(Reason.NO_EVIDENCE, f"{blame.named(not_passed)} failed or had to be stopped")
    groups = dict.fromkeys(each.group for each in starts if each.group not in made_good)
    if broke := next(filter(None, map(evidence.break_of, groups)), None):
        return Finding.failed(Reason.LAUNCHER, broke.message)
    if missing := nodes - (evidence.collected & {each.node for each in evidence.all(events.NodeEnded)}):
        return Finding.unproven(f"the results of {blame.named(missing, 'node')} did not arrive", Reason.NO_EVIDENCE)
    served = {each.node for each in evidence.all(events.ServiceEnded) if each.outlasted}
    if job.serves and (unserved := nodes - served):
        what = f"the service on {blame.named(unserved, 'node')} was not seen to last until the command's end"
        return Finding.unproven(what, Reason.SERVICE)
    if group is None or not evidence.finished:
        return Finding.unproven("the job ended without showing that every rank had passed", Reason.NO_EVIDENCE)
    return Finding("proven", Cause(Reason.OK, "every rank passed", group=group))


def failure_of(evidence: Evidence, group: str) -> Cause | None:
    """Returns why a group of ranks failed and which of them are at fault, or None if none failed by itself."""
    cause = _failure_of_ranks(evidence, group)
    said = blame.last_lines("".join(each.output for each in evidence.of_group(events.LauncherSaid, group)))
    if cause and said not in cause.excerpt:
        return replace(cause, excerpt=f"{cause.excerpt}\n\nLast lines of mpirun:\n{said}".lstrip())
    return cause


def _failure_of_ranks(evidence: Evidence, group: str) -> Cause | None:
    ranks = sorted(evidence.of_group(RankEnded, group), key=lambda each: each.rank)
    failed = [each for each in ranks if each.exit_code != 0 and not each.stopped]
    stop = next((each.reason for each in evidence.of_group(events.GroupStopped, group)), None)
    broke = evidence.break_of(group)
    if not failed and not broke and stop not in (Reason.EARLY_EXIT, Reason.EXIT_CODE):
        return None
    suspects = [each for each in failed if not blame.lost_a_peer(each.exit_code, each.tail)]
    if breaker := blame.breaker(broke, ranks, suspects):
        assert broke
        excerpt = "\n\n".join(filter(None, [blame.last_lines(breaker.tail), blame.stacks([breaker])]))
        message = broke.message + blame.failed_test_in(breaker.tail)
        return Cause(Reason.EXIT_CODE, message, excerpt, (breaker.rank,), group)
    if suspects:
        first, numbers = suspects[0], tuple(each.rank for each in suspects)
        if blame.ran_out_of_memory(first):
            reason, what = Reason.OUT_OF_MEMORY, "ran out of memory"
        else:
            reason, what = Reason.EXIT_CODE, how_it_ended(first.exit_code)
        others = f"; {blame.named(numbers[1:])} failed too" if numbers[1:] else ""
        message = f"rank {first.rank} (node {first.node}) {what}{blame.failed_test_in(first.tail)}{others}"
        return Cause(reason, message, blame.last_lines_of_crash(first.tail), numbers, group)
    if hung := [each for each in ranks if blame.raised_before_it_was_stopped(each)]:
        numbers = tuple(each.rank for each in hung)
        message = f"{blame.named(numbers)} raised an exception, and then did not exit"
        return Cause(Reason.EXIT_CODE, message, blame.last_lines(hung[0].tail), numbers, group)
    of_the_others = blame.stacks(ranks) or (_tail_of(failed[0]) if failed else "")
    early = [each for each in ranks if (each.exit_code == 0 and not each.stopped) or each.finalizing]
    if broke and not (early and len(early) < len(ranks)):
        excerpt = "\n\n".join(filter(None, [blame.last_lines(broke.output), of_the_others]))
        return Cause(Reason.LAUNCHER, broke.message, excerpt, group=group)
    if early:
        numbers = tuple(each.rank for each in early)
        how = "went into MPI_Finalize" if early[0].finalizing else "exited with code 0"
        message = f"{blame.named(numbers)} {how} while the other ranks still needed it"
        message += blame.failed_test_in(early[0].tail)
        excerpt = "\n\n".join(filter(None, [_tail_of(early[0]), of_the_others]))
        return Cause(Reason.EARLY_EXIT, message, excerpt, numbers, group)
    if not failed:
        return None
    message = (
        f"{blame.named(each.rank for each in failed)} lost a peer or timed out waiting for one; the cause is unknown"
    )
    return Cause(Reason.EXIT_CODE, message, of_the_others, group=group)


def rank_results(evidence: Evidence, cause: Cause, made_good: Collection[str]) -> list[RankResult]:
    """Returns a result for each rank of one launch.

    That is the launch that the verdict is about, or else the first with a failure that stands, or else the last.
    """
    starts, ends = evidence.all(events.RankStarted), evidence.all(RankEnded)
    if not starts:
        return []
    failed_groups = set() if evidence.job.elastic else {each.group for each in ends if each.exit_code != 0}
    failed_groups.difference_update(made_good)
    in_order = [each.group for each in evidence.all(events.Launched) if each.group in failed_groups]
    group = cause.group or (in_order[0] if in_order else max(starts, key=lambda each: each.time).group)
    ended = {each.rank: each for each in ends if each.group == group}
    results, at_fault = [], set(cause.at_fault)
    for start in sorted((each for each in starts if each.group == group), key=lambda each: each.rank):
        end = ended.get(start.rank)
        status = _status(start.rank in at_fault, end, cause)
        results.append(
            RankResult(start.rank, start.node, end.exit_code if end else None, status, f"logs/rank-{start.rank}.log")
        )
    return results


def _status(at_fault: bool, end: RankEnded | None, cause: Cause) -> RankStatus:
    if at_fault:
        return "failed" if cause.culprit is None else "culprit"
    if end is None:
        return "stopped" if cause.reason is Reason.CANCELLED else "lost"
    if end.stopped:
        return "stopped"
    if end.exit_code == 0 or cause.reason is Reason.OK:
        return "passed"
    interrupted = cause.reason.outcome is Outcome.INFRASTRUCTURE
    return "victim" if interrupted or blame.mentions_lost_peer(end.tail) else "failed"


def _tail_of(rank: RankEnded) -> str:
    return f"Last lines of rank {rank.rank}:\n{blame.last_lines(rank.tail, 15)}" if rank.tail.strip() else ""
