"""A batch script runs on the lab's Slurm as it would under sbatch, and gets a true verdict."""

import json

import pytest

pytestmark = pytest.mark.cluster

LOOK_AROUND = """
env | grep -E '^(SLURM|CUDA_VISIBLE|ENVIRONMENT)' | sort
echo "on $(hostname) with $*, of $(scontrol show hostnames | xargs)"
greet() { echo "task $SLURM_PROCID of $SLURM_NTASKS on $(hostname) has GPU $CUDA_VISIBLE_DEVICES"; }
export -f greet
srun bash -c greet | sort
"""
# The job's number and its folder differ, and muster has the job export its environment and notice each srun.
DIFFERENT = (
    "SLURM_JOB_ID=",
    "SLURM_JOBID=",
    "SLURM_SUBMIT_DIR=",
    "SLURM_TASK_PID=",
    "SLURM_EXPORT_ENV=",
    "SLURM_PROLOG=",
)


def test_a_script_sees_what_it_would_under_sbatch(slurm):
    slurm.write_script(
        "-J look -N2 --ntasks-per-node=2 -c2 --gpus-per-task=1 --mem=1G -t5 -p short", LOOK_AROUND, args=["a b"]
    )
    submit = "cat >job; sbatch -Q -o /shared/log job 'a b'; while squeue -h | grep -q .; do sleep .1; done"
    plain = slurm.hosts.run("login", f"{submit}; cat /shared/log", input=slurm.repo.read("job.sbatch"))

    slurm.repo.muster("run")

    theirs, ours = (
        [line for line in each.splitlines() if not line.startswith(DIFFERENT)] for each in (plain, slurm.log())
    )
    assert ours == theirs
    assert "task 3 of 4 on n1 has GPU 1" in ours


WORK = """\
import os, pathlib, sys
node = os.environ["SLURM_NODEID"]
if node == "0":
    print("first", os.environ["TOKEN"], os.environ["MADE"])
else:
    print("other", sys.argv[1])
pathlib.Path(f"out-{node}").write_text(node)
pathlib.Path("report.xml").write_text('<testsuite><testcase classname="a" name="b"/></testsuite>')
"""


@pytest.mark.parametrize("workdir", ["/tmp", "/shared"])
def test_the_steps_of_all_nodes_run_the_checkout_and_hand_in_their_files(slurm, workdir):
    slurm.cluster["workdir"], slurm.repo.env["TOKEN"] = workdir, "hunter2-hunter2"
    body = """
        srun -N1 -n1 -r1 sh -c 'touch "$(mktemp)"; setsid sleep 600 >/dev/null 2>&1 &'
        srun python3 "$(dirname "$0")/sub/work.py" "$WORD" --junitxml=report.xml
        test -f "$SLURM_SUBMIT_DIR/sub/work.py" || exit
        { scontrol show job $SLURM_JOB_ID; scontrol write batch_script $SLURM_JOB_ID -; ps -eww -o args; } >slurm.txt
    """
    slurm.write_script(
        "-n 6 -D sub",
        body,
        {"sub/work.py": WORK},
        coverage={"fail-under": 100},
        secrets=["TOKEN"],
        env={"WORD": "word"},
        setup="export MADE=made",
        outputs=["sub/out-*", "sub/slurm.txt"],
        junit=["sub/report.xml"],
        expect={"logs": [{"contains": "other word"}]},
    )
    slurm.repo.write({"job.sbatch": slurm.repo.read("job.sbatch").replace("\n", "\r\n")})

    run = slurm.repo.muster("run")

    result, outputs = slurm.repo.result(), slurm.repo.cell_folder() / "outputs"
    assert [each["node"] for each in result["ranks"]] == [0, 1]
    assert {name: each["state"] for name, each in result["checks"].items()} == {
        **dict.fromkeys(["ranks", "tests", "expect", "code", "coverage"], "proven"),
        "world": "unproven",
    }
    assert "first *** made" in slurm.log()
    assert "hunter2" not in (outputs / "node-0/sub/slurm.txt").read_text()
    assert (outputs / f"node-{int(workdir == '/tmp')}/sub/out-1").read_text() == "1"
    assert ("do not share" in run.output) == (workdir == "/tmp")
    slurm.hosts.assert_nothing_left()


