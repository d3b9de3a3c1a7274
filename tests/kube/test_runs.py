"""Jobs on a healthy cluster."""

import filecmp
import json
import os
import pty
import random
import re
import subprocess

import pytest
import yaml

from tests.kube.add_ons import registry, webhook
from tests.kube.jobs import WAITS, defaults, outcome, release, running_pods, write_job
from tests.support.repo import MUSTER
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_for

BURST = """
    import getpass, os, pathlib, sys

    assert os.getuid() != 0 and getpass.getuser()
    (pathlib.Path.home() / "writable").touch()
    assert os.statvfs("/dev/shm").f_blocks * os.statvfs("/dev/shm").f_frsize > 64 << 20
    out = sys.stdout.buffer
    out.write(b"".join(b"line %d\\n" % number for number in range(400_000)))
    out.write(b"x" * 10_000_000 + b"\\n\\xff\\xfe\\n" + os.environb[b"TOKEN"] + b" and no newline")
"""


def as_documented_role(cluster, path):
    """A kubeconfig whose user has the Role that the docs print, and nothing else."""
    page = (REPOSITORY / "docs/kubernetes.md").read_text()
    role = yaml.safe_load(re.search(r"```yaml\n(apiVersion: rbac.*?)```", page, re.DOTALL)[1])
    cluster.kubectl.apply(role)
    cluster.kubectl("create", "serviceaccount", "ci")
    cluster.kubectl("create", "rolebinding", "ci", "--role=muster", f"--serviceaccount={cluster.namespace}:ci")
    config = yaml.safe_load(cluster.kubectl("config", "view", "--minify", "--flatten"))
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "ci").strip()}
    path.write_text(yaml.safe_dump(config))
    return path


