"""What `plan` refuses for SSH hosts and Slurm, before anything is asked of them."""

import pytest

SSH, SLURM = {"provider": "ssh"}, {"provider": "slurm", "host": "login.example.org"}
RACK = {"hosts": ["gpu1", "gpu2"]}
MANIFEST = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "j"},
    "spec": {"template": {"spec": {"containers": [{"name": "c", "image": "i", "command": ["true"]}]}}},
}
# {name: (cluster, node type, job, what is said)}
MISTAKES = {
    "option as host": (SSH, {"hosts": ["-oProxyCommand=x"]}, {}, "hosts"),
    "port in host": (SSH, {"hosts": ["gpu1:22"]}, {}, "`port` hold the rest"),
    "user in host": (SLURM | {"host": "ci@login"}, {}, {}, "the cluster's `user`"),
    "line in user": (SSH | {"user": "ci\nProxyCommand x"}, RACK, {}, "user's name"),
    "option as jump": (SSH | {"jump": "gate -oProxyCommand=x"}, RACK, {}, "[USER@]HOST[:PORT]"),
    "command in workdir": (SSH | {"workdir": "/tmp/$(id)"}, RACK, {}, "absolute path"),
    "relative workdir": (SSH | {"workdir": "ci"}, RACK, {}, "absolute path"),
    "option in partition": (SLURM, {"partition": "gpu --requeue"}, {}, "as Slurm spells them"),
    "short option": (SLURM, {"sbatch-args": ["-J x"]}, {}, "long form"),
    "musters own option": (SLURM, {"sbatch-args": ["--req"]}, {}, "sbatch-args"),
    "tasks for nodes": (SLURM, {"sbatch-args": ["--ntasks=1"]}, {}, "would fit the number of nodes to it"),
    "type without gpus": (SLURM, {"gpu-type": "a100"}, {}, "goes with `gpus`"),
    "key without host": ({"provider": "slurm", "key-secret": "K"}, {}, {}, "add the login node as `host`"),
    "no known hosts": (SSH | {"known-hosts": "ci/known_hosts"}, RACK, {}, "ssh-keyscan"),
    "no hosts": (SSH, {}, {}, "needs `hosts`"),
    "too few hosts": (SSH, RACK, {"nodes": 3}, "lists 2 host(s)"),
    "placeholder as host": (SSH, {"hosts": ["gpu-${{ matrix.node-type }}"]}, {}, "cannot hold a placeholder"),
    "machine": (SLURM, {"machine": "big"}, {}, "makes no nodes"),
    "selector": (SLURM, {"selector": {"pool": "gpu"}}, {}, "`selector`"),
    "prepare": (SLURM | {"prepare": [{"run": "true"}]}, {}, {}, "only on Kubernetes"),
    "manifest": (SSH, RACK, MANIFEST, "needs a Kubernetes cluster"),
    "claim": (SLURM, {}, {"mounts": {"/data": {"claim": "data"}}}, "needs Kubernetes"),
    "other path": (SSH, RACK, {"mounts": {"/data": {"host-path": "/mnt/data"}}}, "needs a container"),
}


def write(repo, cluster, node_type, job):
    suites = {"s": {"matrix": {"node-type": ["n"], "job": ["job.yml"]}}}
    config = {"clusters": {"c": cluster}, "node-types": {"n": {"cluster": "c", **node_type}}, "suites": suites}
    return repo.write({"muster.yml": config, "job.yml": job if "kind" in job else {"run": "true", **job}})


@pytest.mark.parametrize("mistake", MISTAKES)
def test_plan_refuses(repo, mistake):
    *config, words = MISTAKES[mistake]

    said = write(repo, *config).muster("plan", code=2).stderr

    assert words in said
    assert "muster.yml:" in said or "job.yml" in said


def test_render_shows_sbatchs_options_without_a_login(repo):
    node_type = {"gpus": 4, "gpu-type": "a100", "account": "ml", "qos": "ci", "exclusive": True}

    shown = write(repo, SLURM, node_type, {"nodes": 2}).muster("render").stdout

    for option in ("--gres=gpu:a100:4", "--account=ml", "--qos=ci", "--exclusive", "--nodes=2-2", "--time-min=32"):
        assert f"- {option}\n" in shown


def test_a_workflow_says_that_its_key_is_missing(repo):
    write(repo, SSH | {"key-secret": "RACK_KEY"}, RACK, {})

    said = repo.muster("run", env={"GITHUB_ACTIONS": "true"}, code=2).output

    assert "cluster c needs the secret RACK_KEY" in said