REAL_SRUN = '"$(PATH=/usr/local/bin:/usr/bin:/bin command -v srun)"'
STARTED = "sh -c 'touch up; exec sleep 600' & until [ -e up ]; do sleep .05; done"
# {name: (the script's body, its reason, a part of its message)}. Of the full paths, the order matters.
VERDICTS = {
    "a-path-passes": (f"{REAL_SRUN} true", "ok", ""),
    "b-path-fails": (f"{REAL_SRUN} sh -c 'exit 3'; true", "exit-code", "first on the PATH exited with code 3"),
    "c-path-hidden": (
        f"{REAL_SRUN} false 2>/dev/null; true",
        "unproven",
        "an earlier step in this allocation had failed",
    ),
    "d-no-variables": (f"unset SLURM_PROLOG; {REAL_SRUN} sh -c 'exit 4' 2>/dev/null; true", "exit-code", "with code 4"),
    "e-never-starts": (f"{REAL_SRUN} --gres=gpu:99 true; true", "exit-code", "Unable to create step"),
    "displaced": ("f() { PATH=/usr/bin:/bin; srun -Z 2>/dev/null; }; f; true", "exit-code", "`srun -Z` exited"),
    "nested": ("srun -N1 -r1 sh -c 'srun --overlap -N1 -r0 false; true'", "exit-code", "-r0 false` exited"),
    "unwaited": ("(sleep 600; srun false) &", "ok", ""),
    "timed": (f"timeout 60 sh -c 'srun \"$@\"; true' - {STARTED}; kill -ALRM $!; wait", "exit-code", "by `timeout`"),
    "middle": ("srun false || true; srun true", "exit-code", "`srun false` exited with code 1"),
    "waited": ("srun sh -c 'exit 4' & wait", "exit-code", "exited with code 4"),
    "left": ("srun sleep 600 &", "exit-code", "ended before the step `srun sleep 600`"),
    "let-off": (f"MUSTER_STEP_MAY_FAIL=1 srun false; srun {STARTED}; kill $!", "ok", ""),
    "victim": ("echo Connection reset by peer; exit 5", "exit-code", "the script exited with code 5"),
}


def test_a_step_fails_the_script_whatever_that_returns(slurm):
    files = {f"{name}.sh": f"#!/bin/bash -l\n#SBATCH -N2\n{body}\n" for name, (body, *_) in VERDICTS.items()}
    slurm.write_script("-N2", "", files, {"matrix": {"job": list(files)}, "reuse": True}, timeout="1m")

    slurm.repo.muster("run", code=1)

    results = {each["matrix"]["job"][:-3]: each for each in slurm.repo.results().values()}
    assert {name: each["reason"] for name, each in results.items()} == {
        name: each[1] for name, each in VERDICTS.items()
    }
    assert [name for name, each in results.items() if "with `wait`" in str(each["notes"])] == ["unwaited"]
    for name, (_, _, message) in VERDICTS.items():
        assert message in results[name]["message"], json.dumps(results[name])
    slurm.hosts.assert_nothing_left()


def test_a_refusal_of_slurms_names_the_line(slurm):
    slurm.write_script("-N1\n#SBATCH --partition=nope", "srun true")
    slurm.repo.muster("run", code=None)
    assert slurm.repo.result()["message"].endswith("`--partition=nope` is from job.sbatch:3.")


def test_mpirun_and_srun_form_one_world(slurm):
    program = "from mpi4py import MPI\nassert MPI.COMM_WORLD.allreduce(1) == 2\n"
    body = "set -e; mpirun python sum.py; srun --mpi=pmi2 python sum.py"
    slurm.with_python().write_script("-N2 --ntasks-per-node=1", body, {"sum.py": program}, checks={"world": "required"})
    slurm.repo.muster("run")
    assert slurm.repo.result()["checks"]["world"]["detail"] == "all 2 ranks were in one MPI group of 2"


TRAPPING = """
trap 'exit 0' TERM
srun sh -c 'echo "waits on $(hostname)"; until [ -e /shared/open ]; do sleep .05; done' & wait
"""


def test_a_trapped_timeout_is_a_timeout(slurm):
    slurm.write_script("-N2", TRAPPING, timeout="3s")
    slurm.repo.muster("run", code=None)
    assert slurm.outcome() == ("timed-out", "timeout")
    slurm.hosts.assert_nothing_left()


def test_a_trapped_cancel_is_a_cancel(slurm):
    slurm.write_script("-N2", TRAPPING)
    run = slurm.repo.start("run")
    run.wait_for_line("waits on", count=2)
    slurm.hosts.run("login", "scancel --me")
    run.wait(code=None)
    assert slurm.outcome() == ("cancelled", "cancelled")
    slurm.hosts.assert_nothing_left()


def test_a_preempted_script_is_tried_again_and_a_lost_follower_does_not_count(slurm):
    slurm.write_script("-N2", TRAPPING.replace("srun", REAL_SRUN), infra_retries=1)
    run = slurm.repo.start("run")
    run.wait_for_line("waits on", count=2)
    slurm.hosts.preempt()
    run.wait_for_line("waits on", count=4)
    slurm.hosts.run("login", "scancel --signal=KILL $(squeue -hs -o '%i %j' | awk '$2 == \"muster\" {print $1}')")
    slurm.open_gate()
    run.wait()
    assert slurm.repo.result()["earlier_tries"] == ["evicted"]
