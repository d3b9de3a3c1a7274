"""What needs no engine: refusals, the shares of the GPUs, and the command lines that hand them over."""

import os
import subprocess
from dataclasses import replace

import pytest
import yaml

from muster.agent.containers.arguments import refusals, refusals_on_this_machine
from muster.agent.containers.docker import Docker, Podman
from muster.agent.containers.engine import Container, fault_of_early_end
from muster.agent.containers.gpus import AMD, NVIDIA, Gpu, visible_gpus
from muster.platforms.local.containers.layout import share_out
from muster.platforms.local.containers.sharing import news_of_sharing
from tests.containers.conftest import write_config
from tests.support.drivers import driver
from tests.support.tools import REPOSITORY, tool

JOB = {"run": "true"}
CONTAINER = Container("job-0", "image", "/folder")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-v /var/run/docker.sock:/var/run/docker.sock", "engine's socket"),
        ("-v/run:/host-run:ro", "engine's socket"),
        ("--volume=/:/host", "engine's socket"),
        ("--volume=/usr/../run:/host", "engine's socket"),
        ("--mount type=bind,src=/run/user/7/podman/podman.sock,dst=/s", "engine's socket"),
        ("--volumes-from runner", "engine's socket"),
        ("--use-api-socket", "engine's socket"),
        ("-v /data:/muster/work", "node's own folder"),
        ("--network host", "gives each node its network"),
        ("--pid=host", "processes of its own"),
        ("-d", "muster sets it"),
        ("--env-host", "runner's secrets"),
        ("-l muster-repo=1", "by such labels"),
        ("--gpus all", "share of the GPUs"),
        ("--device=/dev/dri", "share of the GPUs"),
        ("-e NVIDIA_VISIBLE_DEVICES=all", "share of the GPUs"),
        ("--privileged true", "`true` is no option"),
        ("--init ubuntu", "`ubuntu` is no option"),
        ("--shm-size", "`--shm-size` needs a value"),
        ("-v --init", "`--volume` needs a value"),
        ("--help", "start no container"),
        ("-e HF_TOKEN", "under the job's `secrets`"),
        ("--env=HF_*", "under the job's `secrets`"),
        ("-v ./data:/data", "absolute path"),
        ("-v /data:/muster/home/.cache", "such as HF_HOME"),
        ("-e A= --privileged=true --ipc host -v cache:/cache", ""),
        ("--ipc=host ubuntu", "`ubuntu` is no option"),
        ("-v /data:/data --ulimit memlock=-1 --pids-limit -1 --device /dev/infiniband --privileged -u 0", ""),
    ],
)
def test_container_args(arguments, words):
    found = list(refusals(arguments.split(), shares_gpus=True))
    assert len(found) == bool(words) and words in "".join(found)


def test_what_container_args_need_of_the_machine(tmp_path):
    (tmp_path / "env").write_text("# a comment\nA=1\nHF_TOKEN\n")
    arguments = ["-v", f"{tmp_path}:/a", "-v", "/scratch", "-v", f"{tmp_path}/no:/b", f"--env-file={tmp_path}/env"]
    missing, bare = refusals_on_this_machine(arguments)
    assert f"has no {tmp_path}/no" in missing and "`HF_TOKEN`" in bare


def test_a_link_to_the_socket_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/engine/api")
    (tmp_path / "link").symlink_to("engine")
    assert "engine's socket" in next(refusals(["-v", f"{tmp_path}/link:/x"], shares_gpus=False))


@pytest.mark.parametrize(
    ("job", "container", "keys", "command", "words"),
    [
        (JOB, True, {"container-args": ["--shm-size 1g"]}, "plan", "has to be two items"),
        (JOB | {"image": None}, False, {}, "run --local --container", "needs an `image` to run with --container"),
        (JOB, True, {}, "run --container", "--container goes with --local"),
        (JOB | {"mounts": {"/s": {"host-path": "/var/run"}}}, True, {}, "run", "engine's socket"),
        (JOB | {"mounts": {"/d": {"host-path": "/no/such"}}}, True, {}, "run", "this machine has no /no/such"),
    ],
)
def test_bad_input(repo, job, container, keys, command, words):
    assert words in write_config(repo, job, container, keys).muster(*command.split(), code=2).output


def test_a_manifest_is_not_rehearsed_in_containers(repo):
    pod = {"containers": [{"name": "main", "image": "python", "command": ["true"]}], "restartPolicy": "Never"}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"template": {"spec": pod}}}
    repo.write({"job.yml": job, "muster.yml": {"suites": {"s": {"matrix": {"job": ["job.yml"]}}}}})
    assert "a Job runs in containers only on Kubernetes" in repo.muster("plan", "--local", "--container", code=2).output


