"""Names are unique to a run, and what refers to them follows."""

import re

import pytest

from tests.kinds import documents as d
from tests.kinds.offline import cell_of, of_kind, pod_specs, rendered


def unmarked(text):
    """Writes each run's suffix as #."""
    return re.sub(r"-[0-9a-f]{8}\b", "#", text)


def test_hosts_in_text_are_renamed_and_their_namesakes_are_not(tmp_path):
    expected = {
        "--master train-0.peers": "--master train#-0.peers#",
        "train-$i.peers:22 train-${i}.peers $HOSTNAME.peers": "train#-$i.peers#:22 train#-${i}.peers# $HOSTNAME.peers#",
        "http://etcd/v2 etcd:2379 user@etcd": "http://etcd#/v2 etcd#:2379 user@etcd#",
        "etcd.theirs.svc.cluster.local:2379 etcd.theirs": "etcd#.ci.svc.cluster.local:2379 etcd#.ci",
        "--job_name train --sub_domain=peers": "--job_name train# --sub_domain=peers#",
        "until nslookup etcd; do :; done; ping my-store": "until nslookup etcd#; do :; done; ping my-store#",
        "etcd --data-dir /var/lib/etcd": None,
        "python train.py train train/main.py -m train --out train-0.ckpt": None,
        "https://etcd.io/peers quay.io/coreos/etcd:3.5 self.peers my-store/data my-store.yml": None,
        "etcd.elsewhere.svc:2379 pretrain-0": None,
    }
    env = [{"name": "STORE_HOST", "value": "etcd"}, {"name": "BACKEND", "value": "etcd"}]
    job = d.batch_job(d.template(command=["run", "--host", "etcd", "--mode", "etcd"], args=list(expected), env=env))
    job["metadata"]["namespace"] = "theirs"
    documents = rendered(cell_of(tmp_path, [job, *(d.service(name, {}) for name in ("etcd", "peers", "my-store"))]))

    (container,) = pod_specs(documents)[0]["containers"]
    assert list(map(unmarked, container["args"])) == [new or old for old, new in expected.items()]
    assert list(map(unmarked, container["command"])) == ["run", "--host", "etcd#", "--mode", "etcd"]
    assert list(map(unmarked, d.env_of(container).values())) == ["etcd#", "etcd"]
    assert {each["metadata"]["namespace"] for each in documents} == {"ci"}


def test_references_follow_documents_of_their_kind_only(tmp_path):
    pod = d.template(name="shared", envFrom=[{"configMapRef": {"name": "shared"}}, {"secretRef": {"name": "shared"}}])
    pod["metadata"] = {"labels": {"app": "train"}}
    pod["spec"] |= {"subdomain": "peers", "volumes": [{"name": "shared", "configMap": {"name": "shared"}}]}
    config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "shared"}}
    services = [d.service("peers", {"job-name": "train"}), d.service("by-label", {"app": "train"})]

    config_map, peers, by_label, job = rendered(cell_of(tmp_path, [config_map, *services, d.batch_job(pod)]))

    spec, name = job["spec"]["template"]["spec"], config_map["metadata"]["name"]
    assert spec["volumes"] == [{"name": "shared", "configMap": {"name": name}}]
    assert spec["containers"][0]["envFrom"] == [{"configMapRef": {"name": name}}, {"secretRef": {"name": "shared"}}]
    assert spec["subdomain"] == peers["metadata"]["name"]
    assert peers["spec"]["selector"] == {"job-name": job["metadata"]["name"]}
    assert by_label["spec"]["selector"] == {"app": "train", "muster-job": "muster-run-1"}


def test_a_job_sets_own_service_and_pods_are_followed(tmp_path):
    pod = d.template(env=[{"name": "MASTER_ADDR", "value": "pytorch-workers-0-0.pytorch"}], args=["pytorch"])
    jobs = [{"name": "workers", "template": {"spec": {"template": pod}}}]
    (job,) = rendered(
        cell_of(tmp_path, d.manifest("jobset.x-k8s.io/v1alpha2", "JobSet", "pytorch", {"replicatedJobs": jobs}))
    )

    (container,), name = pod_specs(job)[0]["containers"], job["metadata"]["name"]
    assert (d.env_of(container), container["args"]) == ({"MASTER_ADDR": f"{name}-workers-0-0.{name}"}, ["pytorch"])


@pytest.mark.parametrize("name", ["x" * 200, "9.Lives_of_Ünï"])
def test_any_name_becomes_a_legal_one_that_differs_between_runs(tmp_path, name):
    job = d.elastic_job(d.template(), replicas=100)
    job["metadata"]["name"] = name
    cell = cell_of(tmp_path, job)

    first, second = ({each["metadata"]["name"] for each in rendered(cell, run)} for run in ("muster-a", "muster-b"))

    assert len(first) == 101 and not first & second
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", each) for each in first)


def test_names_can_be_kept(tmp_path):
    documents = rendered(cell_of(tmp_path, d.batch_job(d.template()), {"unique-names": False}))

    assert of_kind(documents, "Job")[0]["metadata"]["name"] == "train"
