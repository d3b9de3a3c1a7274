"""What muster asks of apptainer and pyxis, and which engine it chooses. tests/hosts/test_containers.py runs them."""

import pytest
import yaml

from muster.agent.containers.apptainer import Apptainer
from muster.agent.containers.engine import Container, EngineError
from muster.agent.containers.gpus import AMD, Gpu
from muster.agent.containers.pyxis import Pyxis, enroot_uri
from muster.agent.reasons import Reason

DIGEST = "sha256:" + "ab" * 32
SSH, SLURM = {"provider": "ssh"}, {"provider": "slurm"}


@pytest.fixture
def node(tmp_path, monkeypatch, nvidia_smi):
    """A node with two GPUs, of which Slurm has given this job one. Its engines only say that they are there."""
    monkeypatch.setenv("PATH", nvidia_smi(2, f"{tmp_path}:/usr/bin")["PATH"])
    for name, value in {"CUDA_VISIBLE_DEVICES": "1", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n3"}.items():
        monkeypatch.setenv(name, value)
    for name in ("singularity", "srun"):
        (tmp_path / name).write_text("#!/bin/sh\necho --container-image\n")
        (tmp_path / name).chmod(0o755)
    return tmp_path, tmp_path / "tmp"


@pytest.mark.parametrize(
    ("image", "uri"),
    [
        ("python:3.12", "registry-1.docker.io#library/python:3.12"),
        ("lmsysorg/sglang", "registry-1.docker.io#lmsysorg/sglang"),
        ("nvcr.io/nvidia/pytorch:25.06-py3", "nvcr.io#nvidia/pytorch:25.06-py3"),
        ("docker://nvcr.io#nvidia/pytorch:25.06-py3", "nvcr.io#nvidia/pytorch:25.06-py3"),
        (f"registry.test:5000/app:1@{DIGEST}", f"registry.test:5000#app:{DIGEST}"),
    ],
)
def test_enroots_form_of_an_image(image, uri):
    assert enroot_uri(image) == f"docker://{uri}"


def test_apptainer_is_asked_for_the_driver_of_the_nodes_gpus(node):
    engine = Apptainer(*node)

    def options(gpus):
        return {"singularity", "--nv", "--rocm"} & set(engine.run_command(Container("c", "/i.sif", "/job", gpus=gpus)))

    assert options(engine.gpus()) == {"singularity", "--nv"}
    assert options([Gpu(AMD, "/dev/dri/renderD128")]) == {"singularity", "--rocm"}
    assert options([]) == {"singularity"}


def test_pyxis_gets_the_driver_and_one_list_of_mounts(node):
    engine = Pyxis(*node)
    arguments = ["--container-mounts", "/data:/data", "--container-writable"]

    command = engine.run_command(Container("c", "/i.sqsh", "/job", gpus=engine.gpus(), arguments=arguments))

    assert {"NVIDIA_VISIBLE_DEVICES=all", "--jobid=7", "--nodelist=n3", "--container-writable"} <= set(command)
    assert "--container-readonly" not in command
    mounts = [each for each in command if each.startswith("--container-mounts")]
    assert mounts == [f"--container-mounts={node[1]}:/tmp,/job:/muster,/job:/job,/data:/data"]
    assert "NVIDIA_VISIBLE_DEVICES=void" in engine.run_command(Container("c", "/i.sqsh", "/job"))


@pytest.mark.parametrize("engine", [Apptainer, Pyxis])
def test_a_path_that_the_node_lacks(node, engine):
    with pytest.raises(EngineError, match="/no/image is not on this machine") as raised:
        engine(*node).fetch("/no/image", {}, node[0], print)
    assert raised.value.reason is Reason.IMAGE_PULL


def write(repo, cluster, node_type, image="python"):
    node_type = {"cluster": "c", "container": True, **({"hosts": ["gpu1"]} if cluster is SSH else {}), **node_type}
    suite = {"matrix": {"node-type": ["n"]}, "defaults": {"image": image, "run": "true"}}
    return repo.write(
        {"muster.yml": {"clusters": {"c": cluster}, "node-types": {"n": node_type}, "suites": {"s": suite}}}
    )


@pytest.mark.parametrize(
    ("cluster", "image", "engines"),
    [
        (SSH, "python", ["docker", "podman", "apptainer"]),
        (SSH, "/images/a.sif", ["apptainer"]),
        (SLURM, "python", ["apptainer", "pyxis"]),
        (SLURM, "/images/a.sqsh", ["pyxis"]),
    ],
)
def test_true_means_the_engines_that_can_read_the_image(repo, cluster, image, engines):
    shown = yaml.safe_load_all(write(repo, cluster, {}, image).muster("render").stdout)
    assert [each["engines"] for each in shown if each and each.get("kind") == "Container"] == [engines]


@pytest.mark.parametrize(
    ("cluster", "node_type", "said"),
    [
        (SSH, {"container-args": ["--network=none"]}, "leave out `--network`"),
        (SSH, {"container": "apptainer", "container-args": ["-B", "/a,/run/docker.sock"]}, "engine's socket"),
        (SLURM, {"container-args": ["--containall"]}, "leave out `--containall`"),
        (SLURM, {"container-args": ["--container-name=mine"]}, "leave out `--container-name`"),
        (SLURM, {"container": "pyxis", "container-args": ["--jobid=1"]}, "no option of pyxis"),
        (SLURM, {"container": "docker"}, "apptainer"),
    ],
)
def test_what_plan_refuses(repo, cluster, node_type, said):
    assert said in write(repo, cluster, node_type).muster("plan", code=2).stderr
