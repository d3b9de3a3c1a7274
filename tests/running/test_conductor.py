"""When node 0 launches, stops, relaunches and ends. The tests play the nodes, and set the clock."""

import pytest

from muster.agent import events
from muster.agent.conductor import Conductor
from muster.agent.reasons import Reason
from muster.agent.spec import Role, Spec
from tests.support.clock import Clock

LONG = 1000
TESTS = ["a", "b", "c"]


class Job:
    """A conductor of nodes with one rank each. `orders` has what node 0 was told."""

    def __init__(self, nodes=2, sessions=None, **keys):
        keys = {"min_nodes": nodes, "max_nodes": nodes, "timeout": 10 * LONG, "launcher": "plain", **keys}
        self.clock, self.events, self.orders = Clock(), [], []
        self.nodes = range(nodes)
        self.conductor = Conductor(
            Spec("token", [Role(nodes, pytest=sessions)], **keys), self.events.append, self.clock
        )

    def join(self, *nodes):
        for node in nodes:
            self.conductor.join(node, f"host-{node}", self.orders.append if node == 0 else lambda order: None)
        return self

    def launch(self):
        return self.join(*self.nodes).all_say("ready")

    def say(self, node, kind, **fields):
        self.conductor.hear(node, {"type": kind, "rank": node, **fields})
        self.conductor.tick()
        return self

    def all_say(self, kind, **fields):
        for node in self.nodes:
            self.say(node, kind, **fields)
        return self

    def at(self, seconds):
        self.clock.now = seconds
        self.conductor.tick()
        return self

    def obey_the_stop(self):
        return self.all_say("did", phase="freeze").all_say("did", phase="kill")

    def collect(self, tests=TESTS, maxfail=0):
        return self.all_say("collected", tests=tests, maxfail=maxfail)

    def reach(self, test, nodes=None, failure=None, left_group=False):
        """The ranks report that `test` is their next, or None after the last."""
        for node in nodes or self.nodes:
            self.say(node, "at-barrier", test=test, failure=failure, left_group=left_group)
        return self

    def told(self, *kinds):
        return [order for order in self.orders if order["type"] in kinds]

    def steps(self):
        return [order["type"] for order in self.told("launch", "freeze", "kill", "end")]

    def stops(self):
        return [(each.reason, each.message) for each in self.events if isinstance(each, events.GroupStopped)]

    def faults(self):
        return [(each.reason, each.message) for each in self.events if isinstance(each, events.Fault)]


def test_the_ranks_start_when_all_are_ready_and_the_job_ends_when_all_have_ended():
    job = Job().join(1, 0).say(0, "ready")
    assert job.orders == []

    job.say(1, "ready").say(0, "rank-ended", passed=True).at(LONG)
    assert [order["hosts"] for order in job.told("launch")] == [["host-0", "host-1"]]
    assert job.steps() == ["launch"]

    job.say(1, "rank-ended", passed=True)
    assert (job.told("end"), job.stops(), job.faults()) == ([{"type": "end", "finished": True}], [], [])


@pytest.mark.parametrize(
    ("keys", "before", "deadline", "reason", "message"),
    [
        (
            {"start_timeout": 60},
            lambda job: job.at(10).join(0),
            60,
            Reason.START_TIMEOUT,
            "only 1 of 2 nodes reached node 0 within `start-timeout` (60s)",
        ),
        (
            {"timeout": 60},
            lambda job: job.at(10).join(0, 1).say(0, "ready"),
            70,
            Reason.TIMEOUT,
            "the nodes' set-up did not end within `timeout` (60s)",
        ),
        (
            {"timeout": 60, "start_timeout": 20},
            lambda job: job.at(10).join(0, 1).at(30).all_say("ready").at(50).say(1, "output"),
            70,
            Reason.TIMEOUT,
            "the job did not end within `timeout` (60s)",
        ),
        (
            {"silence_timeout": 20},
            lambda job: job.join(0, 1).at(100).all_say("ready"),
            120,
            Reason.SILENCE,
            "no rank printed anything for `silence-timeout` (20s)",
        ),
        (
            {"silence_timeout": 20},
            lambda job: job.launch().at(15).say(1, "output").at(30).say(0, "output"),
            50,
            Reason.SILENCE,
            "no rank printed anything for `silence-timeout` (20s)",
        ),
    ],
    ids=["start", "set-up", "timeout counts from the gathering", "silence counts from the launch", "any rank's output"],
)
def test_a_deadline_fails_the_job_once_and_no_sooner(keys, before, deadline, reason, message):
    job = Job(**keys)
    before(job)

    assert job.at(deadline - 0.1).faults() == []
    assert job.at(deadline).faults() == [(reason, message)]

    job.obey_the_stop().at(LONG)
    assert job.faults() == [(reason, message)]
    assert job.stops() == [(reason, message)] * len(job.told("launch"))
    assert job.told("end") == [{"type": "end", "finished": False}]


