"""The runner's own deadlines for a try. The tests play the platform and the nodes, and set the clock."""

import threading

import pytest

from muster.agent import events
from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.agent.spec import Spec
from muster.model.backend import Launch
from muster.plan.worst_case import WIND_DOWN_SECONDS
from muster.run.mirror import Mirror
from muster.run.supervisor import Supervisor
from tests.kinds.offline import cell_of
from tests.support.clock import Clock

START_TIMEOUT, TIMEOUT, SILENCE = 300, 1000, 200
JOB = {"image": "python:3.12", "run": "true", "start-timeout": f"{START_TIMEOUT}s", "timeout": f"{TIMEOUT}s"}

AGENTS = events.Submitted(2)
ELASTIC = events.Submitted(2, elastic=True)
CONTAINERS = events.Submitted(2, has_controller=True)
STARTED = [events.NodeStarted(node, "host", "work") for node in (0, 1)]
RANKS = [*STARTED, events.Gathered(), *(events.RankStarted(rank, rank, "g", 2, "log", 0.0) for rank in (0, 1))]
WORKER = events.ContainerStarted(0, "worker", "log")
LOST = Fault(Reason.NODE_LOST, "node 1 is not ready", 1, gone=True)
NO_START = "the job did not start within `start-timeout` (300s)"
BLOCKED = "the nodes run, but cannot reach node 0. Does a network policy block it, or a firewall?"


class Try:
    """A supervisor of two nodes, which has seen these events at 0 s."""

    def __init__(self, folder, seen, keys=()):
        self.clock, self.phases, self.cancelled = Clock(), [], threading.Event()
        self.mirror = Mirror(folder)
        self.mirror.last_data = self.mirror.last_log = self.clock()
        cell = cell_of(folder, JOB | dict(keys))
        launch = Launch("job", cell, {}, None, Spec("token", [], min_nodes=2, max_nodes=2), folder)
        self.supervisor = Supervisor(launch, self.mirror, "start", self.phases.append, self.cancelled, self.clock)
        self.at(0, *seen)

    def at(self, seconds, *seen):
        self.clock.now = seconds
        for event in seen:
            self.supervisor.report(event)
        self.supervisor.tick()
        return self

    def faults(self):
        return [(each.reason, each.message) for each in self.supervisor.evidence.all(Fault)]

    def gave_up(self):
        return bool(self.supervisor.evidence.all(events.GaveUp))


@pytest.mark.parametrize(
    ("seen", "keys", "deadline", "fault"),
    [
        ([AGENTS], {}, START_TIMEOUT, (Reason.START_TIMEOUT, NO_START)),
        ([AGENTS, STARTED[0]], {}, START_TIMEOUT, (Reason.START_TIMEOUT, NO_START)),
        (
            [AGENTS, events.Waiting("queued"), events.Waiting("no such image", Reason.IMAGE_PULL)],
            {},
            START_TIMEOUT,
            (Reason.IMAGE_PULL, f"{NO_START}: no such image"),
        ),
        ([AGENTS, *STARTED], {}, 120, (Reason.NETWORK, BLOCKED)),
        ([AGENTS, *STARTED], {"start-timeout": "30s"}, 35, (Reason.NETWORK, BLOCKED)),
        (
            [CONTAINERS, events.ContainerStarted(0, "etcd", "log", "companion")],
            {},
            START_TIMEOUT,
            (Reason.START_TIMEOUT, NO_START),
        ),
        ([CONTAINERS, WORKER], {}, TIMEOUT, (Reason.TIMEOUT, "the job did not end within `timeout` (1000s)")),
        (
            [CONTAINERS, WORKER],
            {"silence-timeout": f"{SILENCE}s"},
            SILENCE,
            (Reason.SILENCE, "no container printed anything for `silence-timeout` (200s)"),
        ),
    ],
    ids=["no node", "one node", "last word", "apart", "apart, short", "only a companion", "timeout", "silence"],
)
def test_a_deadline_is_one_fault_and_the_end_of_the_try(tmp_path, seen, keys, deadline, fault):
    watched = Try(tmp_path, seen, keys)

    assert watched.at(deadline - 0.1).faults() == []
    assert not watched.supervisor.settled()
    assert watched.at(deadline).at(deadline).faults() == [fault]
    # A container that runs has ten seconds to hand in its log.
    assert watched.at(deadline + 10).supervisor.settled()


def test_a_containers_output_puts_the_silence_off(tmp_path):
    watched = Try(tmp_path, [CONTAINERS, WORKER], {"silence-timeout": f"{SILENCE}s"})
    watched.mirror.last_log = 150

    assert watched.at(150 + SILENCE - 0.1).faults() == []
    assert [reason for reason, _ in watched.at(150 + SILENCE).faults()] == [Reason.SILENCE]


def test_the_timeout_counts_from_the_start_of_the_job(tmp_path):
    watched = Try(tmp_path, [CONTAINERS]).at(100, WORKER)

    assert watched.at(100 + TIMEOUT - 0.1).faults() == []
    assert [reason for reason, _ in watched.at(100 + TIMEOUT).faults()] == [Reason.TIMEOUT]


@pytest.mark.parametrize(
    ("job", "happens", "last_data", "deadline"),
    [
        (AGENTS, [LOST], 55, 60),
        (AGENTS, [events.NodeEnded(0, finished=True)], 0, 170),
        (AGENTS, [events.PeerLost(0, 1)], 0, 170),
        (AGENTS, [Fault(Reason.TIMEOUT, "from node 0")], 0, 170),
        (AGENTS, [events.NodeEnded(0, finished=True)], 2000, 2120),
        (AGENTS, [], 1100, TIMEOUT + WIND_DOWN_SECONDS),
        (ELASTIC, [LOST, events.NodeEnded(1, finished=False)], 0, TIMEOUT + WIND_DOWN_SECONDS),
        (ELASTIC, [events.NodeEnded(0, finished=True)], 0, 170),
    ],
    ids=[
        "the survivors of a lost node",
        "a node is silent at the end",
        "a node was cut off",
        "node 0 has failed the job",
        "files keep arriving",
        "node 0 misses the timeout",
        "an elastic job outlives a node",
        "an elastic job ends with node 0",
    ],
)
def test_it_gives_up_on_nodes_that_do_not_hand_in_their_files(tmp_path, job, happens, last_data, deadline):
    """What happens does so at 50 s."""
    watched = Try(tmp_path, [job, *RANKS], {"silence-timeout": "1s"}).at(50, *happens)
    watched.mirror.last_data = last_data
    faults = watched.faults()

    assert not watched.at(deadline - 0.1).gave_up()
    assert watched.at(deadline).gave_up()
    assert watched.supervisor.settled()
    assert watched.faults() == faults, "`timeout` and `silence-timeout` are node 0's to enforce"


def test_the_phases_only_move_forward(tmp_path):
    watched = Try(tmp_path, [AGENTS])

    for event in [*RANKS, events.NodeEnded(1, finished=True), RANKS[-1]]:
        watched.at(1, event)

    assert watched.phases == ["setup", "run", "collect"]


@pytest.mark.parametrize(
    ("collected", "faults"), [([0], [(Reason.CANCELLED, "the job was cancelled")]), ([0, 1], [])], ids=["early", "late"]
)
def test_a_cancel_ends_a_try_unless_that_is_over(tmp_path, collected, faults):
    watched = Try(tmp_path, [AGENTS, *RANKS, *map(events.Collected, collected)])

    watched.cancelled.set()
    watched.supervisor.follow(0)

    assert (watched.faults(), watched.supervisor.settled()) == (faults, True)
