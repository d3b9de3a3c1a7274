"""Nodes and pods that are taken away while the job runs."""

import json

from tests.kube.jobs import CONNECTED, GAP, outcome, release, running_pods, write_job


def start(repo, cluster, **keys):
    repo.write({"connected.py": CONNECTED})
    write_job(repo, cluster, run="python connected.py", **keys)
    run = repo.start("run")
    run.wait_for_line(r"rank \d waits", count=2)
    return run


def test_a_dead_node_is_not_blamed_on_its_victim_and_the_job_is_tried_again(repo, cluster, lab):
    cluster.add_nodes(3)
    run = start(repo, cluster, grace="1s")

    lab.kill_node(running_pods(cluster)[1]["spec"]["nodeName"])

    run.wait_for_line(r"rank \d waits", count=4)
    release(cluster)
    run.wait(0)
    assert "Connection closed by peer" in run.stdout
    assert (repo.result()["earlier_tries"], repo.result()["flaky"]) == (["node-lost"], False)
    cluster.assert_empty()


def test_node_0_dies_in_silence(repo, cluster, lab):
    cluster.add_nodes(2)
    run = start(repo, cluster, infra_retries=0)
    host = running_pods(cluster)[0]["spec"]["nodeName"]

    lab.cut_node(host)

    run.wait(3)
    assert outcome(repo.result()) == ("infrastructure", "node-lost")
    assert host in repo.result()["message"]
    log = (repo.cell_folder() / "logs/rank-0.log").read_text()
    assert log.startswith("rank 0 waits\n")
    assert log.endswith(GAP)
    cluster.assert_empty()


def test_an_eviction_is_tried_again_and_running_out_of_memory_is_not(repo, cluster, lab):
    cluster.add_nodes(2)
    run = start(repo, cluster, infra_retries=2, grace="1s", resources={"memory": "300Mi"})

    name = running_pods(cluster)[1]["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction))
    run.wait_for_line(r"rank \d waits", count=4)

    # The lab has no memory limits. So the processes die with their kubelet, and the test reports in its place.
    pod = running_pods(cluster)[1]
    lab.kill_node(pod["spec"]["nodeName"])
    killed = {"ready": False, "state": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}
    status = {"phase": "Failed", "containerStatuses": [pod["status"]["containerStatuses"][0] | killed]}
    patch = json.dumps([{"op": "replace", "path": f"/status/{key}", "value": value} for key, value in status.items()])
    cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=json", "-p", patch)

    run.wait(1)
    assert (*outcome(repo.result()), repo.result()["earlier_tries"]) == ("failed", "out-of-memory", ["evicted"])
    assert "300Mi" in repo.result()["message"]
    cluster.assert_empty()


def test_deleting_the_job_cancels_the_run(repo, cluster):
    run = start(repo, cluster)

    cluster.kubectl("delete", "jobs", "--all")

    run.wait(130)
    assert (*outcome(repo.result()), repo.result()["earlier_tries"]) == ("cancelled", "cancelled", [])
    cluster.assert_empty()