@pytest.mark.parametrize("grace", [1, 15, 60])
def test_the_others_get_their_grace_from_the_first_failure(grace):
    job = Job(3, grace=grace).launch().at(10).say(2, "rank-ended", passed=False)
    job.at(10.5).say(1, "rank-ended", passed=False)

    assert job.at(10 + grace - 0.1).stops() == []
    assert job.at(10 + grace).stops() == [(Reason.EXIT_CODE, "rank 2 failed")]


def test_ranks_that_end_within_the_grace_are_not_stopped():
    job = Job(grace=15).launch().say(1, "rank-ended", passed=False).at(14).say(0, "rank-ended", passed=True)

    assert (job.at(LONG).steps(), job.stops()) == (["launch", "end"], [])


def test_no_rank_is_killed_before_all_have_given_their_stacks():
    job = Job(timeout=60).launch().at(60)

    assert job.say(0, "did", phase="freeze").say(1, "did", phase="kill").steps() == ["launch", "freeze"]
    assert job.say(1, "did", phase="freeze").say(0, "did", phase="kill").steps() == ["launch", "freeze", "kill"]
    assert job.say(1, "did", phase="kill").steps() == ["launch", "freeze", "kill", "end"]


def test_a_node_that_does_not_answer_holds_a_stop_up_only_for_a_while():
    job = Job(timeout=60).launch().at(60)

    last_steps = [job.at(seconds).steps()[-1] for seconds in (71.9, 72, 101.9, 102)]

    assert last_steps == ["freeze", "kill", "kill", "end"]


@pytest.mark.parametrize(
    ("grace", "blocked", "stops"),
    [
        (15, (15, 20), [Reason.EARLY_EXIT]),
        (15, (14.9, 20), []),
        (15, (0.1, 0.1), []),
        (0, (0.9, 0.9), []),
        (0, (1, 1), [Reason.EARLY_EXIT]),
    ],
)
def test_after_a_rank_has_left_the_others_are_stopped_only_if_all_are_stuck_in_a_collective(grace, blocked, stops):
    job = Job(3, grace=grace).launch().at(100)
    assert job.told("blocked?") == []

    job.say(2, "rank-ended", passed=True).at(101).at(101.5).at(102)
    assert job.told("blocked?") == [{"type": "blocked?", "ranks": [0, 1]}] * 2
    for rank, seconds in enumerate(blocked):
        job.say(rank, "blocked", seconds=seconds)

    assert [reason for reason, _ in job.at(LONG).stops()] == stops


@pytest.mark.parametrize(
    ("happens", "stop"),
    [
        (lambda job: job.conductor.lose(1), (Reason.NODE_LOST, "node 1 was lost")),
        (lambda job: job.say(1, "launcher-failed"), (Reason.LAUNCHER, "the launcher gave up on node 1")),
    ],
    ids=["lost", "launcher"],
)
def test_a_broken_node_stops_the_others_without_grace(happens, stop):
    job = Job(grace=60).launch()

    happens(job)

    assert job.stops() == [stop]
    assert job.obey_the_stop().told("end") == [{"type": "end", "finished": False}]


