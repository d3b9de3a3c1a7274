"""The client's ways in, against the real API server."""

import base64
import json

import pytest
import yaml

from muster.clients.kube.client import Client
from muster.clients.kube.endpoint import Endpoint, Token
from muster.clients.kube.resources import CONFIG_MAPS
from muster.clients.kube.watch import Changed, Current, Interrupted, watch
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.threads import Stop
from muster.model.config import ClusterConfig
from muster.platforms.kubernetes.credential import write_kubeconfig
from tests.kube.jobs import write_job
from tests.kube.proxy import Proxy
from tests.support.kubectl import Kubectl
from tests.support.tools import tool


def login(cluster):
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    server = config["clusters"][0]["cluster"]
    return (
        server["server"],
        base64.b64decode(server["certificate-authority-data"]).decode(),
        config["users"][0]["user"]["token"],
    )


def test_tokens_are_renewed_and_lent_to_scripts_and_certificates_are_checked(cluster, lab, tmp_path):
    server, authority, token = login(cluster)
    tokens = iter([Token(token, expires=0), Token("revoked"), Token(token)])
    client = Client(Endpoint.with_tokens(server, authority, lambda: next(tokens)), cluster.namespace)
    document = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"n": "1"}}

    client.apply(document)
    client.apply(document | {"data": {"n": "2"}})

    assert next(tokens, None) is None
    lent = Kubectl(write_kubeconfig(client, ClusterConfig("c", "kubernetes"), tmp_path), cluster.namespace)
    assert lent.get("configmap/a")[0]["data"] == {"n": "2"}
    with pytest.raises(InfrastructureError, match="is not trusted") as raised:
        Client(Endpoint.with_tokens(server, None, lambda: Token(token)), cluster.namespace).list(CONFIG_MAPS)
    assert not isinstance(raised.value, TryAgain)


def test_a_watch_tells_of_what_was_deleted_during_an_outage(cluster, lab, tmp_path):
    proxy, stop = Proxy(cluster.kubeconfig), Stop()
    server = json.loads(proxy.write_kubeconfig(tmp_path / "config").read_text())["clusters"][0]["cluster"]["server"]
    client = Client(Endpoint.with_tokens(server, None, lambda: Token(proxy.token)), cluster.namespace)
    cluster.kubectl("create", "configmap", "a")
    updates = watch(client, CONFIG_MAPS, stop, fields={"metadata.name": "a"})
    assert [type(next(updates)), type(next(updates))] == [Changed, Current]

    proxy.cut(503)
    assert isinstance(next(updates), Interrupted)
    cluster.kubectl("delete", "configmap", "a")
    proxy.cut()

    assert (next(updates).deleted, next(updates)) == (True, Current())
    stop.set()
    assert list(updates) == []
    proxy.close()


def test_the_server_accepts_network_mounts_and_a_runner_script_gets_access(repo, cluster):
    mounts = {"/a": {"nfs": "127.0.0.1:/ci"}, "/b": {"azure-files": {"share": "models", "secret": "account"}}}
    write_job(repo, cluster, run="true", mounts=mounts)
    repo.muster("pool", "create")
    repo.muster("pool", "delete")

    script = f'{tool("kubectl")} --cache-dir "$TMPDIR" create configmap "from-$MUSTER_NAMESPACE"'
    suite = {"matrix": {"node-type": ["lab"]}, "defaults": {"runner": script}}
    repo.write({"muster.yml": cluster.config() | {"suites": {"s": suite}}})
    repo.muster("run")

    cluster.assert_empty(but={f"ConfigMap/from-{cluster.namespace}"})
