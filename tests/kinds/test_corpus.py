"""Public job files: each renders, or is refused for the reason that is true of it."""

import json
import re

import pytest
import yaml

from muster.core.errors import BadInput
from tests.kinds.offline import SELECTOR, cell_of, of_kind, pod_specs, rendered
from tests.support.tools import CORPUS

pytestmark = pytest.mark.corpus

FILES = sorted(each.relative_to(CORPUS / "jobs").as_posix() for each in CORPUS.glob("jobs/*/*"))
REFUSED = {
    "azureml-compute/instancetype": "an instance type",
    "azureml-compute/": "describes compute",
    "azureml/pipeline": "pipeline job",
    "azureml/sweep": "sweep job",
    "batchai/cluster": "cluster.json of Batch AI",
    "batchai/": "job.json of Batch AI",
    "eksctl/": "an eksctl file",
    "elasticjob/etcd-companion": "list this file under `with`",
    "katib/trial-configmap-source": "in a ConfigMap",
    "trainjob/runtime": "a runtime of Kubeflow Trainer",
}
LIGHTNING = {
    "{SHA}": "${{ muster.sha }}",
    "{PYTHON_VERSION}": "3.7",
    "{PYTHON_VERSION_DASH}": "3-7",
    "{PYTORCH_VERSION}": "1.6",
    "{PYTORCH_VERSION_DASH}": "1-6",
    "{NUM_GPUS}": "1",
    "{TCP_ADDRESS}": "etcd-service:2379",
}
# {file: (what its refusal names, the keys that supply it)}
INCOMPLETE = {
    "azureml/command-mpi-horovod.yaml": ("Give `image`", {"image": "app:1"}),
    "azureml/command-pytorch.yaml": ("inputs.cifar", {"image": "app:1", "set": {"inputs.cifar": "/data"}}),
    "azureml/command-tensorflow.yaml": ("Give `image`", {"image": "app:1"}),
    "elasticjob/lightning-multi-nodes-gpu.yaml": ("{SHA}", {"replace": LIGHTNING, "with": "etcd.yml"}),
    "job/indexed-jax.yaml": ("<<PROJECT>>", {"replace": {"<<PROJECT>>": "p"}}),
}
NODES = {"jobset/depends-on": 6, "katib/pytorchjob-mnist": 6, "mpijob/v2beta1-pi": 2, "rayjob/pytorch-mnist": 3}


def refusal_of(file):
    return next((words for start, words in REFUSED.items() if file.startswith(start)), None)


def corpus_cell(folder, file, defaults=None):
    files = {"src/train.py": "", "etcd.yml": (CORPUS / "jobs/elasticjob/etcd-companion.yaml").read_text()}
    return cell_of(folder, (CORPUS / "jobs" / file).read_text(), defaults, files)


def rendered_file(folder, file):
    return rendered(corpus_cell(folder, file, INCOMPLETE.get(file, ("", {}))[1]))


@pytest.mark.parametrize("file", FILES or ["no corpus"])
def test_it_renders_pinned_or_is_refused_for_its_reason(tmp_path, file):
    words, cure = INCOMPLETE.get(file, (refusal_of(file), None))
    if words:
        with pytest.raises(BadInput, match=re.escape(words)):
            corpus_cell(tmp_path, file)
    if refusal_of(file):
        return
    cell = corpus_cell(tmp_path, file, cure)
    assert cell.job.nodes.max == NODES.get(file.removesuffix(".yaml"), cell.job.nodes.max)
    if file.startswith("azureml/"):
        assert (cell.job.nodes.max, cell.job.workload.launcher) == (2, "mpi" if "mpi" in file else "plain")
        return
    documents = rendered(cell)
    assert json.dumps(SELECTOR)[1:-1] in json.dumps(documents)
    assert all(SELECTOR.items() <= each["nodeSelector"].items() for each in pod_specs(documents))
    assert all(len(each["metadata"]["name"]) <= 40 for each in of_kind(documents, "Experiment"))


def test_lightnings_script_finds_the_etcd_of_its_own_run(tmp_path):
    documents = rendered_file(tmp_path, "elasticjob/lightning-multi-nodes-gpu.yaml")

    etcd, (pod,) = of_kind(documents, "Service")[0], pod_specs(of_kind(documents, "Job"))
    assert pod["containers"][0]["command"][2].count(f"--rdzv_endpoint={etcd['metadata']['name']}:2379 ") == 2
    assert of_kind(documents, "Pod")[0]["spec"]["containers"][0]["command"][:3] == [
        "/usr/local/bin/etcd",
        "--data-dir",
        "/var/lib/etcd",
    ]


def test_the_api_server_accepts_all_of_them_in_a_strict_dry_run(tmp_path, cluster):
    """The operators' own definitions are too large to keep, so their pod templates are sent as Jobs."""
    sent = []
    for file in (each for each in FILES if not refusal_of(each) and not each.startswith("azureml/")):
        for document in rendered_file(tmp_path, file):
            document["metadata"]["namespace"] = cluster.namespace
            as_jobs = [
                {
                    **document,
                    "apiVersion": "batch/v1",
                    "kind": "Job",
                    "spec": {"template": {"spec": spec | {"restartPolicy": "Never"}}},
                }
                for spec in pod_specs(document)
            ]
            sent += [document] if document["apiVersion"] in ("v1", "batch/v1") else as_jobs

    answer = cluster.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", "-", input=yaml.safe_dump_all(sent)
    )

    assert answer.count("created (server dry run)") == len(sent) > 60
