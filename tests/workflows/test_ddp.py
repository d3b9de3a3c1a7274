"""examples/ddp, from a matrix to merged coverage: real act, real Kubernetes, real torchrun."""

import json
import re
from xml.etree import ElementTree

import pytest
import yaml

from tests.support.act import PUBLISHED, Act

ONE_CELL = {"optimizer": "SGD", "dtype": "float32"}
HOLD = """
    import os, time

    def pytest_sessionfinish():
        while (os.environ["OPTIMIZER"], os.environ["DTYPE"]) == ("SGD", "float32") and not os.path.exists("/tmp/go"):
            time.sleep(0.1)
"""
TRAINER_WITHOUT_TORCH = """
    def shard(rank):
        inputs = 0
        if rank > 0:
            inputs = inputs + rank
        return inputs
"""
TEST_WITHOUT_TORCH = """
    import os
    import trainer

    def test_shard():
        rank = int(os.environ["RANK"])
        assert trainer.shard(rank) == rank
"""


@pytest.fixture
def act(repo, cluster):
    """The example, pointed at the test cluster, which a step can reach only through the secret."""
    repo.copy_example("ddp")
    config, job = yaml.safe_load(repo.read("muster.yml")), yaml.safe_load(repo.read("tests/jobs/train.yml"))
    config["suites"]["ddp"]["on"] = config["suites"]["ddp"].pop(True)
    config["clusters"]["ci"]["namespace"] = cluster.namespace
    config["node-types"]["cpu"]["selector"] = cluster.selector
    repo.write({"muster.yml": config, "tests/jobs/train.yml": job | {"image": cluster.torch_image}})
    secrets = {"CI_KUBECONFIG": cluster.kubeconfig.read_text(), "CODECOV_TOKEN": "for-codecov"}
    return Act(repo, secrets=secrets, env={"KUBECONFIG": None})


def leave_torch_out(repo):
    """For a test of the workflow around the job, where importing PyTorch would be most of the work."""
    job = yaml.safe_load(repo.read("tests/jobs/train.yml")) | {"launcher": "plain"}
    code = {"trainer/__init__.py": TRAINER_WITHOUT_TORCH, "tests/test_training.py": TEST_WITHOUT_TORCH}
    repo.write({"tests/jobs/train.yml": job, **code})


def covers_rank_one(repo, report):
    """Whether the line that only rank 1 executes was counted."""
    number = repo.read("trainer/__init__.py").splitlines().index("        inputs = inputs + rank") + 1
    (line,) = ElementTree.fromstring(report).iterfind(f".//class/lines/line[@number='{number}']")
    return line.get("hits") == "1"


def test_a_generated_workflow_runs_the_matrix(repo, cluster, act, install):
    config = yaml.safe_load(repo.read("muster.yml"))
    # Each value still runs, in half of the cells.
    config["suites"]["ddp"]["matrix"]["exclude"] = [ONE_CELL | {"dtype": "float64"}, ONE_CELL | {"optimizer": "Adam"}]
    repo.write({"muster.yml": config, "tests/conftest.py": HOLD})
    repo.spawn(install("wheel"), "generate").wait()
    repo.commit()

    run = act.start("muster-ddp.yml")
    for rank in (0, 1):
        run.wait_for_line(rf"^\[test ddp_sgd_float32.*rank {rank} learnt y = 3\.0x -1\.0")
    assert run.outcomes()["test"].count("running") >= 1
    for pod in cluster.kubectl.get("pods"):
        if "sgd-float32" in pod["metadata"]["labels"]["muster-lane"]:
            cluster.kubectl("exec", pod["metadata"]["name"], "--", "touch", "/tmp/go")
    run.wait()

    assert run.outcomes() == {"plan": ["success"], "test": ["success"] * 2, "cleanup": ["success"], "gate": ["success"]}
    assert run.job("gate").name == "muster ddp"
    assert {(each["verdict"], len(each["ranks"])) for each in run.results().values()} == {("passed", 2)}
    assert len(run.results()) == 2
    assert "2 passed" in run.job("gate").summary
    assert covers_rank_one(repo, (run.report / "coverage.xml").read_text())
    cluster.assert_empty()

    # The stand-in fails after it has recorded the upload, and the gate stayed green.
    upload = json.loads((run.artifacts.parent / "codecov.json").read_text())
    assert (upload["flags"], upload["token"]) == ("multi-node", "for-codecov")
    assert covers_rank_one(repo, upload["report"])


def test_a_failure_on_rank_one_turns_the_gate_red(repo, cluster, act):
    leave_torch_out(repo)
    test = repo.read("tests/test_training.py") + '    assert rank != 1, "wrong on this rank alone"\n'
    repo.write({"tests/test_training.py": test})
    repo.muster("generate")
    repo.commit()

    run = act.run("muster-ddp.yml", inputs=ONE_CELL, code=1)

    assert run.outcomes() == {"plan": ["success"], "test": ["failure"], "cleanup": ["success"], "gate": ["failure"]}
    (result,) = run.results().values()
    assert (result["verdict"], result["culprit_rank"]) == ("failed", 1)
    summary = run.job("gate").summary
    assert re.search(r"[Rr]ank 1", summary) and "wrong on this rank alone" in summary
    assert covers_rank_one(repo, (run.report / "coverage.xml").read_text())
    cluster.assert_empty()


def test_the_root_action_runs_it_in_a_hand_written_workflow(repo, cluster, act):
    leave_torch_out(repo)
    steps = [
        {"uses": "actions/checkout@v7"},
        {
            "id": "muster",
            "uses": PUBLISHED,
            "with": {"only": "optimizer=Adam\ndtype=float64\n"},
            "env": {"CI_KUBECONFIG": "${{ secrets.CI_KUBECONFIG }}"},
        },
        {
            "run": 'cp "$XML" "$ARTIFACTS/${{ steps.muster.outputs.verdict }}.xml"',
            "env": {"XML": "${{ steps.muster.outputs.coverage-xml }}"},
        },
    ]
    workflow = {"name": "mine", "on": "push", "jobs": {"mine": {"runs-on": "ubuntu-24.04", "steps": steps}}}
    repo.write({".github/workflows/mine.yml": workflow})

    run = act.run("mine.yml", "push")

    assert run.outcomes() == {"mine": ["success"]}
    assert covers_rank_one(repo, (run.artifacts / "passed.xml").read_text())
    cluster.assert_empty()


@pytest.mark.cluster
def test_a_laptop_rehearses_it(repo):
    """With all the pytest plugins that this environment has."""
    repo.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = None
    repo.copy_example("ddp").muster("run", "--local", "--only", "optimizer=Adam", "--only", "dtype=float32")
    assert (repo.result()["verdict"], repo.result()["checks"]["world"]["state"]) == ("passed", "proven")
    assert covers_rank_one(repo, repo.read("muster-results/coverage.xml"))
