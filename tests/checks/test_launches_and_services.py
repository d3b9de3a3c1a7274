"""What the judge makes of an MPI launch that broke, and of a service's evidence."""

import pytest

from muster.agent import events as e
from muster.verdict.evidence import Evidence
from muster.verdict.judge import judge
from tests.checks.evidence import changed, outcome, own_job

ABORT = e.LaunchBroke("g0", "rank 1 aborted", 1)
MPIRUN = e.LaunchBroke("g0", "mpirun exited with code 1", output="lost a daemon", secondary=True)
DAEMON = e.LaunchBroke("g0", "a daemon was killed")


def ended(rank, seen=None, **fields):
    return changed(seen or own_job(), e.RankEnded, lambda each: each.rank == rank, **fields)


@pytest.mark.parametrize(
    ("seen", "reason", "culprit", "message"),
    [
        ([*own_job(), ABORT], "exit-code", 1, "rank 1 aborted"),
        ([*own_job(sessions=1), ABORT], "exit-code", 1, "rank 1 aborted"),
        ([*own_job(), MPIRUN], "launcher", None, "mpirun exited with code 1"),
        ([*own_job(), MPIRUN, DAEMON], "launcher", None, "a daemon was killed"),
        ([*ended(0, exit_code=-11), ABORT], "exit-code", 0, "rank 0 (node 0) was killed by SIGSEGV"),
        (
            [*ended(1, tail="FAIL: testScan (test_cco.World.testScan)\nFAILED (failures=1)\n"), ABORT],
            "exit-code",
            1,
            "rank 1 aborted; its output reports that test_cco.World.testScan failed",
        ),
    ],
)
def test_a_broken_launch_is_red_although_its_ranks_exit_with_0(seen, reason, culprit, message):
    cause = judge(Evidence(seen)).cause

    assert (cause.reason, cause.culprit, cause.message) == (reason, culprit, message)


@pytest.mark.parametrize(
    ("outlasted", "reason"), [([True, True], "ok"), ([True, False], "service"), ([True], "service")]
)
def test_a_pass_needs_word_that_every_service_outlasted_the_command(outlasted, reason):
    seen = changed(own_job(), e.Submitted, serves=True)

    assert outcome([*seen, *(e.ServiceEnded(node, each) for node, each in enumerate(outlasted))])[0] == reason
