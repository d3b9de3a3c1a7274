"""The lab does what the other tests rely on."""

from tests.support.waiting import wait_for


def pod(cluster, name, image, *command):
    spec = {
        "restartPolicy": "Never",
        "nodeSelector": cluster.selector,
        "tolerations": cluster.tolerations,
        "containers": [{"name": "main", "image": image, "command": list(command)}],
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def test_pods_run_and_a_cut_node_is_noticed(lab, cluster):
    (node,) = cluster.add_nodes(1, gpus=2)
    probe = "import importlib.util as u; print('torch', bool(u.find_spec('torch')))"
    cluster.kubectl.apply(
        pod(cluster, "bare", cluster.image, "python", "-c", probe),
        pod(cluster, "torch", cluster.torch_image, "python", "-c", probe),
    )
    wait_for(lambda: [each["status"]["phase"] for each in cluster.kubectl.get("pods")] == ["Succeeded"] * 2)
    assert [cluster.kubectl("logs", name) for name in ("bare", "torch")] == ["torch False\n", "torch True\n"]
    assert cluster.objects() == {"Pod/bare", "Pod/torch"}
    assert cluster.kubectl.get("node", node)[0]["status"]["allocatable"]["nvidia.com/gpu"] == "2"

    lab.cut_node(node)
    wait_for(lambda: node not in lab.ready_nodes())