def test_too_few_gpus_are_refused_before_anything_starts(repo, nvidia_smi):
    env = nvidia_smi(8) | {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    said = write_config(repo, JOB, node_type={"gpus": 2}).muster("run", env=env, code=3).output
    assert "2 node(s) of type box need 4 GPU(s), and this machine has 3, with CUDA_VISIBLE_DEVICES='0,1,2'" in said
    assert repo.result()["reason"] == "no-devices"


def test_only_a_job_with_containers_asks_an_engine(repo, tmp_path):
    broken = f"#!/bin/sh\ntouch {tmp_path}/asked; echo 'the daemon is down' >&2; exit 1\n"
    repo.write({"bin/docker": broken, "bin/podman": broken})
    repo.env["PATH"] = f"{repo.root}/bin:{os.environ['PATH']}"
    write_config(repo, JOB).muster("run", "--local")
    assert not (tmp_path / "asked").exists()
    assert (
        "containers need an engine, but docker does not answer: the daemon is down" in repo.muster("run", code=3).output
    )
    for command in (["pool", "delete", "--run=7"], ["sweep"]):
        assert "containers may be left, since docker does not answer" in repo.muster(*command, code=3).output
    assert "may be left" not in write_config(repo, JOB, False).muster("sweep").output


def test_render_shows_each_command_without_secrets(repo):
    write_config(repo, JOB | {"secrets": ["TOKEN"]}, "podman", {"gpus": 2, "container-args": ["--ipc=host"]})
    shown = repo.muster("render", env={"TOKEN": "a-secret-value"}).stdout
    _, network, _, second = yaml.safe_load_all(shown)
    assert "a-secret-value" not in shown and network["labels"]["muster-job"] == network["name"]
    assert second["command"][:2] == ["podman", "run"]
    assert {"--device=nvidia.com/gpu=GPU_2", "--device=nvidia.com/gpu=GPU_3", "--ipc=host"} < set(second["command"])
    assert "--shm-size" not in shown  # podman refuses it beside --ipc


@pytest.mark.parametrize(
    ("env", "devices"),
    [
        ({}, "0 1 2 3"),
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, "3 1"),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,2"}, "0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ""),
        ({"CUDA_VISIBLE_DEVICES": "GPU-2a,MIG-x"}, "2 MIG-x"),
        ({"NVIDIA_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "1"}, "3"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, "0 1 2 3"),
        ({"NVIDIA_VISIBLE_DEVICES": "none"}, ""),
    ],
)
def test_the_runners_choice_of_nvidia_gpus(nvidia_smi, tmp_path, env, devices):
    assert [gpu.device for gpu in visible_gpus(nvidia_smi(4) | env, tmp_path)] == devices.split()


@pytest.mark.parametrize(
    ("env", "minors"),
    [
        ({}, [136, 137, 138, 139]),
        ({"ROCR_VISIBLE_DEVICES": "2,3", "HIP_VISIBLE_DEVICES": "1"}, [139]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [137]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000000a"}, [138]),
    ],
)
def test_the_runners_choice_of_amd_gpus(tmp_path, env, minors):
    for node in (0, 8, 9, 10, 11):
        (tmp_path / str(node)).mkdir()
        (tmp_path / f"{node}/properties").write_text(f"drm_render_minor {node and 128 + node}\nunique_id {node}\n")
    gpus = visible_gpus({"PATH": str(tmp_path)} | env, tmp_path)
    assert [gpu.device for gpu in gpus] == [f"/dev/dri/renderD{minor}" for minor in minors]


@pytest.mark.parametrize(
    ("present", "each", "in_use", "shares"),
    [
        (8, 4, "", ["0123", "4567"]),
        (8, 2, "0123", ["45", "67"]),
        (8, 0, "", ["", ""]),
        (3, 4, "", ["0", "1"]),
        (1, 4, "", ["0", "0"]),
        (0, 4, "", ["", ""]),
    ],
)
def test_shares_of_two_nodes(present, each, in_use, shares):
    gpus = [Gpu(NVIDIA, str(number)) for number in range(present)]
    assert ["".join(gpu.device for gpu in share) for share in share_out(gpus, 2, each, list(in_use))] == shares


@pytest.mark.parametrize(
    ("shares", "arguments", "in_use", "news"),
    [
        ("0 1", [], "2", []),
        ("0 1", [], "1", ["shares GPU 1 with another job"]),
        ("0 0", [], "", ["fewer than one for each"]),
        ("0", ["--privileged"], "", ["all of the machine's GPUs"]),
    ],
)
def test_sharing_is_said(shares, arguments, in_use, news):
    containers = [replace(CONTAINER, gpus=[Gpu(NVIDIA, each)], arguments=arguments) for each in shares.split()]
    for event, words in zip(news_of_sharing(containers, list(in_use)), news, strict=True):
        assert words in event.message


def test_without_containers_shared_gpus_and_an_unused_image_are_said(repo):
    job = {
        "run": "python -c 1",
        "env": driver(2),
        "coverage": False,
        "launcher": "plain",
        "nodes": 2,
        "image": "unused:1",
    }
    matrix = {"node-type": ["box"]}
    box = {"cluster": "local", "runs-on": "gpu", "gpus": 1}
    repo.write({"muster.yml": {"node-types": {"box": box}, "suites": {"s": {"matrix": matrix, "defaults": job}}}})
    repo.muster("run")

    of_image, of_gpus = repo.result()["notes"]
    assert "the image unused:1 was not used" in of_image
    assert "see the same GPUs. To give each its own, add `container: true`" in of_gpus


def test_the_engines_need_only_the_agent_and_python_3_9():
    script = """import sys; sys.path.insert(0, sys.argv[1])
from agent.containers import docker, engine
print(*docker.Podman().run_command(engine.Container("name", "image", "/folder"))[:2])"""
    command = [tool("python3.9"), "-I", "-S", "-B", "-c", script, REPOSITORY / "generator/muster"]
    assert subprocess.check_output(command, text=True) == "podman run\n"


NVIDIAS = [Gpu(NVIDIA, "4", "GPU-a"), Gpu(NVIDIA, "5", "GPU-b")]
AMDS = [Gpu(AMD, "/dev/dri/renderD999")]
NO_NVIDIA = "--env=NVIDIA_VISIBLE_DEVICES=void"


@pytest.mark.parametrize(
    ("engine", "gpus", "options"),
    [
        (Docker(), NVIDIAS, ['--gpus="device=GPU-a,GPU-b"']),
        (Podman(), NVIDIAS, ["--device=nvidia.com/gpu=4", "--device=nvidia.com/gpu=5"]),
        (Docker(), AMDS, ["--device=/dev/kfd", "--device=/dev/dri/renderD999", NO_NVIDIA]),
        (
            Podman(rootless=True),
            AMDS,
            ["--device=/dev/kfd", "--device=/dev/dri/renderD999", "--group-add=keep-groups", NO_NVIDIA],
        ),
        (Docker(), [], [NO_NVIDIA]),
    ],
)
def test_the_options_that_hand_over_gpus(engine, gpus, options):
    command = engine.run_command(replace(CONTAINER, gpus=gpus))
    assert [word for word in command if word.startswith(("--gpus", "--device", "--group-add=k", "--env"))] == options
    assert "--network=host" in command


@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ('docker: error during connect: Post "http://docker.sock/v1.41/containers/0e24/start": EOF.', "node-lost"),
        ("docker: Cannot connect to the Docker daemon at unix:///run/docker.sock.", "node-lost"),
        ("docker: Error response from daemon: could not select device driver", "provider"),
    ],
)
def test_a_container_that_did_not_start_is_worth_another_try_only_if_the_engine_went_away(said, reason):
    assert fault_of_early_end(0, "image", 125, said).reason == reason


CANCELED = 'time="2026-01-01T00:00:00Z" level=error msg="error waiting for container: context canceled"'


@pytest.mark.parametrize(
    ("arguments", "code", "said", "reason", "words"),
    [
        ("--user=nosuch", 125, f"unable to find user nosuch: none.\n{CANCELED}", "container-args", "nosuch: none. Cor"),
        ("--init", 125, f"could not select device driver.\n{CANCELED}", "provider", "device driver. Install the"),
        ("--init", 125, "no space left on device", "provider", "may be in the node type's `container-args`"),
        ("--device=/dev/ib", 125, 'adding custom device "/dev/ib": no such file', "container-args", "/dev/ib"),
        ("-u 1000", 1, "PermissionError: [Errno 13] Permission denied: '/muster/home'", "container-args", "user=1000"),
    ],
)
def test_the_cause_of_a_container_that_did_not_start(arguments, code, said, reason, words):
    fault = fault_of_early_end(0, "image", code, said, arguments=arguments.split())
    assert fault.reason == reason and words in fault.message
