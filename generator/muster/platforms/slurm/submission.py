"""Writes what sbatch is given for a pool: its options, and the batch script that starts a keeper on each node."""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Iterator, Sequence

from muster.agent.keeper import exit_codes
from muster.agent.layout import BATCH_VARIABLES
from muster.core import ownership
from muster.core.errors import BadInput, Problem
from muster.core.ownership import Tags
from muster.jobfiles.sbatch.options import Option, completions, is_beyond_a_pool, split_argument, why_dropped
from muster.model.config import NodeType
from muster.model.job import ForeignFile, Job
from muster.model.provider import Shape
from muster.plan.worst_case import WIND_DOWN_SECONDS
from muster.platforms.remote import orders
from muster.platforms.slurm.queue import ERROR_IN_COMMENT, UNFIT_IN_ERROR, comment_of

_PLAIN_KEYS = {"partition": "partition", "account": "account", "qos": "qos", "constraint": "constraint"}
# {an option that a node type cannot have: why}, beside those that muster takes from no batch script either.
_NOT_FOR_A_NODE_TYPE = {
    "nodes": "the job's `nodes` says how many there are",
    "ntasks": "Slurm would fit the number of nodes to it. The job's `nodes` and the node type's `cpu` give the size",
    "time": "the limit follows from the job's `timeout`",
    "begin": "the job has to start within its `start-timeout`. Run muster later instead",
    "dependency": "the job would wait for others, which are no part of this run",
    "hold": "nobody would release the job",
    "signal": "the signal would reach muster's processes, and not the ranks",
}
# How Slurm says that it has killed a step for its memory, without and with cgroups. It is a pattern for grep -iE too.
OVER_MEMORY = "exceeded (job |step )?(virtual )?memory limit|oom.kill|out of memory"
_OF_A_BATCH_STEP = "^(SLURM|SRUN_|SBATCH_|(GLOO_SOCKET_IFNAME|GPU_DEVICE_ORDINAL|(CUDA|ROCR)_VISIBLE_DEVICES)=)"
# For a start, an image's pull, and the workflow's own steps.
_SPARE_SECONDS = 900


def check_node_type(node_type: NodeType) -> None:
    """Raises BadInput if the keys contradict each other, or would take the allocation out of muster's hands."""
    if "gpu-type" in node_type.options and not node_type.gpus:
        raise BadInput(Problem("`gpu-type` goes with `gpus`; say how many each node needs", node_type.place))
    for argument in node_type.options.get("sbatch-args", ()):
        name = argument.partition("=")[0].removeprefix("--")
        if why := next(filter(None, map(_why_not_for_a_node_type, completions(name))), None):
            raise BadInput(Problem(f"`sbatch-args`: remove --{name}, since {why}", node_type.place))


def _why_not_for_a_node_type(name: str) -> str | None:
    if name in _NOT_FOR_A_NODE_TYPE or not is_beyond_a_pool(name):
        return _NOT_FOR_A_NODE_TYPE.get(name)
    return why_dropped(Option(name, None, 0)) or "muster has to submit one job of its own, which it can find and end"


def read_script(source: ForeignFile) -> Job | None:
    """Returns the job of a batch script, or None for any other file. Raises BadInput."""
    # Imported late, since the commands that only delete need none of it.
    from muster.jobfiles.sbatch.job import read_batch_job

    node_type, keys = source.node_type, source.node_type.options
    arguments = [*_of_plain_keys(node_type), *([f"--mincpus={keys['cpu']}"] if "cpu" in keys else [])]
    options = dict(map(split_argument, [*arguments, *keys.get("sbatch-args", ())]))
    job = read_batch_job(source, options, unset=["exclusive"] if keys.get("exclusive") is False else [])
    if job and node_type.container:
        raise source.refusal(
            f"a batch script runs on the node itself, where srun is, and node type {node_type.name} has `container`. "
            "Give the cell a node type without it, and have the script start its container, as with `srun apptainer`"
        )
    return job


def _of_plain_keys(node_type: NodeType) -> list[str]:
    """Returns the options for those of a node type's keys that do not depend on how many tasks a node has."""
    keys, gpus = node_type.options, node_type.gpus
    asked = [f"--{option}={keys[key]}" for key, option in _PLAIN_KEYS.items() if key in keys]
    asked += [f"--gres={':'.join(filter(None, ('gpu', keys.get('gpu-type'), str(gpus))))}"] if gpus else []
    asked += [f"--mem={keys['memory'].removesuffix('i')}"] if "memory" in keys else []
    return asked + (["--exclusive"] if keys.get("exclusive") else [])


