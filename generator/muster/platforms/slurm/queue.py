"""Reads this user's pools from squeue. A pool's tags, and the jobs that run in it, are in its Slurm job's comment."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from shlex import quote

from muster.agent.reasons import Reason
from muster.clients.ssh.shell import Shell
from muster.core import ownership
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.ownership import Tags

ERROR_IN_COMMENT = " error: "
# Begins that error if another allocation would do no better.
UNFIT_IN_ERROR = "unfit: "
# The tags in which a job differs from its pool.
_OF_A_JOB = (ownership.JOB, ownership.BEGAN, ownership.KEPT_UNTIL)
_LONGEST_COMMENT = 1000
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT"
# A user's profile may set these or wrap the commands, which would hide jobs, label output, or make many jobs of one.
PLAIN_COMMANDS = (
    'unset "${!SQUEUE_@}" "${!SCANCEL_@}" SBATCH_WAIT SBATCH_ARRAY_INX SBATCH_CLUSTERS SLURM_CLUSTERS SLURM_LABELIO\n'
    "unset -f sbatch scancel scontrol sinfo squeue srun\n"
)
_PASSING_FAULT = re.compile(
    "Unable to contact slurm controller|Socket timed out|Resource temporarily unavailable|Zero Bytes were transmitted"
    "|Communication connection failure|Connection re(fused|set)|RPC rate|in standby mode",
    re.IGNORECASE,
)
_NOT_FOUND = 127
_LIST = "squeue --me --all --noheader --states=all --format='%i|%T|%r|%N|%B|%j|%k'"


@dataclass(frozen=True)
class Allocation:
    """A Slurm job that is a pool. `nodes` is in Slurm's short form, and `jobs` has each job's own tags by name."""

    id: str
    state: str
    reason: str
    nodes: str
    name: str
    tags: Tags
    jobs: Mapping[str, Tags]
    error: str
    batch_host: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED.split()


def comment_of(tags: Tags, jobs: Mapping[str, Tags]) -> str:
    listed = ("job=" + "/".join(job.get(key, "") for key in _OF_A_JOB) for job in jobs.values())
    return " ".join([*(f"{key}={value}" for key, value in tags.items()), *listed])


def _parse(line: str) -> Allocation | None:
    """Returns the pool in a line of squeue's, or None for any other job."""
    if not (found := re.fullmatch(r"(\d+)\|(\w+)\|([^|]*)\|([^|]*)\|([^|]*)\|(muster-[a-z0-9-]+)\|(.*)", line)):
        return None
    comment, _, error = found[7].partition(ERROR_IN_COMMENT)
    pairs = [word.partition("=")[::2] for word in comment.split()]
    jobs = (dict(zip(_OF_A_JOB, value.split("/"), strict=False)) for key, value in pairs if key == "job")
    tags = {key: value for key, value in pairs if key != "job"}
    by_name = {job[ownership.JOB]: {key: value for key, value in job.items() if value} for job in jobs}
    pool = Allocation(found[1], found[2], found[3], found[4], found[6], tags, by_name, error.strip(), found[5])
    return pool if tags.get(ownership.VERSION) == "1" else None


