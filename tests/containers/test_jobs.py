"""Jobs whose nodes are containers of a real Docker and a real podman."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.containers.conftest import on_docker, on_podman, write_config
from tests.pipelines.registry import BASE, CREDENTIALS, PASSWORD
from tests.support.drivers import driver
from tests.support.engines import USER_ID
from tests.support.lab import images
from tests.support.repo import MUSTER, Repo
from tests.support.tools import OFFLINE

DESCRIBE = """
    import json, os, socket
    rank, hosts = int(os.environ["RANK"]), os.environ["MUSTER_HOSTS"].split(",")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((hosts[1 - rank], 9))
        address = probe.getsockname()[0]
    open(f"{os.environ['MUSTER_SHARED']}/{rank}", "w").close()
    while len(os.listdir(os.environ["MUSTER_SHARED"])) < 2:
        pass
    shm = os.statvfs("/dev/shm")
    print("node", json.dumps({
        "name": socket.gethostname(),
        "address": address,
        "resolved": socket.gethostbyname(socket.gethostname()),
        "peer": socket.gethostbyaddr(hosts[1 - rank])[0],
        "shm": shm.f_blocks * shm.f_frsize,
        "env": sorted(os.environ),
        "data": open("/data/file").read(),
        "writable": os.access("/data", os.W_OK),
    }))
"""


def test_each_node_is_a_machine_of_its_own(box, tmp_path):
    (tmp_path / "a, b:c/part").mkdir(parents=True)
    (tmp_path / "a, b:c/part/file").write_text("mounted")
    mounts = {
        "/data": {"host-path": str(tmp_path / "a, b:c"), "sub-path": "part", "read-only": True},
        "/models": {"claim": "models"},
    }
    job = {"run": "python describe.py", "shared": True, "mounts": mounts, "coverage": {"source": ["describe.py"]}}
    write_config(box.repo, job, node_type={"container-args": ["-e", "FROM_ARGS=1"]}).write({"describe.py": DESCRIBE})
    run = box.repo.muster("run", env={"OF_THE_RUNNER": "1", "ftp_proxy": "http://user:password@proxy.invalid"})

    nodes = sorted(map(json.loads, re.findall(r"\] node (.*)", run.stdout)), key=lambda node: node["name"])
    assert len({node["name"] for node in nodes}) == len({node["address"] for node in nodes}) == 2
    for node, peer in zip(nodes, reversed(nodes), strict=True):
        assert node["resolved"] == node["address"] and node["peer"] == peer["name"]
        assert node["shm"] > 1 << 30
        assert "FROM_ARGS" in node["env"] and not {"OF_THE_RUNNER", "ftp_proxy", "DOCKER_HOST"} & set(node["env"])
        assert (node["data"], node["writable"]) == ("mounted", False)
    result = box.repo.result()
    assert result["checks"]["code"]["state"] == "proven"
    assert "nothing is mounted at /models: on this machine only `host-path` can be" in result["notes"]
    (digest,) = result["image_digests"]
    assert digest in box.call("image", "inspect", images.PYTHON)
    assert 'filename="describe.py"' in box.repo.read("muster-results/coverage.xml")
    box.assert_nothing_left()


@on_podman
def test_the_ddp_example_is_rehearsed_in_its_image(box):
    box.engines.add_image("podman", "pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime", like=images.TORCH)
    box.repo.copy_example("ddp")
    box.repo.muster("run", "--local", "--container", "--only=optimizer=SGD", "--only=dtype=float32")
    result = box.repo.result()
    assert {name: result["checks"][name]["state"] for name in ("tests", "world", "code")} == dict.fromkeys(
        ("tests", "world", "code"), "proven"
    )
    assert result["rehearse"].endswith("--local --container")
    assert "trainer/__init__.py" in box.repo.read("muster-results/coverage.xml")
    box.assert_nothing_left()


@on_docker
def test_mpi_spans_the_containers(box):
    program = """
        import socket
        from mpi4py import MPI
        print("hosts:", len(set(MPI.COMM_WORLD.allgather(socket.gethostname()))), "of", MPI.COMM_WORLD.size)
    """
    job = {"image": images.TORCH, "launcher": "mpi", "processes": 2, "run": "python hosts.py"}
    run = write_config(box.repo, job).write({"hosts.py": program}).muster("run")
    assert run.stdout.count("hosts: 2 of 4") == 4
    assert box.repo.result()["checks"]["world"]["state"] == "proven"


@pytest.fixture
def users_repo():
    """A repository outside pytest's folder, which only root can enter."""
    with tempfile.TemporaryDirectory(prefix="muster-user-") as folder:
        repo = Repo(Path(folder))
        yield repo
        repo.close()


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [("docker", []), ("podman", []), ("docker", ["--user=0"])],
    ids=["docker", "rootless", "root"],
)
def test_an_ordinary_user_can_install_and_owns_what_comes_back(users_repo, engines, engine, arguments):
    script = "mkdir -p made/deep; echo 1 >made/deep/file; stat -c 'owner %u' made; pygmentize -V"
    job = {"nodes": 1, "setup": "pip install pygments", "run": script, "env": OFFLINE, "outputs": ["made"]}
    write_config(users_repo, job, engine, {"container-args": arguments})
    for path in [users_repo.root.parent, *users_repo.root.parent.rglob("*")]:
        os.chown(path, USER_ID, USER_ID)
    identity = f"{USER_ID}{len(arguments)}"
    run = users_repo.spawn(*engines.as_user(engine), MUSTER, "run", env={"GITHUB_REPOSITORY_ID": identity}).wait()

    # In rootless podman, the container's root is the user.
    assert f"owner {USER_ID if engine == 'docker' and not arguments else 0}" in run.stdout
    assert "Pygments version" in run.stdout
    assert [path.stat().st_uid for path in users_repo.cell_folder().rglob("file")] == [USER_ID]
    assert list(users_repo.temp.glob("muster-*/local/*")) == []
    assert engines.things(engine, f"muster-repo={identity}", as_user=True) == []


