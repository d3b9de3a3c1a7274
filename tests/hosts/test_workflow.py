"""examples/ddp, from nothing to merged coverage and back to nothing: real act, real sshd or Slurm, real torchrun."""

import yaml

from tests.support.act import Act
from tests.support.repo import EXAMPLES
from tests.workflows.test_ddp import covers_rank_one

JOB = "tests/jobs/train.yml"


def test_a_generated_workflow_runs_the_examples_job_file_unchanged(site):
    repo = site.with_python().repo.copy_example("ddp")
    suite = yaml.safe_load(repo.read("muster.yml"))["suites"]["ddp"]
    matrix = suite["matrix"] | {"node-type": ["nodes"], "optimizer": ["SGD"], "dtype": ["float32"]}
    repo.write({"muster.yml": site.config(matrix=matrix)}).muster("generate")
    repo.commit()

    run = Act(repo, secrets={"LAB_KEY": site.hosts.key}, env={"LAB_KEY": None}).run("muster-s.yml")

    assert repo.read(JOB) == (EXAMPLES / "ddp" / JOB).read_text()
    assert run.outcomes() == {"plan": ["success"], "test": ["success"], "cleanup": ["success"], "gate": ["success"]}
    (result,) = run.results().values()
    assert {name: check["state"] for name, check in result["checks"].items()} == dict.fromkeys(
        ("ranks", "tests", "code", "world"), "proven"
    )
    assert covers_rank_one(repo, (run.report / "coverage.xml").read_text())
    assert site.hosts.key.splitlines()[4] not in run.log
    site.assert_nothing_left()
