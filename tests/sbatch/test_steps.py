"""Which steps fail a script that has exited with 0 at the time 10."""

import os
import shlex

import pytest

from muster.agent.batch.complaints import Complaints
from muster.agent.batch.servers import is_only_a_server
from muster.agent.batch.steps import Step, judge_steps

NO_SUCH_PROCESS = 1 << 23


@pytest.mark.parametrize(
    ("command", "record", "failure", "note"),
    [
        ("train", {"exit_code": 0, "ended": 9}, "", ""),
        ("train", {"exit_code": 0, "ended": 11}, "the script ended before", ""),
        ("train", {"exit_code": 137, "ended": 9}, "was killed by SIGKILL", ""),
        ("train", {"exit_code": 1, "ended": 9, "may_fail": True}, "", "exited with code 1"),
        ("train", {"exit_code": 143, "ended": 9, "stopped": True, "time_limit": "`timeout`"}, "by `timeout`", ""),
        ("monitor", {"stopped": True, "in_background": True}, "", "ended by the script"),
        ("train", {"stopped": True, "in_background": True, "time_limit": "a watchdog"}, "by a watchdog", ""),
        ("train", {"pid": NO_SUCH_PROCESS}, "by the program that ran it", ""),
        ("train", {"pid": None, "nested": True, "in_background": True}, "cut off inside another step", ""),
        ("monitor", {"pid": NO_SUCH_PROCESS, "in_background": True}, "", "ended by the script"),
        ("ray start --block", {}, "", "still ran"),
        ("ray start --block", {"exit_code": 1, "ended": 9}, "exited with code 1", ""),
        ("prted", {"starts_mpi_daemons": True}, "", ""),
    ],
)
def test_a_step(command, record, failure, note):
    failures, notes = judge_steps([Step(command.split(), **{"pid": os.getpid(), **record})], 10, script_passed=True)
    assert [failure in each for each in failures] == [True] * bool(failure)
    assert [note in each for each in notes] == [True] * bool(note)


def test_a_step_inside_one_that_the_script_kills_is_not_judged():
    steps = [Step(["monitor"], None, in_background=True, stopped=True), Step(["probe"], None, nested=True)]
    assert judge_steps(steps, 10, script_passed=True)[0] == []


@pytest.mark.parametrize(
    ("command", "is_server"),
    [
        ("-N1 -w n0 /env/bin/ray start --head --port=1 --block", True),
        ("apptainer exec a.sif dask-cuda-worker --scheduler-file f", True),
        ("bash -lc 'source env/bin/activate && ray start --address=a \\\n --block >log 2>&1\n'", True),
        ("ray start --head", False),
        ("python train.py --note 'ray start --block'", False),
        ("bash -c 'ray start --head && python train.py'", False),
        ("bash -c 'dask scheduler & python train.py'", False),
        ("bash -c 'python train.py\nray start --block'", False),
        ("bash -c 'echo ray start --block; sleep 10'", False),
    ],
)
def test_only_a_server_may_be_left_running(command, is_server):
    assert is_only_a_server(shlex.split(command)) == is_server


@pytest.mark.parametrize(
    ("line", "known_failures", "counts"),
    [
        ("srun: error: Unable to create step for job 7: Memory specification can not be satisfied", 0, True),
        ("srun: error: Unable to create step for job 7: Job/step already completing or completed", 1, False),
        ("/usr/bin/srun: unrecognized option '--container-image=a'", 0, True),
        ("job.sh: line 3: /opt/bin/srun: No such file or directory", 0, True),
        ("srun: error: n1: tasks 2-3: Segmentation fault", 0, True),
        ("srun: error: n1: tasks 2-3: Killed", 1, False),
        ("srun: Job 7 step creation temporarily disabled, retrying", 0, False),
        ("+ grep 'srun: error: Unable to create step' log", 0, False),
    ],
)
def test_what_srun_says_in_the_output(line, known_failures, counts):
    complaints = Complaints()
    for piece in (f"before\n{line[:9]}", f"{line[9:]}\nafter\n"):
        complaints.hear(piece.encode())
    assert complaints.unexplained(known_failures) == (line if counts else None)


def test_a_long_command_is_not_cut_within_an_argument():
    assert str(Step(["train", "--token=" + "secret" * 30], 1)) == "the step `srun train ...`"