def test_a_failed_setup_ends_the_job_also_for_a_node_that_comes_later():
    job, late = Job(3).join(0, 1).say(1, "not-ready"), []

    job.conductor.join(2, "host-2", late.append)

    assert job.orders == late == [{"type": "end", "finished": False}]


def elastic_job(min_nodes):
    job = Job(elastic=True, min_nodes=min_nodes, max_nodes=3, grace=1).launch()
    return job.all_say("rank-started", group="first", world_size=2)


def test_an_elastic_job_regroups_without_a_lost_node_and_ends_when_one_whole_group_has_passed():
    job = elastic_job(min_nodes=1)

    job.conductor.lose(1)
    assert job.told("regroup") == [{"type": "regroup", "group": "first"}]
    job.say(0, "rank-ended", group="first", passed=False).at(LONG)
    assert job.steps() == ["launch"]

    job.say(0, "rank-started", group="second", world_size=1).say(0, "rank-ended", group="second", passed=True)
    assert (job.told("end"), job.stops()) == ([{"type": "end", "finished": True}], [])
    notices = [each.message for each in job.events if isinstance(each, events.Notice)]
    assert notices == ["elastic round 1 runs on 2 node(s)", "elastic round 2 runs on 1 node(s)"]


def test_an_elastic_job_is_stopped_below_its_minimum():
    job = elastic_job(min_nodes=2)

    job.conductor.lose(1)

    assert (job.stops(), job.told("regroup")) == ([(Reason.NODE_LOST, "node 1 was lost")], [])


def test_a_late_node_is_launched_into_an_elastic_job():
    job, late = elastic_job(min_nodes=1), []

    job.conductor.join(2, "host-2", late.append)
    job.say(2, "ready")

    (first,) = job.told("launch")
    assert late == [first | {"hosts": ["host-0", "host-1", "host-2"]}]


def pytest_job(maxfail=0, **keys):
    """It is in test a, which began at 10 s."""
    return Job(sessions=[["tests"]], **keys).launch().collect(maxfail=maxfail).at(10).reach("a")


def test_each_test_has_its_own_timeout_and_the_rest_run_in_a_new_launch():
    job = pytest_job(test_timeout=30).at(39).reach("b")

    assert job.at(68.9).stops() == []
    assert job.at(69).stops() == [(Reason.TIMEOUT, "did not end within `test-timeout` (30s)")]
    assert job.events[-1].test == "b"

    first, second = job.obey_the_stop().told("launch")
    assert (second["done"], second["session"]) == (["a", "b"], 0)
    assert second["group"] != first["group"] and second["port"] != first["port"]

    job.say(1, "rank-ended", group=first["group"], passed=False)
    assert len(job.at(LONG).stops()) == 1, "a late word from the earlier launch stopped this one"


def test_a_test_that_fails_on_one_rank_gives_the_others_their_grace():
    job = pytest_job(grace=15).say(1, "test-failed", test="a")

    assert job.at(24.9).stops() == []
    assert job.at(25).stops() == [(Reason.TEST_FAILED, "the test failed on rank 1")]


def test_ranks_that_failed_in_the_same_place_go_on_together():
    job = pytest_job(grace=15).all_say("test-failed", test="a").reach("b", failure="line 3", left_group=True)

    assert job.told("barrier-open")[-1] == {"type": "barrier-open", "go": True, "own_store": True}
    assert job.at(LONG).stops() == []


@pytest.mark.parametrize(
    "other_rank",
    [
        lambda job: job.reach("b", [1], failure="line 3"),
        lambda job: job.reach("c", [1]),
        lambda job: job.say(1, "rank-ended", passed=True),
    ],
    ids=["failed alone", "is at another test", "has left"],
)
def test_ranks_that_are_out_of_step_are_told_to_end_and_are_stopped_if_they_do_not(other_rank):
    job = pytest_job(grace=15).reach("b", [0])

    other_rank(job)

    assert job.told("barrier-open")[-1] == {"type": "barrier-open", "go": False}
    assert job.at(24.9).stops() == []
    assert job.at(25).stops() == [(Reason.TEST_FAILED, "pytest did not end")]


