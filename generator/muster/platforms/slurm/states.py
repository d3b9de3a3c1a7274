"""Says what the state of a pool's Slurm job means for the lane."""

from __future__ import annotations

import re

from muster.agent.boot import NO_PYTHON
from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.core.errors import InfrastructureError
from muster.core.retry import Pending
from muster.model.provider import Refused, Revoked, Shape
from muster.platforms.slurm import submission
from muster.platforms.slurm.queue import UNFIT_IN_ERROR, Allocation, Rejected

# sbatch accepts such a job, which would then wait for ever.
_NEVER_STARTS = re.compile(r"Partition(Node|Time)Limit|Invalid(Account|QOS)|\w+NotAllowed|\w+PerJob(Limit)?|QOSMin\w+")
_TOO_LONG = re.compile("PartitionTimeLimit|WallDuration")
_ENDINGS = {
    "PREEMPTED": (Reason.EVICTED, "Slurm preempted job {id}"),
    "NODE_FAIL": (Reason.NODE_LOST, "Slurm ended job {id}, since one of its nodes failed"),
    "BOOT_FAIL": (Reason.NODE_LOST, "Slurm ended job {id}, since one of its nodes did not boot"),
    "TIMEOUT": (Reason.NODE_LOST, "Slurm ended job {id} at its time limit"),
    "DEADLINE": (Reason.START_TIMEOUT, "Slurm could not start job {id} in time"),
    "CANCELLED": (Reason.CANCELLED, "somebody cancelled Slurm's job {id}"),
    "OUT_OF_MEMORY": (Reason.OUT_OF_MEMORY, "Slurm's job {id} ran out of memory; raise the node type's `memory`"),
}
# What sbatch says of a time limit above the partition's, the QOS's or the association's.
_REFUSED_FOR_TIME = re.compile("time-min|time limit is invalid|WallDuration|MinutesPerJob", re.IGNORECASE)
_REFUSED_STEP = re.compile(
    r"srun: (error: Unable to create step .*(Invalid generic resource|More processors requested|Memory specification"
    r"|Task count specification|Step limit reached)|unrecognized option|fatal: .*mutually exclusive).*"
)


def ending(allocation: Allocation | None) -> Fault:
    """Returns why an allocation has ended. With None, Slurm has forgotten it."""
    if allocation is None:
        return Fault(Reason.NODE_LOST, "the pool's Slurm job ended while muster was not attached")
    state = "OUT_OF_MEMORY" if re.search(submission.OVER_MEMORY, allocation.error, re.IGNORECASE) else allocation.state
    if state in _ENDINGS:
        reason, message = _ENDINGS[state]
        return Fault(reason, message.format(id=allocation.id))
    if NO_PYTHON in allocation.error:
        fix = "Put one there with the cluster's `init`"
        return Fault(
            Reason.PROVIDER, f"a node of Slurm's job {allocation.id} has no Python 3.9 or later on its PATH. {fix}"
        )
    if allocation.error.startswith(UNFIT_IN_ERROR):
        said = allocation.error.removeprefix(UNFIT_IN_ERROR)
        return Fault(Reason.PROVIDER, f"a node of Slurm's job {allocation.id} cannot use the `workdir`: {said}")
    if refused := refused_step(allocation.error):
        return Fault(Reason.PROVIDER, f"Slurm's job {allocation.id} may not start muster's keepers: {refused}")
    why = allocation.error or allocation.reason.replace("None", "")
    return Fault(Reason.NODE_LOST, f"Slurm's job {allocation.id} ended as {state}{f': {why}' if why else ''}")


def advice_on_time(shape: Shape) -> str:
    """Returns what to do about a time limit that is too short for the lane."""
    needed = f"The lane needs {submission.least_minutes(shape)} minutes"
    return f"{needed}; lower `timeout`, `test-retries` or `keep`, or choose another `partition`"


def was_requeued(allocation: Allocation) -> bool:
    """Says whether a waiting job's reason shows a failed launch, after which Slurm disregards --no-requeue."""
    return "requeued" in allocation.reason


def before_any_job(allocation: Allocation | None, shape: Shape) -> Pending | Refused | Revoked:
    """Returns the state of a pool that is not running."""
    if allocation is None or allocation.has_ended:
        fault = ending(allocation)
        is_own_failure = allocation is not None and allocation.state == "FAILED"
        if fault.reason.may_pass_on_retry and not is_own_failure:
            return Revoked(fault.message)
        return Refused(Reason.PROVIDER if fault.reason is Reason.NODE_LOST else fault.reason, fault.message)
    reason = "" if allocation.reason == "None" else f" ({allocation.reason})"
    # Among several partitions, the reason is that of only one.
    if _NEVER_STARTS.fullmatch(allocation.reason) and "," not in shape.node_type.options.get("partition", ""):
        fix = f"Change node type {shape.node_type.name}, or the job's `nodes`"
        if _TOO_LONG.search(allocation.reason):
            fix = advice_on_time(shape)
        return Refused(Reason.UNSCHEDULABLE, f"Slurm would never start job {allocation.id}{reason}. {fix}")
    return Pending(f"job {allocation.id} is {allocation.state.lower()}{reason}")


def is_for_time(error: Rejected) -> bool:
    """Says whether sbatch might take the request with a shorter time limit."""
    return bool(_REFUSED_FOR_TIME.search(str(error)))


def refused_step(errors: str) -> str | None:
    """Returns srun's words if it has refused a step, and would do so again."""
    return found[0] if (found := _REFUSED_STEP.search(errors)) else None


def refusal(error: Rejected, shape: Shape) -> InfrastructureError:
    """Returns the error for a request that sbatch has not taken."""
    said = str(error).replace("sbatch: error: ", "")
    said += f". {advice_on_time(shape)}" if shape.seconds and is_for_time(error) else ""
    if origins := [where for name, where in shape.nodes.origins if name in said.lower()]:
        said += f". {' '.join(origins)}"
    asked = f" with the script's options ({' '.join(shape.nodes.request)})" if shape.nodes.request else ""
    return InfrastructureError(Reason.UNSCHEDULABLE, f"Slurm refuses node type {shape.node_type.name}{asked}: {said}")
