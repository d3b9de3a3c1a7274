"""Tries the login and each node type for `muster doctor`, without submitting a job."""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.config.container_keys import engines_for
from muster.core import ownership
from muster.core.errors import InfrastructureError
from muster.model.config import ClusterConfig, NodeType
from muster.model.job import Nodes
from muster.model.provider import Diagnosis, Shape
from muster.platforms.slurm.allocations import Allocations
from muster.platforms.slurm.queue import Queue

_LIST_ENGINES = """\
if command -v apptainer || command -v singularity; then echo apptainer singularity; fi
if srun --help | grep -e --container-image >/dev/null; then echo pyxis; fi"""


def checks(
    queue: Queue, pools: Allocations, cluster: ClusterConfig, workdir: str, node_types: Sequence[NodeType]
) -> list[Diagnosis]:
    try:
        version = queue.run("sbatch --version && squeue --me >/dev/null").partition("\n")[0]
    except InfrastructureError as error:
        return [Diagnosis("login", False, str(error))]
    found = [Diagnosis("login", True, f"{version} on {cluster.options.get('host', 'this machine')}")]
    found.append(_examine_workdir(queue, workdir))
    for node_type in node_types:
        try:
            pools.try_out(Shape(node_type, Nodes()), {ownership.VERSION: "1"})
            found.append(Diagnosis(f"node type {node_type.name}", True, "sbatch would take a job on one node"))
        except InfrastructureError as error:
            found.append(Diagnosis(f"node type {node_type.name}", False, str(error)))
    return found + [_examine_engine(queue, cluster, each) for each in node_types if each.container]


def _examine_workdir(queue: Queue, workdir: str) -> Diagnosis:
    """Looks for the variables of `workdir` on the login node, from which a job inherits its own."""
    names = [name for name in re.findall(r"\$\{?(\w+)", workdir) if not name.startswith(("SLURM", "TMPDIR"))]
    try:
        unset = queue.run(f'for name in {" ".join(names)}; do printenv "$name" >/dev/null || echo "\\$$name"; done')
    except InfrastructureError as error:
        return Diagnosis("workdir", False, str(error))
    if unset := ", ".join(unset.split()):
        fix = "Export it in the cluster's `init`, unless your site sets it on the nodes"
        return Diagnosis("workdir", False, f"{unset} is not set on the login node. {fix}")
    return Diagnosis(
        "workdir", True, f"not checked: only a run shows whether the nodes have Python and can use {workdir}"
    )


def _examine_engine(queue: Queue, cluster: ClusterConfig, node_type: NodeType) -> Diagnosis:
    """Looks on the login node, whose srun would show pyxis, but which may lack a program that the nodes have."""
    subject, names = f"node type {node_type.name}: engine", engines_for(cluster, node_type)
    try:
        found = queue.run(_LIST_ENGINES).split()
    except InfrastructureError as error:
        return Diagnosis(subject, False, str(error))
    if name := next((each for each in names if each in found), None):
        return Diagnosis(subject, True, f"the login node has {name}")
    if names == ["pyxis"]:
        return Diagnosis(subject, False, "srun has no `--container-image`, so pyxis is not installed")
    return Diagnosis(subject, True, "not checked: the login node has none, and only a run shows what the nodes have")