@pytest.fixture
def mesh(cluster, lab):
    """Puts a container that never ends before each pod's own, whatever the pod's labels say."""
    sidecar = {
        "name": "proxy",
        "image": cluster.image,
        "command": ["sh", "-c", "trap exit TERM; sleep 999 & wait"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    with webhook(cluster, "pods", lambda pod: [{"op": "add", "path": "/spec/containers/0", "value": sidecar}]):
        yield


def test_every_byte_arrives_from_a_restricted_namespace_beside_a_sidecar(repo, cluster, mesh, tmp_path):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    repo.write({"burst.py": BURST, "large.bin": random.randbytes(3 << 20)})
    write_job(repo, cluster, run=f"{WAITS}; python burst.py", secrets=["TOKEN"], outputs=["large.bin"])
    env = {"KUBECONFIG": as_documented_role(cluster, tmp_path / "limited"), "TOKEN": "hunter2-hunter2"}
    repo.muster("doctor", env=env)

    run = repo.start("run", env=env)
    run.wait_for_line(r"rank \d waits", count=2)
    assert len({pod["spec"]["nodeName"] for pod in running_pods(cluster).values()}) == 2
    assert [each["name"] for each in running_pods(cluster)[0]["spec"]["containers"]] == ["proxy", "job"]
    assert "hunter2" not in json.dumps(cluster.kubectl.get("pods,jobs,services,secrets,configmaps"))
    release(cluster)
    run.wait(0)

    burst = b"".join(b"line %d\n" % number for number in range(400_000)) + b"x" * 10_000_000 + b"\n\xff\xfe\n"
    for rank in (0, 1):
        expected = b"rank %d waits\nrank %d goes on\n" % (rank, rank) + burst + b"*** and no newline"
        arrived_whole = (repo.cell_folder() / f"logs/rank-{rank}.log").read_bytes() == expected
        assert arrived_whole
        assert filecmp.cmp(repo.cell_folder() / f"outputs/node-{rank}/large.bin", repo.root / "large.bin", False)
    assert len(run.stdout) < 4 << 20
    assert f"all of it is in {repo.cell_folder() / 'logs'}" in run.stdout
    assert "hunter2" not in run.output
    cluster.assert_empty()


def test_a_missing_right_is_named_by_doctor_and_by_the_run(repo, cluster, tmp_path):
    write_job(repo, cluster, run="true")
    repo.env["KUBECONFIG"] = as_documented_role(cluster, tmp_path / "limited")
    (role,) = cluster.kubectl.get("role/muster")
    cluster.kubectl.apply(role | {"rules": [rule for rule in role["rules"] if rule["resources"] != ["pods/exec"]]})

    assert "create pods/exec" in repo.muster("doctor", code=3).output
    repo.muster("run", code=3)

    assert outcome(repo.result()) == ("infrastructure", "permission")
    assert "pods/exec" in repo.result()["message"]
    cluster.assert_empty()


def test_the_next_cells_image_is_pulled_while_this_one_runs(repo, cluster, lab, tmp_path):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    with registry(lab) as (host, asked):
        cases = [{"name": "a", "image": cluster.image, "run": WAITS}, {"name": "b", "image": f"{host}/python:1"}]
        job = defaults(cluster, image="${{ matrix.case.image }}", run="${{ matrix.case.run }}")
        matrix = {"node-type": ["lab"], "case": [{"run": "true"} | each for each in cases]}
        suite = {"matrix": matrix, "reuse": True, "max-parallel": 1, "defaults": job}
        repo.write({"muster.yml": cluster.config() | {"suites": {"s": suite}}})
        run = repo.start("run", env={"KUBECONFIG": as_documented_role(cluster, tmp_path / "limited")})
        run.wait_for_line(r"rank \d waits", count=2)

        def hosts(phase):
            return {pod["spec"]["nodeName"] for pod in cluster.kubectl.get("pods") if pod["status"]["phase"] == phase}

        wait_for(lambda: len(hosts("Succeeded")) == 2, "the image to be on both nodes")
        assert hosts("Succeeded") == hosts("Running")
        assert "/v2/python/manifests/1" in asked
        release(cluster)
        run.wait(0)

    assert [each["verdict"] for each in repo.results().values()] == ["passed", "passed"]
    cluster.assert_empty()


def test_a_job_waits_in_a_queue_until_it_is_admitted(repo, cluster, lab):
    def as_kueue_does(job):
        queued = "kueue.x-k8s.io/queue-name" in job["metadata"]["labels"]
        return [{"op": "add", "path": "/spec/suspend", "value": queued}]

    write_job(repo, cluster, run="true", pod={"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "ci"}}})
    with webhook(cluster, "jobs", as_kueue_does):
        run = repo.start("run")
        run.wait_for_line("the Job is suspended")
    (job,) = cluster.kubectl.get("jobs")
    cluster.kubectl("patch", "job", job["metadata"]["name"], "-p", '{"spec": {"suspend": false}}')

    run.wait(0)
    cluster.assert_empty()


def test_a_kept_job_can_be_entered_and_outlasts_cleanup(repo, cluster):
    write_job(repo, cluster, setup="export GREETING=hello", run='touch "left-by-$RANK"; exit "$RANK"', keep="10m")
    repo.env["MUSTER_RUN"] = "kept"

    repo.muster("run", code=1)

    result = repo.result()
    assert (*outcome(result), result["culprit_rank"], result["cleanup"]) == ("failed", "exit-code", 1, "kept")
    pod = running_pods(cluster)[1]
    listing = repo.muster("pool", "list").stdout
    assert pod["spec"]["nodeName"] in listing
    assert pod["status"]["hostIP"] in listing
    repo.muster("pool", "delete")
    repo.muster("sweep")
    entered = repo.muster("job", "shell", "1", "--", "sh", "-c", "echo $GREETING left-by-*; cat; exit 7", code=7)
    assert entered.stdout == "hello left-by-1\n"

    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = subprocess.Popen([MUSTER, "job", "shell", "0"], cwd=repo.root, env=os.environ | repo.env, **streams)
    os.set_blocking(keyboard, False)
    wait_for(lambda: _read(keyboard).rstrip().endswith((b"#", b"$")), "a prompt")
    os.write(keyboard, b"test -t 0 && test -e left-by-0 && exit 5\r")
    assert wait_for(lambda: (_read(keyboard), shell.poll())[1], "the shell's end") == 5
    os.close(keyboard)
    os.close(terminal)

    repo.muster("pool", "delete", "--force")
    cluster.assert_empty()


def _read(descriptor):
    try:
        return os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return b""
