"""When a node of muster's own job counts as lost, and what becomes of an observer's thread that crashes."""

import pytest

from muster.agent.events import Fault
from muster.agent.spec import Spec
from muster.platforms.kubernetes.agent_jobs.nodes import Liveness
from muster.platforms.kubernetes.pods.connection import PodConnection
from muster.platforms.streaming.threads import ObserverThreads
from tests.kube.observing import SILENT_NODE, Clock, Recorder, log_server
from tests.support.waiting import wait_for


@pytest.fixture
def threads():
    with ObserverThreads(Recorder()) as made:
        yield made


@pytest.fixture
def client():
    with log_server(503) as (_, made):
        yield made


def pod(marked):
    status = {"conditions": SILENT_NODE if marked else []}
    return {"metadata": {"name": "p"}, "spec": {"nodeName": "n"}, "status": status}


@pytest.mark.parametrize(
    ("marks", "api_back_at", "lost"),
    [
        pytest.param({0: True, 4: True}, 0, False, id="marked, but not silent for long"),
        pytest.param({0: True, 6: True}, 0, True, id="marked and silent"),
        pytest.param({0: False, 20: True, 22: True}, 0, False, id="marked only just now"),
        pytest.param({0: False, 20: True, 24: True}, 0, True, id="marked after a long silence"),
        pytest.param({0: True, 2: False, 4: True, 6: True}, 0, False, id="the mark was lifted between"),
        pytest.param({0: True, 20: True}, 18, False, id="the API server has only just come back"),
        pytest.param({0: False, 1000: False}, 0, False, id="never marked"),
    ],
)
def test_a_node_is_lost_once_the_cluster_has_given_up_and_muster_cannot_hear_it(
    threads, client, marks, api_back_at, lost
):
    clock = Clock()
    began, liveness = clock.now, Liveness(threads, client, {}, clock)

    for second, marked in marks.items():
        clock.now = began + second
        fault = liveness.loss(pod(marked), None, began + api_back_at)

    assert (fault and fault.message) == ("the node n stopped answering, and pod p with it" if lost else None)


def test_a_node_that_the_cluster_believes_in_is_lost_after_two_minutes_out_of_reach(threads, client):
    connection = PodConnection(threads, client, "p", "job", Spec("token", []), payload=None)
    wait_for(lambda: connection.failure)
    clock = Clock()
    liveness = Liveness(threads, client, {}, clock)

    clock.now = connection.last_heard + 119
    assert liveness.loss(pod(False), connection, 0) is None
    clock.now += 2
    assert "pod p on n cannot be reached" in liveness.loss(pod(False), connection, 0).message


def test_a_thread_that_crashes_is_a_fault():
    sink = Recorder()
    with ObserverThreads(sink) as threads:
        threads.spawn(lambda: 1 / 0)
        assert wait_for(lambda: sink.messages(Fault)) == ["muster lost track of the job: division by zero"]
