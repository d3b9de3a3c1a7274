"""Azure ML command jobs, away from Azure ML."""

import json

import pytest

from muster.core.errors import BadInput
from tests.kinds.offline import cell_of

JOB = {"command": "python train.py", "environment": {"image": "app:1"}}
CONDA = {"dependencies": ["python=3.10.4", "pip", {"pip": ["torch==2.8.0"]}]}


def test_inputs_outputs_and_variables_reach_the_command(repo):
    job = {
        "code": "../src",
        "command": "cat ${{inputs.data}} > ${{ outputs.model }}/copy; "
        "echo ${{inputs.rate}} $[[--seed ${{inputs.seed}}]] $MODE ${RANK:-alone} > outputs/said",
        "inputs": {"rate": 0.5, "data": {"type": "uri_file", "path": "my data.txt"}},
        "outputs": {"model": {"type": "uri_folder"}},
        "environment": "azureml:registered@latest",
        "environment_variables": {"MODE": 3},
    }
    config = {"suites": {"s": {"matrix": {"job": ["jobs/a.yml"]}}}}
    repo.write({"muster.yml": config, "jobs/a.yml": job, "jobs/my data.txt": "numbers", "src/train.py": ""})

    repo.muster("run")

    outputs = repo.cell_folder() / "outputs/node-0"
    assert (outputs / "model/copy").read_text() == "numbers"
    assert (outputs / "src/outputs/said").read_text() == "0.5 3 alone\n"


def test_tensorflow_tasks_find_each_other_and_the_server_lasts_until_the_last_worker(repo):
    task = """
        import json, os, socket

        config = json.loads(os.environ["TF_CONFIG"])
        json.dump(config, open("{MUSTER_OUTPUT}/{type}{index}.json".format(**os.environ, **config["task"]), "w"))
        host, port = config["cluster"]["ps"][0].split(":")
        if config["task"]["type"] == "ps":
            server = socket.create_server(("", int(port)))
            while True:
                server.accept()[0].close()
        for _ in range(1 + 300 * config["task"]["index"]):
            while socket.socket().connect_ex((host, int(port))):
                pass
    """
    distribution = {"type": "tensorflow", "worker_count": 2, "parameter_server_count": 1}
    job = JOB | {"distribution": distribution, "resources": {"instance_count": 2}, "limits": {"timeout": 60}}
    repo.write({"muster.yml": {"suites": {"s": {"matrix": {"job": ["a.yml"]}}}}, "a.yml": job, "train.py": task})

    repo.muster("run")

    configs = {each.stem: json.loads(each.read_text()) for each in repo.cell_folder().glob("outputs/*/*.json")}
    cluster = configs["ps0"]["cluster"]
    assert sorted(configs) == ["ps0", "worker0", "worker1"]
    assert all(each["cluster"] == cluster for each in configs.values())
    assert len({*cluster["worker"], *cluster["ps"]}) == 3


def test_the_previews_spellings_mean_the_same(tmp_path):
    job = {
        "code": {"local_path": "src"},
        "command": "python train.py --rate {inputs.rate} --data {inputs.data}",
        "inputs": {"rate": 0.5, "data": {"data": {"local_path": "data"}, "mode": "mount"}},
        "environment": {"docker": {"image": "app:1"}, "conda_file": "file:conda.yml"},
        "compute": {"target": "azureml:gpu", "instance_count": 2},
        "distribution": {"type": "PyTorch", "process_count": 8},
        "limits": {"timeout": 90},
    }
    job = cell_of(tmp_path, job, files={"src/train.py": "", "conda.yml": CONDA}).job

    assert (job.nodes.max, job.workload.processes, job.workload.launcher, job.workload.image) == (
        2,
        4,
        "plain",
        "app:1",
    )
    assert job.workload.roles[0].script.endswith("python train.py --rate 0.5 --data ../data")
    assert (job.settings.python, job.settings.packages, job.settings.timeout) == ("3.10", ("torch==2.8.0",), 90)


@pytest.mark.parametrize(
    ("keys", "words", "cure"),
    [
        (
            {"environment": "azureml:torch@latest"},
            "environment: azureml:torch@latest is known only",
            {"image": "app:1"},
        ),
        ({"environment": {"build": {"path": "docker"}}}, "is built by Azure ML. Give `image`", {"image": "app:1"}),
        (
            {"environment": {"image": "a", "conda_file": {"dependencies": ["mkl"]}}},
            "leaves out mkl",
            {"packages": "mkl"},
        ),
        ({"code": "azureml:code:1"}, "set: {code: FOLDER}", {"set": {"code": "."}}),
        (
            {"command": "ls ${{inputs.data}}", "inputs": {"data": {"path": "azureml:cifar@latest"}}},
            "set: {inputs.data: PATH}",
            {"set": {"inputs.data": "/data"}},
        ),
        ({"command": "ls ${{inputs.data}}"}, "the file does not define it", {"set": {"inputs.data": "."}}),
        ({"distribution": {"type": "ray"}}, "no launcher for `ray`", {"set": {"distribution.type": "pytorch"}}),
        ({"resources": {"instance_count": 0}}, "at least 1", {"set": {"resources.instance_count": 1}}),
    ],
)
def test_what_cannot_be_converted_is_named_with_the_key_that_supplies_it(tmp_path, keys, words, cure):
    with pytest.raises(BadInput) as refusal:
        cell_of(tmp_path, JOB | keys)

    assert words in str(refusal.value)
    assert cell_of(tmp_path, JOB | keys, cure).job.workload.image
