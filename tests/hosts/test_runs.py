"""Jobs that run to their own end, on SSH hosts and on Slurm."""

import random
import sys

import pytest

from tests.hosts.sites import GATED, host_of, only
from tests.mpi import libraries
from tests.running.test_fixtures import TESTS as TESTS_WITH_FIXTURES
from tests.support.tools import WHEELHOUSE

LITTER = """
    echo "on $(hostname) with $TOKEN" | tee $MUSTER_OUTPUT/said
    env | grep -E '^(SLURM|SRUN_|SBATCH_|SSH_|LAB_KEY|OF_THE_RUNNER)' || true
    mkdir -p locked/in && chmod a-w locked && mktemp >/dev/null
    setsid env -i sleep 600 >/dev/null 2>&1 &
"""


def test_a_job_gets_two_machines_and_its_own_secrets_and_leaves_nothing(site):
    site.write_job(run=LITTER, secrets=["TOKEN"], resources={"cpu": 8})

    site.repo.muster("run", env={"TOKEN": "hunter2-hunter2", "OF_THE_RUNNER": "1"})

    assert [site.log(0), site.log(1)] == ["on n0 with ***\n", "on n1 with ***\n"]
    assert (site.repo.cell_folder() / "outputs/node-1/said").read_text().startswith("on n1")
    assert site.repo.result()["cleanup"] == "deleted"
    assert "the job runs without its `resources`, which only Kubernetes reads" in site.repo.result()["notes"]
    site.assert_nothing_left()


def test_cells_share_a_pool_and_a_failed_one_is_kept_and_entered(site):
    suite = {"reuse": True, "matrix": {"code": [0, 7]}}
    run = 'echo "$(cat mark 2>/dev/null)fresh"; hostname > mark; exit $((RANK * ${{ matrix.code }}))'
    site.write_job(suite, run=run, setup="export FROM_SETUP=yes", keep="10m")

    done = site.repo.muster("run", code=1)

    assert done.output.count("requesting") == 1
    passed, failed = site.repo.results().values()
    assert (passed["verdict"], failed["reason"], failed["culprit_rank"]) == ("passed", "exit-code", 1)
    assert done.output.count("] fresh") == 4
    shell = site.repo.muster(
        "job", "shell", "1", "--", "sh", "-c", 'cat mark; echo "it\'s $FROM_SETUP!"; exit 5', code=5
    )
    assert shell.stdout == "n1\nit's yes!\n"
    assert "kept for" in site.repo.muster("pool", "list").output
    assert "nothing to sweep" in site.repo.muster("sweep").output
    site.repo.muster("pool", "delete", "--run", failed["run"], "--force")
    site.assert_nothing_left()


def test_each_step_can_be_a_process_of_its_own_and_a_killed_one_loses_no_line(site):
    site.write_job(run=f"seq 1000; {GATED}; seq 1001 2000")
    site.repo.env["MUSTER_STATE"] = site.repo.temp / "state"
    site.repo.muster("pool", "create")
    site.repo.muster("job", "launch")
    first = site.repo.start("job", "wait")
    host_of(first, 1)
    first.signal(9).wait(None)

    site.open_gate()
    site.repo.muster("job", "wait")
    site.repo.muster("pool", "delete")

    assert site.log(1).replace("rank 1 is on n1\n", "").split() == [str(number) for number in range(1, 2001)]
    site.assert_nothing_left()


@pytest.mark.parametrize(
    ("site", "mpi"), [("ssh", "openmpi5"), ("slurm", "mpich"), ("slurm", "openmpi4")], indirect=["site"]
)
def test_mpi_ranks_form_one_world_without_a_login_between_the_nodes(site, mpi):
    libraries.compile_program(site.repo, mpi)
    site.write_job(run="./program pass", processes=2, checks={"world": "required"}, **libraries.keys(mpi))

    site.repo.muster("run")

    assert site.log(3).endswith("rank 3 of 4 on node 1\n")
    site.assert_nothing_left()


def test_shared_is_one_folder_where_the_workdir_is_and_an_error_where_it_is_not(site):
    run = "touch $MUSTER_SHARED/$RANK; until [ -e $MUSTER_SHARED/$((1 - RANK)) ]; do sleep 0.05; done"
    site.write_job(run=run, shared=True)
    assert "name one as the `workdir`" in site.repo.muster("plan", code=2).stderr

    site.cluster["workdir"] = "/shared"
    site.write_job(run=run, shared=True).muster("run")
    site.assert_nothing_left()


@only("ssh")
def test_shared_is_refused_on_a_workdir_that_each_node_has_for_itself(site):
    site.cluster["workdir"] = "$HOME"
    site.write_job(run="true", shared=True, start_timeout="8s")

    assert "n0 has another /home/tester" in site.repo.muster("run", code=3).stderr
    site.assert_nothing_left()


