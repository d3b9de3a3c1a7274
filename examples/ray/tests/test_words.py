import pytest
import ray
import words

ON_NODE_1 = {"label_selector": {"node": "1"}}


@pytest.fixture(scope="session", autouse=True)
def connection():
    with ray.init():  # finds the cluster by RAY_ADDRESS
        yield


def test_a_task_runs_on_the_other_node():
    task = words.count.options(**ON_NODE_1).remote("to be or not to be")
    assert ray.get(task) == (1, {"to": 2, "be": 2, "or": 1, "not": 1})


def test_an_actor_on_the_other_node_keeps_its_state():
    tally = words.Tally.options(**ON_NODE_1).remote()
    tally.add.remote("to be")
    assert ray.get(tally.add.remote("to do")) == (1, {"to": 2, "be": 1, "do": 1})
