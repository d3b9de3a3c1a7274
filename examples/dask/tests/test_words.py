import pytest
import words
from distributed import Client


@pytest.fixture(scope="session")
def client():
    with Client() as connected:  # finds the cluster by DASK_SCHEDULER_ADDRESS
        yield connected


def test_a_task_runs_on_the_other_node(client):
    task = client.submit(words.count, "to be or not to be", workers=["node-1"])
    assert task.result() == (1, {"to": 2, "be": 2, "or": 1, "not": 1})
