import pytest

from tests.results.stored import junit_cases, lines_run

pytestmark = pytest.mark.cluster


def test_lightning_runs_under_torchrun_and_with_its_own_workers(repo):
    repo.copy_example("lightning").start("run").wait(seconds=540)
    cases = junit_cases(repo.root / "muster-results/junit.xml")
    test = ("tests.test_ddp", "test_every_rank_learns_the_same_line")
    assert cases == {("torchrun", *test): None, ("own-workers", *test): None}
    step = repo.read("line_fit.py").splitlines().index("        self.samples_seen += len(x)") + 1
    for cell in ("torchrun", "own-workers"):
        assert step in lines_run(repo.root / "muster-results" / cell / "coverage.xml")["line_fit.py"]
        assert repo.results()[cell]["checks"]["world"]["state"] == "proven"


def test_jax_runs_in_two_processes(repo):
    done = repo.copy_example("jax").muster("run")
    assert [test["outcome"] for test in repo.result()["tests"]] == ["passed", "passed"]
    assert repo.result()["checks"]["world"]["state"] == "proven"
    assert "Coverage: 100%" in done.stderr


def test_mpi_runs_in_four_processes_on_two_nodes(repo):
    done = repo.copy_example("mpi").muster("run")
    assert [test["outcome"] for test in repo.result()["tests"]] == ["passed", "passed"]
    assert repo.result()["checks"]["world"]["state"] == "proven"
    assert "Coverage: 100%" in done.stderr
