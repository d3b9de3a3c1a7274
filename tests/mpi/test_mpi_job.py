"""An MPIJob file without its operator: rehearsed, and on a cluster that does not serve the kind."""

import re

import pytest

from muster.core.context import RunContext
from muster.core.errors import BadInput
from muster.run.results import rehearsal
from tests.kinds import documents as d
from tests.kinds.offline import cell_of
from tests.mpi import libraries
from tests.running.jobs import ending, hit_lines, log

# No test's stand-in for the operator serves this version.
VERSION = "kubeflow.org/v2beta9"
PROGRAM = """
import os
from mpi4py import MPI
world = MPI.COMM_WORLD
print(world.rank, "of", world.allreduce(1), os.environ["GIVEN"], os.environ["OWN"], os.environ.get("HIDDEN"))
if world.rank == int(os.environ.get("FAILS", -1)):
    raise ValueError("bad rank")
world.Barrier()
"""


def mpi_job(command, image="image:1", workers=2, launcher=None, worker=None, **spec):
    sshd = {"command": ["/usr/sbin/sshd", "-De"], "readinessProbe": {"tcpSocket": {"port": 2222}}}
    roles = d.replica_specs(
        Launcher=(1, d.template(image, command=command, **launcher or {})),
        Worker=(workers, d.template(image, **sshd, **worker or {})),
    )
    return d.manifest(VERSION, "MPIJob", "demo", {"mpiReplicaSpecs": roles, **spec})


def variables(**values):
    return {"env": [{"name": name, "value": value} for name, value in values.items()]}


@pytest.mark.parametrize(
    ("command", "shape", "script", "options"),
    [
        (["mpirun", "/pi"], (2, 4), "exec /pi", ()),
        (["mpiexec", "-n", "3", "./pi", "-n", "a b"], (1, 3), "exec ./pi -n 'a b'", ()),
        (["mpirun", "--np=2", "--map-by", "node", "pi"], (2, 1), "exec pi", ("--map-by", "node")),
        (["mpirun", "-H", "a:3,b:3", "pi"], (2, 3), "exec pi", ()),
        (["sh", "-ec", "mpirun sh -c 'echo $(hostname)'"], (2, 4), "set -e\nexec sh -c 'echo $(hostname)'", ()),
        (["mpirun", "-np", "$(RANKS)", "-N", "3", "pi"], (2, 3), "exec pi", ()),
        (
            "/opt/bin/mpirun --allow-run-as-root -np 16 -bind-to none -map-by slot -x RANKS -x A=1 -mca pml ob1 "
            "--mca plm_rsh_no_tree_spawn 1 --hostfile /etc/mpi/hostfile python t.py",
            (2, 8),
            "export RANKS=6\nexec env A=1 OMPI_MCA_pml=ob1 python t.py",
            (),
        ),
        (
            ["bash", "-c", 'set -x # loud\nsleep 5; N=2\ncd /w && B=$N exec mpirun -n $N \\\n -ppn 1 ./t "$B" 2>&1\n'],
            (2, 1),
            'N=2\ncd /w || exit\nexec env B=$N ./t "$B"',
            (),
        ),
    ],
)
def test_the_launchers_line_gives_the_ranks(tmp_path, command, shape, script, options):
    words = command.split() if isinstance(command, str) else command
    cell = cell_of(tmp_path, mpi_job(words, launcher=variables(RANKS="6"), slotsPerWorker=4))

    job = cell.job.fallback
    assert (job.nodes.max, job.workload.processes) == shape
    assert (job.workload.roles[0].script.replace("set +e\n", ""), job.workload.mpi_args) == (script, options)
    assert rehearsal(cell, RunContext("1", "7", "1", "")).endswith(" --local")