@pytest.mark.parametrize(
    ("box", "image", "reason", "words"),
    [
        ("podman", images.NO_PYTHON, "image-unfit", "has no Python 3.9 or later"),
        ("docker", images.NO_SHELL, "image-unfit", "has no `sh`"),
        ("podman", images.NO_SHELL, "image-unfit", "has no `sh`"),
        ("docker", "127.0.0.1:1/absent:1", "image-pull", "cannot pull 127.0.0.1:1/absent:1"),
    ],
    ids=["python", "docker-sh", "podman-sh", "pull"],
    indirect=["box"],
)
def test_an_image_that_will_not_do(box, image, reason, words):
    run = write_config(box.repo, {"image": image, "run": "true"}).muster("run", code=3)
    assert box.repo.result()["reason"] == reason
    assert words in run.output
    assert (f"pulling {image}" in run.output) == (reason == "image-pull")
    box.assert_nothing_left()


@on_docker
def test_a_copy_of_latest_is_used_with_a_note_where_it_cannot_be_pulled(box):
    box.call("tag", images.PYTHON, "127.0.0.1:1/built-here")
    write_config(box.repo, {"image": "127.0.0.1:1/built-here", "nodes": 1, "run": "true"}).muster("run")
    assert "could not be pulled, so the job ran in this machine's copy of it" in "".join(box.repo.result()["notes"])


@on_docker
def test_gpus_that_the_engine_cannot_hand_over(box, nvidia_smi):
    write_config(box.repo, {"run": "true"}, node_type={"gpus": 1})
    run = box.repo.muster("run", env=nvidia_smi(2, box.repo.env["PATH"]), code=3)
    assert re.search("did not start: .*could not select device driver.*Install the NVIDIA", run.output)
    box.assert_nothing_left()


@on_docker
def test_the_engine_is_asked_which_gpus_are_in_use(box, nvidia_smi):
    name = f"muster-{box.id}"
    labels = [f"--label=muster-job={name}", "--label=muster.gpus=0,2"]
    box.call("run", "--detach", "--network=none", *labels, f"--name={name}-0", "lab.test/pause:1")
    write_config(box.repo, {"run": "true", "nodes": 1}, node_type={"gpus": 2})
    box.repo.muster("run", env=nvidia_smi(3, box.repo.env["PATH"]), code=3)  # since there is no toolkit
    box.call("rm", "--force", f"{name}-0")
    assert "the job shares GPU 0 with another job" in box.repo.result()["notes"][0]


