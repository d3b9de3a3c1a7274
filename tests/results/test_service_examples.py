"""examples/ray and examples/dask, whose work is done in the processes of a service."""

import re
from pathlib import Path

import pytest
import yaml

from tests.running.jobs import assert_nothing_left, log
from tests.support import sandbox
from tests.support.tools import REPOSITORY

pytestmark = pytest.mark.cluster

GUARD = REPOSITORY / "tests/support/guard"
# Ray kills an actor without warning, and runs these methods in threads that Python has not made.
THREADED_ACTOR = """

@ray.remote(max_concurrency=2)
class Threaded:
    def node(self):
        return int(os.environ["MUSTER_NODE_RANK"])
"""
TEST_OF_THREADED_ACTOR = """

def test_a_threaded_actor_is_killed():
    actor = words.Threaded.options(**ON_NODE_1).remote()
    assert ray.get([actor.node.remote() for _ in range(4)]) == [1] * 4
    ray.kill(actor)
"""


@pytest.fixture(autouse=True)
def guard(repo):
    if not sandbox.inside():
        pytest.skip("Ray and Dask run only where there is no route out, which takes root on Linux")
    repo.env |= {"PYTHONPATH": str(GUARD), "RAY_AUTH_TOKEN": "for-this-test-alone"}


def guard_notes(repo, node):
    return set((repo.cell_folder() / f"outputs/node-{node}/guard.log").read_text().splitlines())


def assert_all_ran_and_was_measured(repo, run, tests):
    """Each test asserts that node 1 did its work, and no other process runs the bodies of words.py."""
    result = repo.result()
    assert [test["outcome"] for test in result["tests"]] == ["passed"] * tests
    assert {check["state"] for check in result["checks"].values()} == {"proven"}
    assert "Coverage: 100%" in run.stderr
    assert not result["notes"] and "warning" not in run.stderr


def assert_ray_was_guarded(repo):
    route = "replaced node_ip_address_from_perspective"
    reports = {"replaced get_cloud_from_metadata_requests", "replaced UsageReportClient.report_usage_data"}
    assert [guard_notes(repo, node) for node in (0, 1)] == [{route, *reports}, {route}]


def test_ray_runs_tasks_and_actors_on_node_one(repo):
    repo.copy_example("ray")
    added = {"words.py": THREADED_ACTOR, "tests/test_words.py": TEST_OF_THREADED_ACTOR}
    repo.write({name: repo.read(name) + text for name, text in added.items()})

    run = repo.start("run").wait(seconds=540)

    assert_all_ran_and_was_measured(repo, run, tests=3)
    assert_ray_was_guarded(repo)
    for node in (0, 1):
        assert (repo.cell_folder() / f"outputs/node-{node}/ray/raylet.out").stat().st_size
        assert not Path(re.search(r"/tmp/ray\.\w+", log(repo, f"service-node-{node}"))[0]).exists()
    assert_nothing_left(repo)


def test_dask_runs_a_task_on_node_one(repo):
    run = repo.copy_example("dask").muster("run")

    assert_all_ran_and_was_measured(repo, run, tests=1)
    assert guard_notes(repo, 0) == {"replaced _get_ip"}
    assert re.search(r"Worker name: +node-1", log(repo, "service-node-1"))
    assert not list(repo.temp.glob("dask*"))
    assert_nothing_left(repo)


def on_pods(repo, cluster, name):
    repo.copy_example(name)
    suite = yaml.safe_load(repo.read("muster.yml"))["suites"][name]
    job = suite["defaults"] | {"image": cluster.torch_image}
    job["env"]["PYTHONPATH"] = "$MUSTER_CHECKOUT/guard"
    config = cluster.config() | {"suites": {name: {"matrix": {"node-type": ["lab"]}, "defaults": job}}}
    return repo.write({"muster.yml": config, "guard/sitecustomize.py": (GUARD / "sitecustomize.py").read_text()})


def test_dask_runs_across_two_pods(repo, cluster):
    run = on_pods(repo, cluster, "dask").muster("run")

    assert_all_ran_and_was_measured(repo, run, tests=1)
    assert guard_notes(repo, 0) == {"replaced _get_ip"}
    hosts = {re.search(r"Start worker at: +tcp://(.+):", log(repo, f"service-node-{node}"))[1] for node in (0, 1)}
    assert len(hosts) == 2
    cluster.wait_until_empty()