class Queue:
    """Runs Slurm's commands on the login node. All threads share one listing, to spare the controller."""

    def __init__(self, shell: Callable[[], Shell]) -> None:
        self._shell = shell
        self._lock = threading.RLock()
        self._listing: list[Allocation] = []
        self._listed = -float("inf")
        self._names: dict[str, list[str]] = {}

    def run(self, script: str, given: bytes = b"", *, silence: float | None = None) -> str:
        """Returns the script's output. Raises InfrastructureError with Slurm's words if it fails.

        A slow script names the `silence` that it needs, and gets a shell of its own.
        """
        shell, script = self._shell(), PLAIN_COMMANDS + script
        finished = shell.run_alone(script, given, silence=silence) if silence else shell.run(script, given)
        if finished.code == 0:
            return finished.output
        said = "; ".join(dict.fromkeys(finished.errors.splitlines()[-4:]))
        if finished.code == _NOT_FOUND:
            fix = "Name the login node as the cluster's `host`, or put Slurm's commands on the PATH with `init`"
            raise InfrastructureError(Reason.PROVIDER, f"on {shell.host}, {said}. {fix}")
        raise TryAgain(said) if _PASSING_FAULT.search(said) else Rejected(said)

    def change(self, script: str, given: bytes = b"") -> str:
        """Runs a script after which the listing is out of date."""
        with self._lock:
            self._listed = -float("inf")
            return self.run(script, given)

    def cancel(self, job_id: str) -> None:
        """Cancels a job of this user's, unless it has ended."""
        # Without the filter, an operator's account could cancel another user's job that has got the id since.
        cancel = f'scancel --user="$(id -un)" {job_id} || exit'
        # Most jobs are gone in a moment, and the deletion's own pauses are longer.
        is_listed = f"squeue --noheader --jobs={job_id} 2>/dev/null | grep -q ."
        wait = f"for pause in 0.02 0.02 0.02 0.04 0.04 0.04 0.04; do {is_listed} || break; sleep $pause; done"
        with self._lock:
            # A pool and its job are deleted side by side, and whichever comes second can go by the first one's listing.
            if any(each.id == job_id and each.has_ended for each in self._listing):
                return
            try:
                self._take_listing(self.change(f"{cancel}\n{wait}\n{_LIST}"))
            except Rejected as error:
                if not re.search("Invalid job id|already complet", str(error)):
                    raise

    def pools(self, *, at_most_old: float) -> list[Allocation]:
        """Returns this user's pools, oldest first, with those that have ended in the last minutes."""
        since = time.monotonic() - at_most_old
        with self._lock:
            if self._listed < since:
                self._take_listing(self.run(_LIST))
            return self._listing

    def _take_listing(self, output: str) -> None:
        self._listing = sorted(filter(None, map(_parse, output.split("\n"))), key=lambda each: int(each.id))
        self._listed = time.monotonic()

    def pool(self, name: str, *, at_most_old: float) -> Allocation | None:
        """Returns the last allocation of this name. There are several after a resize."""
        return next((each for each in reversed(self.pools(at_most_old=at_most_old)) if each.name == name), None)

    def node_names(self, allocation: Allocation) -> list[str]:
        with self._lock:
            if allocation.nodes not in self._names:
                self._names[allocation.nodes] = self.run(f"scontrol show hostnames {quote(allocation.nodes)}").split()
        # Node 0 runs a user's batch script, which expects to be where Slurm would have put it.
        return sorted(self._names[allocation.nodes], key=lambda name: name != allocation.batch_host)

    def set_job(self, pool: str, job: str, tags: Tags | None) -> None:
        """Lists a job in its pool's comment with these tags, or with None takes it out."""
        with self._lock:
            if not (allocation := self.pool(pool, at_most_old=5)) or allocation.has_ended:
                return
            jobs = {name: each for name, each in allocation.jobs.items() if name != job}
            jobs |= {job: {key: tags[key] for key in _OF_A_JOB if key in tags}} if tags else {}
            if jobs == allocation.jobs:
                return
            if len(comment := comment_of(allocation.tags, jobs)) > _LONGEST_COMMENT:
                raise InfrastructureError(
                    Reason.PROVIDER, f"a Slurm pool holds no more than {len(jobs) - 1} jobs at once"
                )
            try:
                self.run(f"scontrol update JobId={allocation.id} {quote(f'Comment={comment}')}")
            except Rejected:
                if (now := self.pool(pool, at_most_old=0)) and now.state in ("PENDING", "RUNNING"):
                    raise
            self._listing = [replace(each, jobs=jobs) if each is allocation else each for each in self._listing]


class Rejected(InfrastructureError):
    """One of Slurm's commands has refused what it was asked. The message is its own."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.PROVIDER, message)


def seconds_in(duration: str) -> int:
    """Reads a time as squeue prints it: [[days-]hours:]minutes:seconds."""
    parts = reversed(re.findall(r"\d+", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