def test_a_misspelt_option_is_bad_input(box):
    run = write_config(box.repo, {"run": "true"}, node_type={"container-args": ["--ulimt", "x"]}).muster("run", code=2)
    assert re.search(r"node-types.box: `container-args`: \w+ says: .*unknown flag: --ulimt", run.output)


@on_docker
def test_a_user_who_cannot_use_the_nodes_folder_is_no_fault_of_the_infrastructure(box):
    write_config(box.repo, {"run": "true", "infra-retries": 1}, node_type={"container-args": ["--user=1000"]})
    assert "Traceback" not in box.repo.muster("run", code=1).output
    result = box.repo.result()
    assert (result["reason"], result["earlier_tries"]) == ("container-args", [])
    assert "`--user=1000` in `container-args`" in result["message"] and "--local" not in result["rehearse"]
    box.assert_nothing_left()


@on_podman
def test_a_rehearsal_only_warns_of_missing_gpus(box):
    write_config(box.repo, {"run": "true", "env": driver(1)}, node_type={"gpus": 4})
    run = box.repo.muster("run", "--local", "--container")
    assert "this rehearsal differs from the cell: node 0 has 1 of 4 GPU(s)" in run.output


def test_a_built_image_is_pulled_with_a_login_that_stays_nowhere(box, registry, tmp_path):
    dockerfile = f"FROM {BASE}\nENV BUILT_FOR={box.engine}\n"
    built = {"registry": f"{registry.host}/{box.engine}", "credentials": CREDENTIALS, "build": {"app": {}}}
    job = {"image": "${{ muster.images.app }}", "nodes": 1, "run": "echo built for $BUILT_FOR"}
    write_config(box.repo, job, images=built).write({"Dockerfile": dockerfile})
    # Keeps each command line, and passes it on to the real engine.
    real = shutil.which(box.engine, path=box.repo.env["PATH"])
    spy = tmp_path / "bin" / box.engine
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/commands.txt\nexec {real} "$@"\n')
    spy.chmod(0o755)
    (tmp_path / "home").mkdir()
    env = registry.env | {"PATH": f"{spy.parent}:{registry.path}", "HOME": tmp_path / "home"}
    with box.engines.reaching(registry):
        run = box.repo.muster("run", env=env)

    assert f"built for {box.engine}" in run.stdout
    assert f"pulling {registry.host}/{box.engine}/app@sha256:" in run.output
    assert box.repo.result()["image_digests"][0].startswith(f"{registry.host}/{box.engine}/app@sha256:")
    commands = (tmp_path / "commands.txt").read_text()
    assert "pull --quiet -- " in commands and PASSWORD not in commands
    assert not [path for path in tmp_path.rglob("*.json") if "auths" in path.read_text()]
    box.assert_nothing_left()


@on_podman
def test_the_pytest_fixtures_start_containers(box):
    test = f"""
        def test_two_nodes(muster):
            job = muster.pool(nodes=2).start(image="{images.PYTHON}", launcher="plain", run="echo in $container")
            result = job.wait()
            assert result.verdict == "passed" and "in podman" in result.log(1)
    """
    write_config(box.repo, {"run": "true"}).write({"test_it.py": test})
    pytest_command = [sys.executable, "-m", "pytest", "-p", "muster.testing.plugin", "--muster-node-type=box"]
    assert "1 passed" in box.repo.spawn(*pytest_command).wait().stdout
    box.assert_nothing_left()


@on_docker
def test_doctor_asks_the_engine_and_counts_gpus(box, nvidia_smi):
    write_config(box.repo, {"run": "true"}, node_type={"gpus": 4}, clusters={"far": {"provider": "kubernetes"}})
    said = box.repo.muster("doctor", env=nvidia_smi(8, box.repo.env["PATH"]), code=3).stdout
    assert "ok      node type box: engine: docker\n" in said
    assert "ok      node type box: GPUs: this machine has 8: enough for 2 node(s)\n" in said
    assert "FAILED  node type box: NVIDIA Container Toolkit" in said
