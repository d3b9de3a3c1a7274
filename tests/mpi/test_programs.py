"""`launcher: mpi` with `run`: compiled programs and mpi4py scripts, on this machine."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.mpi import libraries
from tests.mpi.libraries import compile_program, each_mpi
from tests.running.jobs import assert_nothing_left, ending, hit_lines, log, processes, results_by_way, ways, write_job

RUN = "${{ matrix.way.run }}"


def endings(repo):
    return {way: (each["reason"], each["culprit_rank"]) for way, each in results_by_way(repo).items()}


@pytest.mark.cluster
@each_mpi
def test_a_compiled_program_passes_only_if_every_rank_ends_well(repo, mpi):
    compile_program(repo, mpi)
    matrix = ways(**{way: f"./program {way}" for way in ("pass", "crash", "leave", "error", "all-abort")})
    write_job(repo, matrix=matrix, run=RUN, grace="1s", coverage=False, **libraries.keys(mpi))

    run = repo.muster("run", code=1)

    found, results = endings(repo), results_by_way(repo)
    assert found["pass"] == ("ok", None) and results["pass"]["checks"]["world"]["state"] == "proven"
    assert "[rank 1] rank 1 of 2 on node 1" in run.output
    assert found["crash"] == found["error"] == ("exit-code", 1)
    assert "rank 1 of 2" in results["crash"]["excerpt"]
    # This build of Open MPI 4 often loses its own message, also without muster.
    assert "_Send" in results["error"]["excerpt"] or mpi == "openmpi4"
    assert found["leave"] in [("early-exit", 1), ("exit-code", 1)]
    assert "aborted, by MPI_Abort" in results["all-abort"]["message"]
    assert_nothing_left(repo)


@pytest.mark.cluster
def test_an_mpi4py_rank_that_leaves_is_named_although_it_hangs_in_finalize(repo):
    program = """
        import os, sys
        if sys.argv[1] == "before-init" and os.environ["PMI_RANK"] == "1":
            sys.exit()
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            if sys.argv[1] == "raises":
                raise ValueError("bad shard")
            sys.exit(3)
        MPI.COMM_WORLD.Barrier()
    """
    matrix = ways(**{way: f"python main.py {way}" for way in ("raises", "exits", "before-init")})
    write_job(repo, program, matrix=matrix, run=RUN, grace="1s", launcher="mpi")

    repo.muster("run", "--parallel", "3", code=1)

    results = results_by_way(repo)
    assert endings(repo) == {"raises": ("exit-code", 1), "exits": ("early-exit", 1), "before-init": ("early-exit", 1)}
    assert results["raises"]["excerpt"].endswith("ValueError: bad shard")
    assert '"main.py", line 9' in results["exits"]["excerpt"].split("Stack of rank 0")[1]
    assert {7, 8, 9} <= hit_lines(repo, "main.py")


def test_under_mpich_an_abort_that_mpirun_never_hears_of_is_red_and_a_missing_finalize_is_not(repo):
    compile_program(repo, "mpich")
    matrix = ways(**{way: f"./program {way}" for way in ("self-abort", "all-leave")})
    write_job(repo, matrix=matrix, run=RUN, coverage=False, launcher="mpi")

    repo.muster("run", code=1)

    results = results_by_way(repo)
    assert (
        "aborted" in results["self-abort"]["message"] and results["self-abort"]["checks"]["ranks"]["state"] == "failed"
    )
    assert (
        results["all-leave"]["verdict"] == "passed"
        and "without calling MPI_Finalize" in results["all-leave"]["notes"][0]
    )


def test_a_rank_can_spawn_processes(repo):
    program = """
        from mpi4py.futures import MPIPoolExecutor
        if __name__ == "__main__":
            with MPIPoolExecutor(1) as pool:
                print(pool.submit(pow, 2, 5).result())
    """
    write_job(repo, program, nodes=1, coverage=False, launcher="mpi")

    repo.muster("run")

    assert log(repo, "rank-0") == "32\n"


def test_a_cancelled_job_leaves_no_shared_memory(repo):
    compile_program(repo, "mpich")
    write_job(repo, run="./program wait", coverage=False, launcher="mpi")
    run = repo.start("run")
    run.wait_for_line(r"rank \d of 2", count=2)
    maps = "".join(Path(f"/proc/{pid}/maps").read_text() for pid in processes(repo))
    segments = set(re.findall(r"/dev/shm/\S+$", maps, re.MULTILINE))

    run.signal().wait(None)

    assert segments and not any(map(os.path.exists, segments))


def test_a_program_of_another_mpi_runs_as_worlds_of_one_which_is_red(repo):
    compile_program(repo, "mpich")
    # MPICH can also speak to Open MPI's daemon, if it finds one.
    run = 'unset "${!PMIX_@}"; ./program pass'
    write_job(repo, run=run, coverage=False, **libraries.keys("openmpi4"))

    repo.muster("run", code=1)

    assert log(repo, "rank-1").endswith("rank 0 of 1 on node 1\n")
    assert repo.result()["reason"] == "ranks-apart" and "name the right program" in repo.result()["message"]


def test_the_death_of_mpirun_ends_the_job(repo):
    compile_program(repo, "mpich")
    write_job(repo, run="./program wait", coverage=False, launcher="mpi")
    run = repo.start("run")
    run.wait_for_line(r"rank \d of 2", count=2)

    (mpirun,) = [pid for pid, command in processes(repo).items() if " -launcher-exec " in command]
    os.kill(mpirun, signal.SIGKILL)

    run.wait(1)
    assert ending(repo.result()) == ("failed", "launcher", None)
    assert repo.result()["message"] == "mpirun was killed by SIGKILL"
    assert_nothing_left(repo)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"mpirun": "no-such-mpirun"}, "there is no `no-such-mpirun` on node 0"),
        ({"mpirun": "ls"}, "ls is neither, or is broken"),
        ({"mpi_args": "--no-such-option"}, "before it had started the ranks"),
    ],
)
def test_an_mpirun_that_cannot_start_ends_the_job_at_once(repo, keys, complaint):
    write_job(repo, pytest_each=["a.py", "b.py"], launcher="mpi", coverage=False, **keys)

    repo.muster("run", code=1)

    assert repo.result()["reason"] == "launcher" and complaint in repo.result()["message"]


@pytest.mark.cluster
def test_an_mpirun_that_starts_no_rank_is_not_waited_for(repo):
    stuck = '#!/bin/sh\n[ "$1" != --version ] || exec mpirun --version\necho waiting for daemons; exec sleep 1000\n'
    write_job(repo, files={"stuck": stuck}, run="true", launcher="mpi", mpirun="./stuck", start_timeout="8s", nodes=1)

    repo.muster("run", code=1)

    assert repo.result()["message"] == "mpirun had started no rank on node 0 after `start-timeout` (8s)"
    assert repo.result()["excerpt"] == "waiting for daemons\n"
    assert_nothing_left(repo)


def test_mpi_args_reach_mpirun_and_its_binding_reaches_the_rank(repo):
    program = "import os; print(os.environ['GIVEN'], os.environ['MUSTER_PROCESSES'], len(os.sched_getaffinity(0)))"
    write_job(repo, program, launcher="mpi", mpi_args="-genv GIVEN 'a b' -bind-to hwthread", processes=2)

    repo.muster("run")

    assert log(repo, "rank-3") == "a b 2 1\n"
    assert [rank["node"] for rank in repo.result()["ranks"]] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"mpi_args": "-np 4"}, "mpi-args: cannot hold `-np`; muster starts `nodes` times `processes` ranks"),
        ({"mpi_args": "./program"}, "the program goes into `run`"),
        ({"run": "mpiexec -n 2 ./program"}, "each rank would start `mpiexec` again; write only its program"),
        ({"nodes": {"min": 1, "max": 2}}, "an elastic job needs `launcher: torchrun`"),
    ],
)
def test_keys_that_cannot_work_are_refused(repo, keys, complaint):
    write_job(repo, **{"run": "./program", "launcher": "mpi", **keys})

    assert complaint in repo.muster("plan", code=2).stderr


def test_an_azure_ml_job_with_the_mpi_distribution_is_rehearsed(repo):
    compile_program(repo, "mpich")
    job = {"command": "./program pass", "environment": {"image": "unused"}, "resources": {"instance_count": 2}}
    job["distribution"] = {"type": "mpi", "process_count_per_instance": 2}
    repo.write({"job.yml": job, "muster.yml": {"suites": {"s": {"matrix": {"job": ["job.yml"]}}}}})

    repo.muster("run")

    assert log(repo, "rank-3") == "rank 3 of 4 on node 1\n"