@pytest.mark.parametrize(
    ("command", "why"),
    [
        (["horovodrun", "-np", "2", "python", "t.py"], "ends with `horovodrun`, and not with mpirun"),
        (["sh", "-c", "make && mpirun ./t"], "runs `make` before mpirun"),
        (["sh", "-c", "mpirun ./t; ./check"], "ends with `./check`"),
        (["sh", "-c", "mpirun ./t | grep OK"], "has a `|`"),
        (["sh", "-c", "mpirun -n $(nproc) ./t"], "`-n $(nproc)` is no number"),
        (["sh", "-c", "OUT=$(mktemp -d); mpirun ./t $OUT"], "works out a value with $("),
        (["sh", "-c", 'mpirun ./t "it\'s $RANDOM"'], "works out a value with $RANDOM"),
        (["bash", "-c", 'mpirun ./t "$@"', "--", "a"], "passes arguments to its script"),
        (["mpirun", "-n", "6", "./t"], "6 ranks would not be the same number on each"),
        (["mpirun", "-n", "1", "a", ":", "-n", "1", "b"], "starts several programs"),
        (["mpirun", "--timeout", "5", "./t"], "does not know mpirun's `--timeout`"),
    ],
)
def test_one_that_needs_its_operator_says_why(tmp_path, command, why):
    job = mpi_job(command, slotsPerWorker=4)

    assert cell_of(tmp_path, job).job.fallback is None
    for how in ({"local": True}, {"defaults": {"operator": False}}):
        with pytest.raises(BadInput, match=re.escape(why)):
            cell_of(tmp_path, job, **how)


def test_a_variable_that_is_passed_on_may_come_from_a_config_map_or_a_secret(tmp_path):
    sources = [{"configMapRef": {"name": "settings"}}, {"secretRef": {"name": "elsewhere"}}]
    job = mpi_job(["mpirun", "-x", "STRICT", "-x", "TOKEN", "./t"], launcher={"envFrom": sources})
    settings = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"STRICT": "1"}}

    workload = cell_of(tmp_path, [job, settings], {"operator": False}).job.workload

    assert workload.roles[0].script.startswith("export STRICT=1\n")
    assert sources[1] in workload.named_for("run", None)[0]["spec"]["containers"][0]["envFrom"]


def test_a_rehearsal_runs_in_the_checkout_and_names_the_rank(repo):
    launcher = {**variables(GIVEN="given", HIDDEN="hidden"), "workingDir": "/app"}
    command = ["mpirun", "--allow-run-as-root", "-x", "GIVEN", "-x", "FAILS=1", "python", "/app/main.py"]
    job = mpi_job(command, launcher=launcher, worker=variables(OWN="own"))
    suite = {"matrix": {"job": ["job.yml"]}, "defaults": {"grace": "1s", "coverage": True}}
    repo.write({"main.py": PROGRAM, "job.yml": job, "muster.yml": {"suites": {"s": suite}}})

    repo.muster("run", "--local", code=1)

    assert ending(repo.result()) == ("failed", "exit-code", 1)
    assert log(repo, "rank-0") == "0 of 2 given own None\n"
    assert {6, 7} <= hit_lines(repo, "main.py")


def test_it_runs_in_the_workers_pods_where_the_cluster_has_no_operator(repo, cluster):
    keys = libraries.keys("openmpi4")
    worker = {**variables(OWN="own", **keys["env"]), "volumeMounts": [{"name": "code", "mountPath": "/code"}]}
    command = ["sh", "-c", f"{keys['mpirun']} -np 4 -x GIVEN python main.py"]
    launcher = {**variables(GIVEN="given"), "workingDir": "/code"}
    job = mpi_job(command, cluster.torch_image, launcher=launcher, worker=worker, slotsPerWorker=2)
    pod = job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]
    pod["volumes"] = [{"name": "code", "configMap": {"name": "code"}}]
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": {"main.py": PROGRAM}}
    suite = {"matrix": {"node-type": ["lab"], "job": ["job.yml"]}, "defaults": {"with": ["code.yml"]}}
    repo.write({"job.yml": job, "code.yml": code, "muster.yml": cluster.config() | {"suites": {"s": suite}}})

    # As a workflow does, so that each step is a process that has to know of the fallback.
    for step in (["pool", "create"], ["job", "launch"], ["job", "wait"], ["pool", "delete"]):
        repo.muster(*step)

    result = repo.result()
    assert [rank["node"] for rank in result["ranks"]] == [0, 0, 1, 1]
    assert log(repo, "rank-3").endswith("3 of 4 given own None\n")
    assert result["checks"]["world"]["state"] == "proven"
    cluster.wait_until_empty()


def test_one_that_cannot_do_without_is_told_so_by_the_cluster(repo, cluster):
    suite = {"matrix": {"node-type": ["lab"], "job": ["job.yml"]}}
    repo.write({"job.yml": mpi_job(["horovodrun"]), "muster.yml": cluster.config() | {"suites": {"s": suite}}})

    repo.muster("run", code=3)

    assert repo.result()["reason"] == "no-operator" and "ends with `horovodrun`" in repo.result()["message"]