def test_a_runner_script_can_reach_the_pool(site):
    scripts = {
        "ssh": 'ssh -F "$MUSTER_SSH_CONFIG" "${MUSTER_POOL_HOSTS#*,}" hostname',
        "slurm": f'ssh -F "$MUSTER_SSH_CONFIG" {site.hosts.address("login")} '
        'srun --jobid "$MUSTER_SLURM_JOB" --overlap -N1 -n1 -w "${MUSTER_POOL_HOSTS#*,}" hostname',
    }
    site.repo.write({"muster.yml": site.config(defaults={"runner": scripts[site.platform], "nodes": 2})}).muster("run")

    assert site.log(0) == "n1\n"
    site.assert_nothing_left()


def test_the_pytest_fixtures_make_resize_and_delete_pools(site):
    site.write_job(run="true").write({"test_it.py": TESTS_WITH_FIXTURES, "job.yml": "run: echo from a file"})
    command = [sys.executable, "-m", "pytest", "-p", "muster.testing.plugin", "--muster-node-type", "nodes"]

    done = site.repo.spawn(*command, env={"JOB": "{}"}).wait()

    assert "3 passed, 1 xfailed" in done.stdout
    site.assert_nothing_left()


@only("ssh")
def test_a_large_checkout_is_passed_on_between_the_nodes(site):
    site.repo.write({"data.bin": random.randbytes(9 << 20)})
    site.write_job(run=f"wc -c < data.bin; {GATED}", nodes=3)
    run = site.repo.start("run")
    host_of(run, 2)
    sharing = "ss -Hltp | grep -c python || true"
    listeners = sum(int(site.hosts.run(name, sharing)) for name in site.hosts.nodes)
    site.open_gate()

    run.wait()

    assert listeners == 2, "node 0's hub, and the node that shares"
    assert {site.log(rank).split()[0] for rank in range(3)} == {str(9 << 20)}
    site.assert_nothing_left()


@only("ssh")
@pytest.mark.parametrize("key", ["setup", "run"])
def test_pip_never_installs_into_the_hosts_own_python(site, key):
    site.hosts.run("n0", f"{sys.executable} -m venv --without-pip own")
    site.cluster["init"] = "source own/bin/activate"
    install = f"pip install --quiet --no-index --no-deps --find-links {WHEELHOUSE} iniconfig"
    use = "python -c 'import iniconfig'"

    site.write_job(**{"run": use, key: f"{install}; {use}"}, nodes=1).muster("run")

    assert site.hosts.run("n0", "ls own/lib/*/site-packages") == ""


@only("ssh")
def test_an_old_copy_of_the_project_on_a_host_fails_the_code_check(site):
    site.hosts.run("n0", "mkdir -p old/trainer; echo 'rate = 1' > old/trainer/__init__.py")
    site.cluster["init"] = "export PYTHONPATH=~/old"
    site.repo.write({"src/trainer/__init__.py": "rate = 2\n"})

    site.write_job(run="python3 -c 'import trainer'", nodes=1).muster("run", code=1)

    assert site.outcome() == ("failed", "wrong-code")


@only("ssh")
def test_a_pytest_ini_above_the_workdir_deselects_nothing(site):
    site.hosts.run("n0", "cat > pytest.ini", input="[pytest]\naddopts = -k 'not slow'\n")
    site.with_python().cluster["workdir"] = "~/ci"
    site.repo.write({"test_it.py": "def test_quick(): pass\ndef test_slow(): assert False\n"})

    site.write_job(pytest="test_it.py", nodes=1).muster("run", code=1)

    assert site.outcome() == ("failed", "test-failed")


@only("slurm")
def test_a_checkout_that_does_not_fit_is_said_at_once(site):
    site.hosts.run("n0", "mount -t tmpfs -o size=1m tmpfs /var/tmp", "root")
    site.cluster["workdir"] = "/var/tmp"

    site.write_job(run="true", nodes=1, infra_retries=1).muster("run", code=3)

    assert site.repo.result()["message"] == "on n0, the checkout does not fit into /var/tmp: No space left on device"
    site.assert_nothing_left()


def test_shards_with_preload_repeat_only_the_test_that_failed(site):
    tests = """
        import os, pytest
        @pytest.mark.parametrize("name", ["flaky", "a", "b", "c"])
        def test_it(name):
            with open(f"/shared/{name}-{os.environ['RANK']}", "a") as runs:
                runs.write("x")
                assert (name, os.environ["RANK"], runs.tell()) != ("flaky", "1", 1)
        """
    keys = {"preload": ["decimal"], "retry": "failed-tests", "test_retries": 1}
    site.with_python().repo.write({"test_a.py": tests})

    done = site.write_job({"shards": 2}, pytest="test_a.py", **keys).muster("run")

    runs = [(site.hosts.shared / f"{name}-1").read_text() for name in ("flaky", "a", "b", "c")]
    assert runs == ["xx", "x", "x", "x"] and "2 cells: 1 flaky, 1 passed" in done.stdout
    assert "test_it[flaky]" in done.output
    site.hosts.run("n0", "rm /shared/*-[01]")
    site.assert_nothing_left()
