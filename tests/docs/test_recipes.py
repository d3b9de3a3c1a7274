"""Each job of docs/recipes.md is run as it stands there, or is the job of an example that another test runs."""

import re

import pytest
import yaml

from tests.docs.pages import tokens
from tests.support.repo import EXAMPLES

# {heading: its jobs, each as a file of examples/ and the suite in it}
FROM_EXAMPLES = {
    "torchrun": [("ddp/tests/jobs/train.yml", None)],
    "Lightning": [("lightning/muster.yml", "torchrun"), ("lightning/muster.yml", "own-workers")],
    "JAX": [("jax/muster.yml", "jax")],
    "MPI": [("mpi/muster.yml", "mpi")],
    "Ray": [("ray/muster.yml", "ray")],
    "Dask": [("dask/muster.yml", "dask")],
}
FROM_THE_PAGE = ("accelerate", "DeepSpeed", "unittest scripts", "xdist")


def fenced(language):
    """{heading: the text of each such block under it}"""
    parsed, heading, found = tokens("docs/recipes.md"), None, {}
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            heading = parsed[index + 1].content
        elif token.type == "fence" and token.info == language:
            found.setdefault(heading, []).append(token.content)
    return found


def write_recipe(repo, heading):
    (job,) = fenced("yaml")[heading]
    files = {re.match(r"# (\S+)", text)[1]: text for text in fenced("python")[heading]}
    repo.write({"muster.yml": {"suites": {"recipe": {"matrix": {"job": ["job.yml"]}}}}, "job.yml": job, **files})


def test_no_recipe_is_without_a_test():
    assert fenced("yaml").keys() == {*FROM_EXAMPLES, *FROM_THE_PAGE}
    assert fenced("python").keys() == set(FROM_THE_PAGE)


@pytest.mark.parametrize("heading", FROM_EXAMPLES)
def test_a_recipe_is_its_examples_job(heading):
    def job_in(file, suite):
        keys = yaml.safe_load((EXAMPLES / file).read_text())
        return keys["suites"][suite]["defaults"] if suite else keys

    assert [*map(yaml.safe_load, fenced("yaml")[heading])] == [job_in(*each) for each in FROM_EXAMPLES[heading]]


@pytest.mark.cluster
@pytest.mark.parametrize("heading", FROM_THE_PAGE)
def test_the_ranks_of_a_recipe_meet(repo, heading):
    write_recipe(repo, heading)

    repo.muster("run", env={"PYTEST_ADDOPTS": "-p xdist" if heading == "xdist" else None})

    checks = repo.result()["checks"]
    assert {check["state"] for check in checks.values()} == {"proven"}
    assert checks.keys() >= {"world", "expect" if heading == "unittest scripts" else "tests"}


@pytest.mark.cluster
def test_the_unittest_recipe_is_red_where_nothing_was_tested(repo):
    (job,) = map(yaml.safe_load, fenced("yaml")["unittest scripts"])
    script = """
        import os, unittest
        class SumTest(unittest.TestCase):
            @unittest.skipIf(os.environ["WAY"] == "skipped" and os.environ["RANK"] == "1", "not here")
            def test_sum(self): pass
        if os.environ["WAY"] != "no-main": unittest.main()
    """
    job |= {"launcher": "plain", "processes": 2, "env": {"WAY": "${{ matrix.way }}"}, "checks": {"world": "off"}}
    suite = {"matrix": {"way": ["tested", "skipped", "no-main"]}, "defaults": job}
    repo.write({"muster.yml": {"suites": {"recipe": suite}}, "test_sum.py": script})

    repo.muster("run", code=1)

    states = {each["matrix"]["way"]: each["checks"]["expect"]["state"] for each in repo.results().values()}
    assert states == {"tested": "proven", "skipped": "failed", "no-main": "failed"}
