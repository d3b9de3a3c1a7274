"""The judge does not take node 0's word that repeating one test was enough."""

import pytest

from muster.agent import events as e
from muster.agent.events import PytestEnded, Retried
from tests.checks.evidence import changed, launch, outcome, own_job, without


def on_rank(rank):
    return lambda each: (each.rank, each.group) == (rank, "g0")


FIRST = changed(
    own_job(sessions=1), e.TestReported, lambda each: (each.rank, each.test) == (1, "s0::a"), outcome="failed"
)
FIRST = [*changed(FIRST, e.RankEnded, on_rank(1), exit_code=1), PytestEnded(0, "g0", 0), PytestEnded(1, "g0", 1)]
FLAKY = [*FIRST, e.Launched("again", 2), Retried("again", 1), *launch("again", range(2), 1, ["s0::a"])]


@pytest.mark.parametrize(
    ("seen", "reason"),
    [
        (FLAKY, "ok"),
        (without(FLAKY, Retried), "test-failed"),
        (changed(FLAKY, e.RankEnded, on_rank(1), exit_code=-11), "exit-code"),
        (changed(FLAKY, e.RankEnded, on_rank(0), exit_code=1), "exit-code"),
        (without(FLAKY, PytestEnded), "exit-code"),
        (without(FLAKY, e.RankEnded, on_rank(0)), "no-evidence"),
        (without(FLAKY, (e.TestStarted, e.TestReported), lambda each: each.test == "s0::b"), "no-tests"),
        (without(FLAKY, e.TestReported, lambda each: (each.rank, each.group) == (0, "again")), "test-failed"),
        (changed(FLAKY, e.RankEnded, lambda each: each.group == "again", exit_code=1), "exit-code"),
    ],
)
def test_a_retry_is_green_only_if_its_tests_account_for_all_that_failed(seen, reason):
    assert outcome(seen)[0] == reason
