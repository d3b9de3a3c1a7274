"""When node 0 repeats tests, and how long that may take. The tests play the nodes, and set the clock."""

from muster.agent.events import Retried
from muster.agent.reasons import Reason
from muster.plan.worst_case import WIND_DOWN_SECONDS
from tests.running.test_conductor import Job
from tests.running.test_supervisor import AGENTS, RANKS, TIMEOUT, Try


def fail_the_test(job):
    job.collect(["a"]).reach("a").all_say("test-failed", test="a").reach(None, failure="call")
    return job.all_say("pytest-ended", exit_code=1).all_say("rank-ended", passed=False, exit_code=1)


def test_each_retry_has_a_timeout_of_its_own():
    job = Job(sessions=[[]], test_retries=1, timeout=60).launch()

    fail_the_test(job.at(59)).at(118)
    assert (job.steps(), job.faults()) == (["launch", "launch"], [])

    assert [reason for reason, _ in job.at(119).faults()] == [Reason.TIMEOUT]


def test_the_runner_waits_that_long_too(tmp_path):
    watched = Try(tmp_path, [AGENTS, *RANKS]).at(TIMEOUT, Retried("again", 1))

    assert not watched.at(2 * TIMEOUT + WIND_DOWN_SECONDS - 1).gave_up()
    assert watched.at(2 * TIMEOUT + WIND_DOWN_SECONDS).gave_up()


def test_the_retries_run_out():
    job = Job(sessions=[[]], test_retries=2).launch()

    for _ in range(3):
        fail_the_test(job)

    assert job.steps() == ["launch", "launch", "launch", "end"]


def test_ranks_that_collect_other_tests_are_not_launched_again():
    job = Job(sessions=[[]], test_retries=1).launch()
    job.say(0, "collected", tests=["a"], maxfail=0).say(1, "collected", tests=["b"], maxfail=0)

    job.reach("a", [0]).reach("b", [1]).all_say("rank-ended", passed=False)

    assert job.steps() == ["launch", "end"]
