"""Makes a lane's pool from one Slurm job, and reaches its nodes by steps of that job."""

from __future__ import annotations

import contextlib
import math
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.clients.ssh.config import write_config
from muster.clients.ssh.shell import Shell, has_terminal
from muster.config.container_keys import engines_for
from muster.core import console, ownership
from muster.core.errors import BadInput, InfrastructureError, TryAgain
from muster.core.ownership import Owner, Tags
from muster.core.retry import Pending
from muster.core.threads import creating
from muster.model.backend import Launch
from muster.model.config import ClusterConfig, NodeType
from muster.model.job import Nodes
from muster.model.provider import Diagnosis, Owned, PoolState, Ready, Request, Revoked, Shape
from muster.platforms.remote import orders
from muster.platforms.remote.login import ClusterLogin
from muster.platforms.remote.site import InPool, ListedJob, Member
from muster.platforms.slurm import states, submission
from muster.platforms.slurm.queue import PLAIN_COMMANDS, Allocation, Queue, Rejected

# How old a listing may be: at least, at most, and as a share of the time that a pool has waited.
_FRESH, _OLDEST, _SHARE_OF_WAIT = 0.1, 20.0, 1 / 8
# Until a job's nodes have cleaned up, Slurm does not say why it ended.
_SECONDS_TO_COMPLETE = 45
_ABOVE_THE_PARTITION = ("PartitionConfig", "PartitionTimeLimit")
_LIST_ENGINES = """\
if command -v apptainer || command -v singularity; then echo apptainer singularity; fi
if srun --help | grep -e --container-image >/dev/null; then echo pyxis; fi"""
# {(Slurm's job, node)}. Deletions open their own providers, and must not wait for these either.
_given_up: set[tuple[str, str]] = set()


