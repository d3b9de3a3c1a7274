"""muster beside pytest-isolate-mpi under MPICH, and beside submitit on a real Slurm. Needs root.

The two are installed into a temporary folder first, from the package index that uv is set to.
"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.on_lab import enter_sandbox
from benchmarks.timing import PROGRAMS, compare, medians, muster_seconds, project, seconds
from tests.hosts.sites import Site
from tests.support import sandbox
from tests.support.hosts import Hosts
from tests.support.repo import MUSTER, Repo

PEERS = ["pytest-isolate-mpi==0.4.1", "submitit==1.5.4", "cloudpickle"]
BODY = """(n{more}):
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(numpy.ones(1)) == 2
"""
HEAD = 'import numpy, pytest\n\n@pytest.mark.parametrize("n", range(8))\n'
MPI_FILES = {
    "test_ours.py": HEAD + "def test_sum" + BODY.format(more=""),
    "test_theirs.py": HEAD + "@pytest.mark.mpi(ranks=2)\ndef test_sum" + BODY.format(more=", mpi_ranks"),
}
SUBMIT = """
import submitit
executor = submitit.SlurmExecutor("/shared/submitit")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=5, wckey=None)
assert executor.submit(pow, 1, 1).results() == [1, 1]
"""
SLURM_ROUNDS = 10


def beside_isolate_mpi(peers):
    job = {"nodes": 1, "processes": 2, "launcher": "mpi", "coverage": False}
    job["pytest-each"] = [f"test_ours.py::test_sum[{n}]" for n in range(8)]
    with project(MPI_FILES, fresh=job, forked={**job, "preload": ["numpy"]}) as folder:
        theirs, fresh, forked = medians(
            3,
            lambda: seconds([["python", "-m", "pytest", "test_theirs.py"]], folder, PYTHONPATH=peers),
            lambda: muster_seconds("fresh", folder, passed=8),
            lambda: muster_seconds("forked", folder, passed=8),
        )
    compare("pytest-each under MPI, against pytest-isolate-mpi", fresh, theirs)
    compare("the same with preload", forked, theirs)


def beside_submitit(peers, folder):
    with Hosts(folder / "hosts", nodes=2) as hosts:
        shutil.copytree(peers, hosts.shared / "peers")
        site = Site("slurm", hosts, Repo(folder / "repo")).with_python()
        repo = site.write_job(run="python -c 'print(pow(1, 1))'")
        on_login = f"{hosts.python_init}; cd /shared; PYTHONPATH=/shared/peers python -c {shlex.quote(SUBMIT)}"
        submit = [*hosts.ssh_command("login"), on_login]

        def timed(command, turn):
            # Slurm starts batch jobs once a second, so each side begins at evenly spread moments of one.
            time.sleep((turn / SLURM_ROUNDS - time.monotonic()) % 1)
            began, process = time.monotonic(), repo.spawn(*command)
            assert process.popen.wait() == 0, str(process)
            return time.monotonic() - began

        pairs = [(timed([MUSTER, "run"], turn), timed(submit, turn)) for turn in range(SLURM_ROUNDS)]
    compare("a two-node job on Slurm, against submitit", *map(statistics.mean, zip(*pairs, strict=True)))


def main():
    if not sandbox.inside():  # which has no way to the index
        os.environ["PEERS"] = tempfile.mkdtemp(prefix="muster-peers-")
        os.chmod(os.environ["PEERS"], 0o755)
        install = [PROGRAMS / "uv", "pip", "install", "--quiet", "--no-deps", "--compile-bytecode", *PEERS]
        subprocess.run([*install, "--python", sys.executable, "--target", os.environ["PEERS"]], check=True)
    folder, peers = enter_sandbox("benchmark"), os.environ["PEERS"]
    beside_isolate_mpi(peers)
    beside_submitit(peers, folder)
    for each in (folder, peers):
        shutil.rmtree(each, ignore_errors=True)


if __name__ == "__main__":
    main()
