"""Judges a job that another system's controller ran. A pass needs the controller's word, but that is not enough."""

from __future__ import annotations

from muster.agent import events
from muster.agent.events import ContainerEnded, ContainerStarted, ContainerStopped, ControllerEnded, JobDeclared
from muster.agent.reasons import Outcome, Reason, how_it_ended
from muster.model.result import RankResult, RankStatus
from muster.verdict import blame
from muster.verdict.evidence import Evidence
from muster.verdict.findings import Cause, Finding


class ContainerJudge:
    """Judges the containers of such a job. It keeps them by (node, name), and the results number them by name."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._starts = {(each.node, each.name): each for each in evidence.all(ContainerStarted)}
        self._ends = {(each.node, each.name): each for each in evidence.all(ContainerEnded)}
        self._stopped = {(each.node, each.name): each for each in evidence.all(ContainerStopped)}
        keys = sorted({*self._starts, *self._ends}, key=lambda key: key[::-1])
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._endings = evidence.all(ControllerEnded)
        self._succeeded = bool(self._endings) and all(each.succeeded and not each.doubt for each in self._endings)
        self._failed = {self._numbers[key]: self._ends[key] for key in keys if self._failure_stands(key)}

    def fault(self) -> Cause | None:
        """Returns what is known to have gone wrong."""
        faults = sorted(
            self._evidence.decisive_faults(), key=lambda fault: (fault.reason is not Reason.CANCELLED, not fault.gone)
        )
        if outranking := [fault for fault in faults if fault.reason.outcome is not Outcome.TIMED_OUT]:
            return Cause.of(outranking[0])
        failed = self._failed
        suspects = {number: end for number, end in failed.items() if not blame.lost_a_peer(end.exit_code, end.tail)}
        # An earlier try that was allowed to fail does not explain the one that was not.
        suspects = {number: end for number, end in suspects.items() if not end.tolerated} or suspects
        if suspects:
            first, *others = suspects.values()
            more = f"; {len(others)} more container(s) failed too" if others else ""
            message = f"{first.name} {how_it_ended(first.exit_code)}{more}"
            return Cause(Reason.EXIT_CODE, message, blame.last_lines(first.tail), tuple(suspects))
        if faults:
            return Cause.of(faults[0])
        if failed:
            first = next(iter(failed.values()))
            message = f"{first.name} lost a peer; the cause is unknown"
            return Cause(Reason.EXIT_CODE, message, blame.last_lines(first.tail))
        return self._controller_failure()

    def check(self) -> Finding:
        """Makes the `ranks` check.

        It is proven if the controller reports success, and the working pods were seen to start and to end well.
        """
        if self._failed:
            return Finding.failed(Reason.EXIT_CODE, f"{next(iter(self._failed.values())).name} failed")
        if self._evidence.decisive_faults():
            return Finding.unproven("the job did not get to its end", Reason.NO_EVIDENCE)
        if failure := self._controller_failure():
            return Finding("failed", failure)
        if not self._endings:
            return Finding.unproven("the job's controller never reported its end", Reason.NO_EVIDENCE)
        declared = {each.job: each for each in self._evidence.all(JobDeclared)}
        jobs = {each.job for each in self._starts.values() if each.role != "companion"}
        if not declared or jobs - declared.keys():
            return Finding.unproven("nothing says which pods the job has", Reason.NO_EVIDENCE)
        gap = next(filter(None, map(self._gap, declared.values())), None)
        return gap or Finding.proven(self._endings[0].message or "the job succeeded")

    def notes(self) -> list[str]:
        """Returns what a reader should know about a success, such as that some pods did not finish."""
        if not self._succeeded:
            return []
        notes = []
        for job in self._evidence.all(JobDeclared):
            cut_short = sorted({each.pod for key, each in self._working(job).items() if key in self._stopped})
            if cut_short and job.ends_early:
                notes.append(
                    f"{job.job} was ended early by its {job.ends_early}: {', '.join(cut_short)} did not finish"
                )
            elif cut_short:
                notes.append(f"{job.job} succeeded before {', '.join(cut_short)} had finished")
            elif job.ends_early and not job.ends_early.startswith("elastic"):
                notes.append(f"{job.job} has a {job.ends_early}, by which it can succeed before all its pods have run")
        if failed := [each.name for each in self._evidence.all(events.ChildEnded) if not each.completed]:
            notes.append(f"the job is Completed, though {', '.join(dict.fromkeys(failed))} failed")
        return notes

    def results(self, cause: Cause) -> list[RankResult]:
        results = []
        for key, number in self._numbers.items():
            end = self._ends.get(key)
            log = self._starts[key].log if key in self._starts else ""
            status = _status(number, end, cause)
            results.append(RankResult(number, key[0], end.exit_code if end else None, status, log, key[1]))
        return results

    def _failure_stands(self, key: tuple[int, str]) -> bool:
        """Says whether a container failed in a way that counts.

        A failure within the file's limits counts unless a later try makes it good, or the job can do without.
        """
        end, start = self._ends.get(key), self._starts.get(key)
        if end is None or end.exit_code == 0:
            return False
        if not end.tolerated or start is None:
            return True
        if start.role == "companion" or not self._endings:
            return False
        if start.dispensable and (self._succeeded or not start.place):
            return False
        successors = (self._ends.get(other) for other, each in self._starts.items() if each.place == start.place)
        return not any(each and each.exit_code == 0 for each in successors)

    def _controller_failure(self) -> Cause | None:
        """Returns what speaks against a success in the controller's own report, if anything."""
        for ending in self._endings:
            deleted = [
                self._starts[key].pod for key, each in self._stopped.items() if each.deleted and key in self._starts
            ]
            if not ending.succeeded and deleted and "BackoffLimitExceeded" in ending.message:
                return Cause(Reason.EVICTED, f"pod {deleted[0]} was deleted while the job ran")
            if not ending.succeeded:
                return Cause(Reason.CONTROLLER, ending.message or "the job's controller reports that it failed")
            if ending.doubt:
                return Cause(Reason.CONTROLLER, f"{ending.message}, but {ending.doubt}")
        is_sweep = any(each.sweep for each in self._evidence.all(JobDeclared))
        if self._endings and is_sweep and not any(each.completed for each in self._evidence.all(events.ChildEnded)):
            return Cause(Reason.CONTROLLER, "the sweep is Completed, but none of its trials is")
        return None

    def _working(self, job: JobDeclared) -> dict[tuple[int, str], ContainerStarted]:
        return {
            key: each for key, each in self._starts.items() if each.job == job.job and each.role in ("worker", "helper")
        }

    def _gap(self, job: JobDeclared) -> Finding | None:
        """Returns what is missing from the proof that a job's working pods ran, if anything."""
        if not job.pods:
            return None
        working = self._working(job)
        if unended := [key[1] for key in working if key not in self._ends and key not in self._stopped]:
            return Finding.unproven(f"{unended[0]} was not seen to end", Reason.NO_EVIDENCE)
        if unstarted := [key[1] for key in (*self._ends, *self._stopped) if key not in self._starts]:
            return Finding.unproven(f"{unstarted[0]} was not seen to start", Reason.NO_EVIDENCE)
        workers = {key: each for key, each in working.items() if each.role == "worker"}
        seen = len({each.pod for each in workers.values()})
        needed = 1 if job.ends_early else job.pods
        if seen < needed:
            how_many = f"only {seen}" if seen else "none"
            return Finding.unproven(
                f"{job.job} reports success, but {how_many} of its {job.pods} working "
                "pod(s) was seen. If they did run, the kind's `name-label` or `keep-pods` under `kinds` is missing"
            )
        if not any(key in self._ends for key in workers):
            return Finding.unproven(f"{job.job} reports success, but none of its working pods came to its own end")
        return None


def _status(number: int, end: ContainerEnded | None, cause: Cause) -> RankStatus:
    if number in cause.at_fault:
        return "culprit" if number == cause.culprit else "failed"
    if end is None:
        return "stopped"
    if end.exit_code == 0:
        return "passed"
    return "victim" if blame.lost_a_peer(end.exit_code, end.tail) else "failed"
