"""The real MPI libraries that the tests run, and a C program for them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tools import TOOLS, installed

each_mpi = pytest.mark.parametrize("mpi", ["mpich", "openmpi4", "openmpi5"])

# Rank 1 does what the argument says, and then all meet.
_PROGRAM = r"""
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int count, char **words) {
    int rank, size, one = 1;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&one, &size, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("rank %d of %d on node %s\n", rank, size, getenv("MUSTER_NODE_RANK"));
    if (!strcmp(words[1], "self-abort")) MPI_Abort(MPI_COMM_SELF, 0);
    if (!strcmp(words[1], "all-leave")) return 0;
    if (!strcmp(words[1], "all-abort")) { MPI_Abort(MPI_COMM_WORLD, 0); return 0; }
    if (rank == 1 && !strcmp(words[1], "crash")) raise(SIGSEGV);
    if (rank == 1 && !strcmp(words[1], "leave")) return 0;
    if (rank == 1 && !strcmp(words[1], "error")) MPI_Send(&one, 1, MPI_INT, 99, 0, MPI_COMM_WORLD);
    if (rank == 1 && !strcmp(words[1], "wait")) MPI_Recv(&one, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


def prefix(mpi):
    return Path(sys.prefix) if mpi == "mpich" else installed(TOOLS / mpi / "env")


def keys(mpi):
    """Returns the job keys that make mpirun and mpi4py use this library."""
    library = next(prefix(mpi).glob("lib/libmpi.so.[0-9][0-9]"))
    return {"launcher": "mpi", "mpirun": f"{prefix(mpi)}/bin/mpirun", "env": {"MPI4PY_LIBMPI": str(library)}}


def compile_program(repo, mpi):
    """Commits the C program as ./program."""
    library = next(prefix(mpi).glob("lib/libmpi.so.[0-9][0-9]"))
    options = [f"-I{prefix(mpi)}/include", f"-Wl,-rpath,{library.parent}", "-Wl,--allow-shlib-undefined"]
    command = ["cc", "-x", "c", "-", "-x", "none", library, *options, "-o", repo.root / "program"]
    subprocess.run(command, input=_PROGRAM, text=True, check=True)
    repo.commit()
