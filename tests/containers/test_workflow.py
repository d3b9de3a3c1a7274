"""examples/ddp, from nothing to merged coverage and back to nothing: real act, real podman, real torchrun."""

import yaml

from tests.containers.conftest import on_podman
from tests.support.act import Act
from tests.support.lab import images
from tests.support.repo import EXAMPLES
from tests.workflows.test_ddp import covers_rank_one

JOB = "tests/jobs/train.yml"


@on_podman
def test_a_generated_workflow_runs_the_examples_job_file_unchanged(box):
    repo = box.repo.copy_example("ddp")
    box.engines.add_image(box.engine, yaml.safe_load(repo.read(JOB))["image"], like=images.TORCH)
    suite = yaml.safe_load(repo.read("muster.yml"))["suites"]["ddp"]
    matrix = suite["matrix"] | {"node-type": ["box"], "optimizer": ["SGD"], "dtype": ["float32"]}
    node_type = {"cluster": "local", "runs-on": ["self-hosted", "gpu-box"], "container": True}
    repo.write({"muster.yml": {"node-types": {"box": node_type}, "suites": {"s": {"matrix": matrix}}}})
    repo.muster("generate")
    repo.commit()

    run = Act(repo, runners=node_type["runs-on"], env={"GITHUB_REPOSITORY_ID": box.id}).run("muster-s.yml")

    assert repo.read(JOB) == (EXAMPLES / "ddp" / JOB).read_text()
    assert run.outcomes() == {"plan": ["success"], "test": ["success"], "gate": ["success"]}
    (result,) = run.results().values()
    assert {name: check["state"] for name, check in result["checks"].items()} == dict.fromkeys(
        ("ranks", "tests", "code", "world"), "proven"
    )
    assert "podman is starting the containers" in run.log
    assert covers_rank_one(repo, (run.report / "coverage.xml").read_text())
    box.assert_nothing_left()