def _for_musters_own_jobs(shape: Shape) -> list[str]:
    keys = shape.node_type.options
    return [
        *_of_plain_keys(shape.node_type),
        *(["--ntasks-per-node=1", f"--cpus-per-task={keys['cpu']}"] if "cpu" in keys else []),
        *keys.get("sbatch-args", ()),
        f"--nodes={shape.nodes.min}-{shape.nodes.max}",
    ]


def options_for(name: str, shape: Shape, tags: Tags, lifetime: int) -> list[str]:
    """Returns sbatch's options. `lifetime` is the seconds from now until the tags expire."""
    nodes, least = shape.nodes, least_minutes(shape)
    return [
        *(nodes.request or _for_musters_own_jobs(shape)),
        f"--job-name={name}",
        f"--comment={comment_of(tags, {})}",
        # A limit can never be raised, so it has room for a retry. Slurm may cut it down to what the jobs need.
        f"--time={max(least, _minutes(min(lifetime, 2 * shape.seconds + _SPARE_SECONDS)))}",
        f"--time-min={least}",
        # Which takes it out of the queue once it has expired.
        f"--deadline=now+{_minutes(lifetime) + least}minutes",
        "--no-requeue",
        *(["--no-kill"] if nodes.elastic else []),
        *("--export=ALL", "--chdir=/", "--output=/dev/null", "--error=/dev/null"),
    ]


def with_ever_less_time(options: Sequence[str], least: int) -> Iterator[list[str]]:
    """Yields the options as they are, and then with half as much time to spare each time, down to none."""
    at = max(index for index, each in enumerate(options) if each.startswith("--time="))
    spare = int(options[at].removeprefix("--time=")) - least
    for halvings in range(spare.bit_length() + 1):
        yield [*options[:at], f"--time={least + (spare >> halvings)}", *options[at + 1 :]]


def least_minutes(shape: Shape) -> int:
    """Returns the shortest time limit that will do."""
    # A script's `--time` is often its partition's limit, which leaves no room for muster's wind-down.
    return _minutes(shape.seconds - (WIND_DOWN_SECONDS if shape.nodes.request else 0))


def _minutes(seconds: int) -> int:
    return max(1, math.ceil(seconds / 60))


def batch_script(name: str, tags: Tags, workdir: str) -> str:
    """Returns the batch script. The runner may share no file with the nodes, so an error goes into the comment."""
    # A duration, since the nodes' clocks may differ from the runner's.
    keep = orders.verb_line("keep", name=name, tags=dict(tags), seconds=int(tags[ownership.EXPIRES]) - time.time())
    release = orders.verb_line("release", name=name)
    return f"""\
#!/bin/bash
# For a user's batch script, which is to see what this one does.
export {BATCH_VARIABLES}=$(env -0 | grep -zE '{_OF_A_BATCH_STEP}' | base64 -w0)
# One task on each node gets all that the job has there.
gpus=; [[ -z $SLURM_GPUS_PER_TASK || $SLURM_TASKS_PER_NODE = *,* ]] || gpus=--gres=gpu:$SLURM_GPUS_ON_NODE
unset "${{!SLURM_NTASKS@}}" SLURM_NPROCS SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK \\
  SLURM_CPUS_PER_GPU SLURM_GPU_BIND SLURM_TRES_BIND SLURM_DISTRIBUTION
on_each_node() {{
  srun "${{@:2}}" --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \\
    --ntasks-per-node=1 --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --mpi=none --export=ALL $gpus \\
    sh -c {shlex.quote(orders.verb_script(workdir))} <<<{shlex.quote(orders.code_line())}$'\\n'"$1"
}}
errors=$(on_each_node {shlex.quote(keep)} --job-name=muster-keeper 2>&1) && exit
code=$?
errors=$(grep -iE '{OVER_MEMORY}' <<<"$errors" || grep -v 'Exited with exit code' <<<"$errors")
errors=$(sort -u <<<"$errors" | tr '\\n' ' ')
[ ${{#errors}} -le 300 ] || {{ errors=${{errors::300}}; errors="${{errors% *}} ..."; }}
[ $code != {exit_codes.UNFIT} ] || errors="{UNFIT_IN_ERROR}$errors"
scontrol update "JobId=$SLURM_JOB_ID" {shlex.quote(f"Comment={comment_of(tags, {})}{ERROR_IN_COMMENT}")}"$errors"
# Keepers that Slurm has killed have left the checkout and the job's secrets.
[ $code = {exit_codes.UNFIT} ] || on_each_node {shlex.quote(release)} --job-name=muster-cleanup --immediate=5 --time=1
exit 1
"""
