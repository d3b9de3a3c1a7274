"""Which steps fail a script that has exited with 0 at the time 10."""

import os

import pytest

from muster.agent.batch.steps import Step, judge_steps

NO_SUCH_PROCESS = 1 << 23


@pytest.mark.parametrize(
    ("command", "record", "failure", "note"),
    [
        ("train", {"exit_code": 0, "ended": 9}, "", ""),
        ("train", {"exit_code": 0, "ended": 11}, "the script ended before", ""),
        ("train", {"exit_code": 137, "ended": 9}, "was killed by SIGKILL", ""),
        ("train", {"exit_code": 1, "ended": 9, "may_fail": True}, "", "exited with code 1"),
        ("train", {"exit_code": 143, "ended": 9, "stopped": True, "under_timeout": True}, "by `timeout`", ""),
        ("monitor", {"stopped": True}, "", "ended by the script"),
        ("monitor", {"pid": NO_SUCH_PROCESS}, "", "ended by the script"),
        ("ray start --block", {}, "", "still ran"),
        ("ray start --block", {"exit_code": 1, "ended": 9}, "exited with code 1", ""),
        ("prted", {"starts_mpi_daemons": True}, "", ""),
    ],
)
def test_a_step(command, record, failure, note):
    failures, notes = judge_steps([Step(command.split(), **{"pid": os.getpid(), **record})], 10, script_passed=True)
    assert [failure in each for each in failures] == [True] * bool(failure)
    assert [note in each for each in notes] == [True] * bool(note)


def test_a_long_command_is_not_cut_within_an_argument():
    assert str(Step(["train", "--token=" + "secret" * 30], 1)) == "the step `srun train ...`"
