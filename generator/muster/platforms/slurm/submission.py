"""Writes what sbatch is given for a pool: its options, and the batch script that starts a keeper on each node."""

from __future__ import annotations

import math
import shlex

from muster.core import ownership
from muster.core.errors import BadInput, Problem
from muster.core.ownership import Tags
from muster.model.config import NodeType
from muster.model.provider import Shape
from muster.platforms.remote import orders
from muster.platforms.slurm.queue import ERROR_IN_COMMENT, comment_of

_PLAIN_KEYS = {"partition": "partition", "account": "account", "qos": "qos", "constraint": "constraint"}
# With one of these the allocation would not be found, bounded or alone. sbatch also takes their abbreviations.
_MUSTERS_OWN = (
    "job-name comment nodes time time-min deadline requeue no-requeue no-kill array clusters wrap wait hold "
    "output error input chdir export export-file get-user-env uid parsable test-only help usage version"
)
# For a start, an image's pull, and the workflow's own steps.
_SPARE_SECONDS = 900


def check_node_type(node_type: NodeType) -> None:
    """Raises BadInput if the keys contradict each other, or would take the allocation out of muster's hands."""
    if "gpu-type" in node_type.options and not node_type.gpus:
        raise BadInput(Problem("`gpu-type` goes with `gpus`; say how many each node needs", node_type.place))
    for option in node_type.options.get("sbatch-args", ()):
        name = option.partition("=")[0].removeprefix("--")
        if any(own.startswith(name) for own in _MUSTERS_OWN.split()):
            raise BadInput(Problem(f"`sbatch-args`: muster itself decides --{name}; remove it", node_type.place))


def options_for(name: str, shape: Shape, tags: Tags, lifetime: int) -> list[str]:
    """Returns sbatch's options. `lifetime` is the seconds from now until the tags expire."""
    keys, nodes, gpus = shape.node_type.options, shape.nodes, shape.node_type.gpus
    asked = [f"--{option}={keys[key]}" for key, option in _PLAIN_KEYS.items() if key in keys]
    asked += [f"--gres={':'.join(filter(None, ('gpu', keys.get('gpu-type'), str(gpus))))}"] if gpus else []
    asked += ["--ntasks-per-node=1", f"--cpus-per-task={keys['cpu']}"] if "cpu" in keys else []
    asked += [f"--mem={keys['memory'].removesuffix('i')}"] if "memory" in keys else []
    asked += ["--exclusive"] if keys.get("exclusive") else []
    least = _minutes(shape.seconds)
    return [
        *asked,
        *keys.get("sbatch-args", ()),
        f"--job-name={name}",
        f"--comment={comment_of(tags, {})}",
        f"--nodes={nodes.min}-{nodes.max}",
        # A limit can never be raised, so it has room for a retry. Slurm may cut it down to what the jobs need.
        f"--time={max(least, _minutes(min(lifetime, 2 * shape.seconds + _SPARE_SECONDS)))}",
        f"--time-min={least}",
        # Which takes it out of the queue once it has expired.
        f"--deadline=now+{_minutes(lifetime) + least}minutes",
        "--no-requeue",
        *(["--no-kill"] if nodes.elastic else []),
        *("--export=ALL", "--chdir=/", "--output=/dev/null", "--error=/dev/null"),
    ]


def _minutes(seconds: int) -> int:
    return max(1, math.ceil(seconds / 60))


def batch_script(name: str, tags: Tags, workdir: str) -> str:
    """Returns the batch script. The runner may share no file with the nodes, so an error goes into the comment."""
    order = orders.order("keep", name=name, tags=dict(tags), expires=int(tags[ownership.EXPIRES])).decode()
    return f"""\
#!/bin/bash
# One task on each node gets all that the job has there.
unset SLURM_NTASKS SLURM_NPROCS SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK
errors=$(srun --job-name=muster-keeper --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \\
  --ntasks-per-node=1 --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --mpi=none --export=ALL \\
  sh -c {shlex.quote(orders.verb_script(workdir))} 2>&1 <<<{shlex.quote(order.strip())}) && exit
errors=$(grep -v 'Exited with exit code' <<<"$errors" | sort -u | tr '\\n' ' ' | cut -c-300)
scontrol update "JobId=$SLURM_JOB_ID" {shlex.quote(f"Comment={comment_of(tags, {})}{ERROR_IN_COMMENT}")}"$errors"
exit 1
"""