@pytest.mark.parametrize(
    ("reached", "maxfail", "launches"),
    [([], 0, 1), (["a"], 0, 2), (["a"], 1, 1), (["a"], 2, 2), (["a", "b", "c"], 0, 1)],
    ids=["before any test", "tests remain", "maxfail is reached", "maxfail is not", "in the last test"],
)
def test_a_crash_leads_to_a_new_launch_only_if_that_gets_further(reached, maxfail, launches):
    job = Job(sessions=[["tests"]]).launch().collect(maxfail=maxfail)
    for test in reached:
        job.reach(test)

    job.all_say("rank-ended", passed=False)

    assert (len(job.told("launch")), len(job.told("end"))) == (launches, 2 - launches)


def test_each_session_gets_a_launch_of_its_own():
    job = Job(sessions=[["one"], ["two", "-x"]]).launch()

    for _ in range(2):
        job.collect(["a"]).reach("a").reach(None).all_say("rank-ended", passed=True)

    assert [(order["session"], order["done"]) for order in job.told("launch")] == [(0, []), (1, [])]
    assert [each.label for each in job.events if isinstance(each, events.Launched)] == ["one", "two -x"]
    assert job.told("end") == [{"type": "end", "finished": True}]


@pytest.mark.parametrize(
    ("collected", "words"), [(["a", "c", "b"], "the same tests in another order"), (["a"], "other tests")]
)
def test_no_test_runs_if_the_ranks_collected_different_ones(collected, words):
    job = Job(sessions=[["tests"]]).launch().collect().say(1, "collected", tests=collected, maxfail=0)

    job.reach("a")

    ((reason, message),) = job.faults()
    assert reason is Reason.TESTS_DIFFER and message.startswith(f"rank 1 collected {words} than rank 0")
    assert job.told("barrier-open") == [{"type": "barrier-open", "go": False}]


def test_the_command_waits_until_every_service_has_started_and_is_ready():
    job = Job(serve="x").launch().say(0, "service-started")
    assert [order["type"] for order in job.orders] == ["serve"]

    job.say(1, "service-started").at(1)
    assert [order["type"] for order in job.orders] == ["serve", "await-readiness"]

    (serve,), (launch,) = job.say(0, "service-ready").told("serve"), job.told("launch")
    assert launch["spare_port"] == serve["spare_port"]


def test_no_service_is_stopped_before_all_have_saved_and_one_that_had_died_still_counts():
    job = Job(serve="x").launch().all_say("service-started").say(0, "service-ready").say(0, "rank-ended", passed=True)
    job.say(0, "service-frozen").say(1, "service-ended", exit_code=-9)
    assert job.told("end") == []

    job.say(1, "service-frozen")

    assert job.told("end") == [{"type": "end", "finished": False}]
    assert job.faults() == [(Reason.SERVICE, "the service on node 1 was killed by SIGKILL while the command ran")]


def test_ranks_that_have_passed_wait_for_the_word_of_mpirun():
    job = Job().launch().say(0, "launcher-started").all_say("rank-ended", passed=True)
    assert job.told("end") == []

    assert job.say(0, "launcher-ended").told("end") == [{"type": "end", "finished": True}]


def test_ranks_that_outlast_mpirun_are_stopped():
    job = Job().launch().say(0, "launcher-started").say(0, "launcher-ended").at(LONG)

    assert job.stops() == [(Reason.LAUNCHER, "the launcher ended before all of its ranks had")]


def test_a_long_wait_for_a_rank_that_has_only_just_left_is_no_early_exit():
    job = Job(nodes=3, grace=15).launch().say(2, "rank-ended", passed=True).at(100).say(1, "blocked", seconds=99)

    assert job.say(0, "rank-ended", passed=True).at(101).stops() == []
    assert [reason for reason, _ in job.at(116).stops()] == [Reason.EARLY_EXIT]
