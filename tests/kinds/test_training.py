"""Job files that need no operator train for real, on two nodes of a real cluster."""

import re
import xml.etree.ElementTree as ET

import pytest
import yaml

from tests.kinds import documents as d


def elastic_job(image):
    return [d.elastic_job(d.template(image, args=["--nproc_per_node=1", "train.py"]), minReplicas=2, maxReplicas=2)]


def fixed_pytorch_job(image):
    """The master runs the script itself, and the worker through torchrun's variables."""
    master = d.template(image, "pytorch", command=["python", "train.py"])
    worker = d.template(image, "pytorch", command=["sh", "-c"], args=['exec python train.py "$(RANK)"'])
    return [d.pytorch_job(d.replica_specs(Master=(1, master), Worker=(1, worker)))]


def elastic_pytorch_job(image):
    worker = d.template(image, "pytorch", command=[*d.TORCHRUN, "train.py"])
    policy = {"minReplicas": 1, "maxReplicas": 2, "nProcPerNode": 1}
    return [d.pytorch_job(d.replica_specs(Worker=(2, worker)), elasticPolicy=policy)]


def indexed_job_with_service_and_config_map(image):
    script = "RANK=$JOB_COMPLETION_INDEX python train.py"
    pod = d.template(image, command=["sh", "-c", script], envFrom=[{"configMapRef": {"name": "world"}}])
    pod["spec"]["subdomain"] = "peers"
    world = {"MASTER_ADDR": "train-0.peers", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "world"}, "data": world}
    return [d.service("peers", {"job-name": "train"}), config_map, d.batch_job(pod, 2)]


def azure_ml_command_job(image):
    distribution = {"type": "pytorch", "process_count_per_instance": 1}
    job = {"code": ".", "command": "python ${{inputs.script}}", "inputs": {"script": "train.py"}}
    return [job | {"environment": {"image": image}, "distribution": distribution, "resources": {"instance_count": 2}}]


def assert_trained_and_measured(repo, output, file="train.py"):
    ranks = re.findall(r"rank (\d) of 2 on (\S+) learnt 3\.00", output)
    assert sorted(rank for rank, _ in ranks) == ["0", "1"], output
    assert repo.result()["verdict"] == "passed"
    (measured,) = ET.parse(repo.root / "muster-results/coverage.xml").findall(f".//class[@filename='{file}']")
    assert measured.get("line-rate") == "1"


def nodes_used(cluster):
    scheduled = cluster.kubectl.get("events", "--field-selector", "reason=Scheduled")
    return {each["message"].rpartition(" ")[2] for each in scheduled}


@pytest.mark.parametrize(
    "job",
    [
        elastic_job,
        fixed_pytorch_job,
        elastic_pytorch_job,
        indexed_job_with_service_and_config_map,
        azure_ml_command_job,
    ],
)
def test_it_trains_on_two_nodes_with_coverage_from_both(repo, cluster, job):
    suite = {"matrix": {"node-type": ["lab"], "job": ["job.yml"]}, "defaults": {"coverage": True}}
    config = cluster.config() | {"suites": {"s": suite}}
    repo.write({"muster.yml": config, "job.yml": yaml.safe_dump_all(job(cluster.torch_image)), "train.py": d.TRAIN})

    assert_trained_and_measured(repo, repo.muster("run").stdout)

    assert len(nodes_used(cluster)) == 2
    cluster.assert_empty()


@pytest.mark.cluster
def test_a_pytorch_job_rehearses_on_this_machine(repo):
    suite = {"matrix": {"job": ["job.yml"]}, "defaults": {"coverage": True}}
    (job,) = fixed_pytorch_job("unused")
    repo.write({"muster.yml": {"suites": {"s": suite}}, "job.yml": job, "train.py": d.TRAIN})

    run = repo.muster("run", "--local")

    assert_trained_and_measured(repo, run.stdout)
    assert "Ignored: the image" in run.stderr