class Allocations:
    """The Site of a Slurm cluster. All that is known of a pool is in its job, so nothing outlasts that."""

    keepers_lag = True

    def __init__(self, cluster: ClusterConfig) -> None:
        self._login, self._host = ClusterLogin(cluster), cluster.options.get("host")
        self._cluster, self._queue = cluster, Queue(self._shell)
        self.workdir = self._login.workdir
        # All by the pool's name. Times are by time.monotonic().
        self._waiting_since: dict[str, float] = {}
        self._completing_since: dict[str, float] = {}
        self._sizes: dict[str, int] = {}
        self._started: set[str] = set()
        self._fitted: set[str] = set()
        self._granted: dict[str, Sequence[Member]] = {}

    def _shell(self) -> Shell:
        return self._login.shell(self._host)

    # Pools.

    def requests(self, shape: Shape, owner: Owner, now: float, generation: int = 0) -> list[Request]:
        name, tags = owner.name("allocation", generation, hint=owner.lane, limit=40), owner.tags(now)
        body = {"sbatch": submission.options_for(name, shape, tags, owner.lifetime)}
        return [
            Request(name, f"{shape.nodes.min} x {shape.node_type.name} from Slurm", shape, InPool(name), tags, body)
        ]

    def begin(self, request: Request) -> None:
        # Names need not be unique, so a repeated submission would make a second job.
        look = f"squeue --me --all --noheader --states=PD,CF,R,S --name={request.name} --format=%i"
        script = f'live=$({look}) || exit\n[ -n "$live" ] || sbatch {shlex.join(request.body["sbatch"])}'
        self._waiting_since.pop(request.name, None)
        batch_script = submission.batch_script(request.name, request.tags, self.workdir).encode()
        try:
            creating(lambda: self._queue.change(script, batch_script))
        except Rejected as error:
            raise _refusal(error, request.shape) from error

    def poll(self, request: Request) -> PoolState:
        self._granted.pop(request.name, None)
        allocation, least = self._awaited(request.name), self._sizes.get(request.name, request.shape.nodes.min)
        if not least:
            return Ready()
        if allocation and allocation.state != "PENDING":
            self._started.add(allocation.id)
        elif allocation and (allocation.id in self._started or states.was_requeued(allocation)):
            # It would wait for two minutes, or for an operator.
            return Revoked(f"Slurm could not launch job {allocation.id}, and has put it back into the queue")
        if allocation and allocation.reason in _ABOVE_THE_PARTITION and self._fit_partition(allocation, request.shape):
            return Pending(f"job {allocation.id} is pending")
        if not (allocation and allocation.state == "RUNNING"):
            return states.before_any_job(allocation, request.shape)
        if len(self._live_nodes(allocation)) < least:
            return Revoked(f"job {allocation.id} is short of nodes")
        self._granted[request.name] = self._members_of(allocation)
        return Ready()

    def _fit_partition(self, allocation: Allocation, shape: Shape) -> bool:
        """Lowers a waiting job's time limit to its partition's if that is enough, and returns whether it has.

        Slurm would do so only when it next backfills, and until then gives the reason of a job that can never start.
        """
        if allocation.id in self._fitted:
            return False
        self._fitted.add(allocation.id)
        script = f'sinfo --noheader --partition="$(squeue --noheader --jobs={allocation.id} --format=%P)" --format=%l'
        with contextlib.suppress(Rejected, ValueError):
            most = max(_seconds(each) // 60 for each in self._queue.run(script).split())
            if most >= submission.least_minutes(shape):
                self._queue.change(f"scontrol update JobId={allocation.id} TimeLimit={most}")
                return True
        return False

    def _awaited(self, pool: str) -> Allocation | None:
        """Returns the pool's job. Slurm is asked ever less often while that waits."""
        waited = time.monotonic() - self._waiting_since.setdefault(pool, time.monotonic())
        allocation = self._queue.pool(pool, at_most_old=min(_OLDEST, max(_FRESH, waited * _SHARE_OF_WAIT)))
        if allocation and allocation.state == "RUNNING":
            self._waiting_since.pop(pool, None)
        return allocation

    def resize(self, request: Request, nodes: int) -> None:
        """Exchanges the allocation for another, since Slurm lets none grow."""
        if (allocation := self._queue.pool(request.name, at_most_old=0)) and not allocation.has_ended:
            if allocation.jobs:
                raise BadInput("a pool on Slurm cannot be resized while a job runs on it; wait for the job first")
            self._cancel(allocation.id)
        self._sizes[request.name] = nodes
        self._granted.pop(request.name, None)
        if nodes:
            left = int(request.tags[ownership.EXPIRES]) - int(time.time())
            shape = replace(request.shape, nodes=Nodes(nodes, nodes))
            self.begin(
                replace(request, body={"sbatch": submission.options_for(request.name, shape, request.tags, left)})
            )

    def find(self, tags: Tags) -> list[Owned]:
        return [
            Owned("pool", each.name, each.tags, deleting=each.state == "COMPLETING", handle=each.id)
            for each in self._queue.pools(at_most_old=_FRESH)
            if ownership.matches(each.tags, tags) and not (each.has_ended or self._awaits_only_the_lost(each))
        ]

    def _awaits_only_the_lost(self, allocation: Allocation) -> bool:
        """Says whether the job is over but for nodes that are lost, of which Slurm takes minutes to be sure."""
        has_lost = any(job == allocation.id for job, _ in list(_given_up))
        # Such a job lists only the nodes that have yet to clean up.
        return has_lost and allocation.state == "COMPLETING" and not self._live_nodes(allocation)

    def begin_delete(self, owned: Owned) -> None:
        self._cancel(owned.handle)

    def _cancel(self, job_id: str) -> None:
        # Without the filter, an operator's account could cancel another user's job that has got the id since.
        cancel = f'scancel --user="$(id -un)" {job_id} || exit'
        # Most jobs are gone in a moment, and the deletion's own pauses are longer.
        is_listed = f"squeue --noheader --jobs={job_id} 2>/dev/null | grep -q ."
        try:
            self._queue.change(f"{cancel}\nfor pause in 0.05 0.1 0.1; do {is_listed} || break; sleep $pause; done")
        except Rejected as error:
            if not re.search("Invalid job id|already complet", str(error)):
                raise

    # The nodes and jobs of a pool.

    def members(self, pool: str) -> Sequence[Member]:
        allocation = self._awaited(pool)
        return self._members_of(allocation) if allocation and allocation.state == "RUNNING" else []

    def _members_of(self, allocation: Allocation) -> list[Member]:
        return [Member(name, name, name) for name in self._queue.node_names(allocation)]

    def granted(self, pool: str) -> Sequence[Member]:
        return self._granted.get(pool, ())

    def _live_nodes(self, allocation: Allocation) -> list[str]:
        return [name for name in self._queue.node_names(allocation) if (allocation.id, name) not in _given_up]

    def route(self, pool: str, member: Member, script: str, *, terminal: bool = False) -> tuple[Shell, str]:
        if not (allocation := self._queue.pool(pool, at_most_old=math.inf)):
            raise TryAgain("the pool's Slurm job has ended")
        manner = "--pty" if terminal and has_terminal() else "--unbuffered"
        return self._shell(), f"{PLAIN_COMMANDS}exec {_step(allocation, [member.name], script, manner)}"

    def loss(self, pool: str, member: Member) -> Fault | None:
        allocation = self._queue.pool(pool, at_most_old=1)
        if allocation and allocation.state == "COMPLETING":
            if time.monotonic() - self._completing_since.setdefault(pool, time.monotonic()) < _SECONDS_TO_COMPLETE:
                raise TryAgain(f"Slurm is ending job {allocation.id}")
            return Fault(Reason.EVICTED, f"Slurm ended job {allocation.id}, and has not said why")
        if allocation and allocation.state in ("SUSPENDED", "STOPPED", "PENDING"):
            return Fault(Reason.EVICTED, f"Slurm has taken the nodes from job {allocation.id} ({allocation.state})")
        # A job whose launch fails is requeued in spite of --no-requeue, and an elastic one goes on without a node.
        if allocation and allocation.state == "RUNNING" and member.name not in self._queue.node_names(allocation):
            return Fault(Reason.NODE_LOST, f"Slurm has taken the node {member.name} from job {allocation.id}")
        return None if allocation and not allocation.has_ended else states.ending(allocation)

    def give_up_on(self, pool: str, member: Member) -> None:
        if allocation := self._queue.pool(pool, at_most_old=math.inf):
            _given_up.add((allocation.id, member.name))

    def check(self, launch: Launch) -> None:
        self._try_out(Shape(launch.cell.node_type, launch.cell.job.nodes), launch.tags)

    def _try_out(self, shape: Shape, tags: Tags) -> None:
        """Has sbatch check a request without submitting it."""
        options = submission.options_for("muster-check", shape, tags, lifetime=3600)
        # sbatch would fail if it expected the job to start later than this.
        timeless = [each for each in options if not each.startswith("--deadline")]
        try:
            self._queue.run(f"sbatch --test-only {shlex.join(timeless)} --wrap=true")
        except Rejected as error:
            raise _refusal(error, shape) from error

    def jobs(self, tags: Tags) -> list[ListedJob]:
        live = (
            each
            for each in self._queue.pools(at_most_old=_FRESH)
            if each.state in ("PENDING", "CONFIGURING", "RUNNING")
        )
        listed = (ListedJob(pool.name, name, {**pool.tags, **own}) for pool in live for name, own in pool.jobs.items())
        return [job for job in listed if ownership.matches(job.tags, tags)]

    def announce(self, launch: Launch, pool: str) -> None:
        self._queue.set_job(pool, launch.name, launch.tags)

    def hold(self, launch: Launch, pool: str, until: int) -> None:
        if not (allocation := self._queue.pool(pool, at_most_old=0)) or allocation.state != "RUNNING":
            raise InfrastructureError(Reason.NODE_LOST, "Slurm has ended the allocation")
        self._queue.set_job(pool, launch.name, {**launch.tags, ownership.KEPT_UNTIL: str(until)})
        # Only an operator may set a job's end, but its owner may lower its limit.
        left = self._queue.run(f"squeue --noheader --jobs={allocation.id} --format=%L").partition("\n")[0]
        spare = _seconds(left) - (until - time.time())
        if spare < 0:
            console.warning(f"Slurm's time limit ends job {allocation.id} in {left}, before its `keep` is over")
        elif spare >= 60:
            # Where a site forbids this, the keepers end the pool some minutes later.
            with contextlib.suppress(Rejected):
                self._queue.change(f"scontrol update JobId={allocation.id} TimeMin=1 TimeLimit-={int(spare // 60)}")

    def remove(self, job: ListedJob) -> None:
        allocation = self._queue.pool(job.pool, at_most_old=math.inf if job.with_pool else _FRESH)
        if job.with_pool:
            if allocation:
                self._cancel(allocation.id)
            return
        if allocation and allocation.state == "RUNNING" and (nodes := self._live_nodes(allocation)):
            script = _step(allocation, nodes, orders.verb_script(self.workdir))
            try:
                self._queue.run(script, orders.order("remove_job", name=job.pool, job_name=job.name), silence=100)
            except InfrastructureError as error:
                # An allocation that ends takes its jobs along.
                if (now := self._queue.pool(job.pool, at_most_old=0)) and now.state == "RUNNING":
                    raise TryAgain(str(error)) from error
        self._queue.set_job(job.pool, job.name, None)

    def environment(self, pool: str, folder: Path) -> Mapping[str, str]:
        allocation = self._queue.pool(pool, at_most_old=math.inf)
        variables = {"MUSTER_SLURM_JOB": allocation.id if allocation else ""}
        if self._host:
            variables["MUSTER_SSH_CONFIG"] = str(write_config(self._login.settings, [self._host], folder / "ssh"))
        return variables

    def checks(self, node_types: Sequence[NodeType]) -> list[Diagnosis]:
        try:
            version = self._queue.run("sbatch --version && squeue --me >/dev/null").partition("\n")[0]
        except InfrastructureError as error:
            return [Diagnosis("login", False, str(error))]
        found = [Diagnosis("login", True, f"{version} on {self._shell().host}")]
        for node_type in node_types:
            try:
                self._try_out(Shape(node_type, Nodes()), {ownership.VERSION: "1"})
                found.append(Diagnosis(f"node type {node_type.name}", True, "sbatch would take a job on one node"))
            except InfrastructureError as error:
                found.append(Diagnosis(f"node type {node_type.name}", False, str(error)))
        return found + [self._examine_engine(each) for each in node_types if each.container]

    def _examine_engine(self, node_type: NodeType) -> Diagnosis:
        """Looks on the login node, whose srun would show pyxis, but which may lack a program that the nodes have."""
        subject, names = f"node type {node_type.name}: engine", engines_for(self._cluster, node_type)
        try:
            found = self._queue.run(_LIST_ENGINES).split()
        except InfrastructureError as error:
            return Diagnosis(subject, False, str(error))
        if name := next((each for each in names if each in found), None):
            return Diagnosis(subject, True, f"the login node has {name}")
        if names == ["pyxis"]:
            return Diagnosis(subject, False, "srun has no `--container-image`, so pyxis is not installed")
        return Diagnosis(
            subject, True, "not checked: the login node has none, and only a run shows what the nodes have"
        )


def _step(allocation: Allocation, nodes: Sequence[str], script: str, *options: str) -> str:
    """Returns the command that runs a script for sh once on each of these nodes, beside all else that runs there."""
    where = [
        f"--jobid={allocation.id}",
        f"--nodelist={','.join(nodes)}",
        f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}",
    ]
    how = ["--job-name=muster", "--overlap", "--mpi=none", "--export=ALL", "--chdir=/", "--quiet"]
    return shlex.join(["srun", *where, "--ntasks-per-node=1", *how, *options, "sh", "-c", script])


def _seconds(duration: str) -> int:
    """Reads a time as squeue prints it: [[days-]hours:]minutes:seconds."""
    parts = reversed(re.findall(r"\d+", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def _refusal(error: Rejected, shape: Shape) -> InfrastructureError:
    said = str(error).replace("sbatch: error: ", "")
    said += f". {states.advice_on_time(shape)}" if re.search("time-min|time limit|WallDuration", said) else ""
    asked = f" with the script's options ({' '.join(shape.nodes.request)})" if shape.nodes.request else ""
    return InfrastructureError(Reason.UNSCHEDULABLE, f"Slurm refuses node type {shape.node_type.name}{asked}: {said}")
