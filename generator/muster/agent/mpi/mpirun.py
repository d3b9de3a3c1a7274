"""Knows how Open MPI's and MPICH's mpirun are called, and whom they blame for a failure."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..spec import Spec

# The name on PATH of what mpirun starts in place of ssh. Open MPI 4 looks for it on every node.
RSH = "muster-rsh"
ABORTED = "aborted, by MPI_Abort or on a fatal error of MPI"
# Inside a scheduler's allocation, mpirun would take that one's hosts.
_SCHEDULERS = ("SLURM_", "PBS_", "LSB_", "SGE_")
_PER_NODE = re.compile(r"(?<=ppr:)\d+(?=:node)")
_BLAMED = re.compile(r'exited due to process rank (\d+) with PID \d+ on node \S+ (exiting improperly|calling "abort")')


class NoMpirun(Exception):
    """The node has no mpirun that muster can use, and the message says what to do."""


def host_names(addresses: Sequence[str]) -> list[str]:
    """Returns the names by which mpirun knows the nodes. Nodes on one machine are one host, with one daemon."""
    if set(addresses) == {"127.0.0.1"}:
        return ["127.0.0.1"]
    # An address needs no name server. But pods on their host's network can share one, and `host:slots` is not for IPv6.
    if len(set(addresses)) == len(addresses) and ":" not in addresses[0]:
        return list(addresses)
    return [f"muster-node-{node}" for node in range(len(addresses))]


def environment(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Returns the variables for mpirun and its daemons. MPICH ignores those that are Open MPI's."""
    # Each is (its name in Open MPI 4, its name in 5). A user's own settings and `mpi-args` win over the defaults.
    defaults = {
        ("hwloc_base_binding_policy", "hwloc_default_binding_policy"): "none",
        ("rmaps_base_mapping_policy", "rmaps_default_mapping_policy"): "slot:oversubscribe",
        ("odls_base_sigkill_timeout", "odls_base_sigkill_timeout"): "0",
        ("orte_tmpdir_base", "prte_tmpdir_base"): str(folder),
    }
    fixed = {
        ("plm_rsh_agent", "plm_ssh_agent"): RSH,
        ("plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn"): "1",
        ("orte_leave_session_attached", "prte_leave_session_attached"): "1",
    }

    def for_both(settings: Mapping[tuple[str, str], str]) -> dict[str, str]:
        return {
            name: value for (in_4, in_5), value in settings.items() for name in (f"OMPI_MCA_{in_4}", f"PRTE_MCA_{in_5}")
        }

    return {
        **for_both(defaults),
        **{name: value for name, value in env.items() if not name.startswith(_SCHEDULERS)},
        **for_both(fixed),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PATH": os.pathsep.join([env.get("PATH", os.defpath), str(folder)]),
    }


def command(spec: Spec, hosts: Sequence[str], env: Mapping[str, str], folder: Path, root: Path) -> list[str]:
    """Returns mpirun with its options, to which the program is to be added. Raises NoMpirun."""
    program = _find(spec.mpirun, env, root)
    asked = subprocess.run([program, "--version"], env=env, stdin=subprocess.DEVNULL, capture_output=True)
    version = (asked.stdout + asked.stderr).decode(errors="replace").strip()
    slots = ",".join(f"{host}:{spec.world_size // len(hosts)}" for host in hosts)
    if asked.returncode == 0 and "HYDRA" in version:
        options = ["-launcher", "rsh", "-launcher-exec", str(folder / RSH), "-rmk", "user", "-hosts", slots]
        options += ["-localhost", spec.position.address]
        # Each node has its own variables. With -genvnone, MPI_Comm_spawn would fail.
        for_program = ["-envnone"]
    elif asked.returncode == 0 and re.search("Open MPI|OpenRTE|PRRTE", version):
        options, for_program = ["--host", slots], []
    else:
        said = "\n".join(version.splitlines()[:3])
        raise NoMpirun(
            f"muster can use the mpirun of Open MPI and of MPICH, and {program} is neither, or is broken. "
            f"Name another with `mpirun`. Asked for its version, it said: {said}"
        )
    # Where several nodes are one host, that host has the ranks of them all.
    merged = spec.nodes_with_ranks // len(hosts)
    given = [_PER_NODE.sub(lambda found: str(int(found[0]) * merged), each) for each in spec.mpi_args]
    return [program, *options, *given, *for_program, "-wdir", "/", "-n", str(spec.world_size)]


def _find(named: str | None, env: Mapping[str, str], root: Path) -> str:
    for name in [named] if named else ["mpirun", "mpiexec"]:
        if found := shutil.which(root / name if "/" in name else name, path=env.get("PATH")):
            return str(found)
    raise NoMpirun(
        f"there is no `{named or 'mpirun'}` on node 0. Add Open MPI or MPICH with `image`, `packages` or `setup`, "
        "or name the program with `mpirun`"
    )


def complaint(output: str) -> tuple[int, str] | None:
    """Returns the rank that Open MPI's mpirun blames and what it did, if it names one."""
    if blamed := _BLAMED.search(" ".join(output.split())):
        return int(blamed[1]), ABORTED if "abort" in blamed[2] else "exited without calling MPI_Finalize"
    return None
