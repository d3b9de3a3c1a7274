"""Manifests that Kubernetes' own controllers run, with the containers as they were written."""

import signal
import xml.etree.ElementTree as ET

import yaml

from tests.kinds import documents as d
from tests.kinds.operator import HELD
from tests.support.waiting import wait_for

APP = """\
import os
if os.environ["JOB_COMPLETION_INDEX"] == "0":
    role = "first"
else:
    role = "second"
print(role, "ran")
"""


def write(repo, cluster, documents, files=None, **defaults):
    suite = {"matrix": {"node-type": ["lab"], "job": ["job.yml"]}, "defaults": defaults}
    config = cluster.config() | {"suites": {"s": suite}}
    repo.write({"muster.yml": config, "job.yml": yaml.safe_dump_all(documents), **(files or {})})


def script(cluster, text):
    return d.template(cluster.image, command=["sh", "-c", text])


def companion(cluster, text):
    pod = d.manifest("v1", "Pod", "store", script(cluster, text)["spec"])
    pod["metadata"]["labels"] = {"app": "store"}
    return pod


def running_pod(cluster):
    (pod,) = wait_for(lambda: cluster.kubectl.get("pods", "--field-selector", "status.phase=Running"), "a pod")
    return pod["metadata"]["name"]


def test_a_job_that_fetches_and_measures_its_own_code_needs_no_edit_and_spares_namesakes(repo, cluster):
    store = companion(cluster, f"cd /tmp; printf %s '{APP}' > app.py; exec python -u -m http.server 8000")
    store["spec"]["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    fetch = "import sys, urllib.request as r; r.urlretrieve(sys.argv[1], 'app.py')"
    steps = f"""mkdir -p /home/runner/project/pkg && cd /home/runner/project/pkg
        until python -c "{fetch}" http://{{ADDRESS}}/app.py; do sleep 0.2; done
        python -m coverage run app.py; echo END_TOKEN; base64 < .coverage; echo bye"""
    job = d.batch_job(d.template(cluster.torch_image, command=["bash", "-ce", steps]), 2)
    files = {"store.yml": yaml.safe_dump_all([d.service("store", {"app": "store"}), store]), "pkg/app.py": APP}
    keys = {"replace": {"{ADDRESS}": "store:8000"}, "with": "store.yml", "coverage": {"after-marker": "END_TOKEN"}}
    write(repo, cluster, [job], files, **keys)
    cluster.kubectl.apply(d.service("store", {"app": "theirs"}), d.batch_job(d.template(), suspend=True))
    before = cluster.kubectl.get("service/store", "job/train")

    run = repo.muster("run")

    assert all(words in run.stdout for words in ("first ran", "second ran", "bye", "GET /app.py"))
    assert "U1FMaXRl" not in run.output
    (measured,) = ET.parse(repo.root / "muster-results/coverage.xml").findall(".//class")
    assert (measured.get("filename"), measured.get("line-rate")) == ("pkg/app.py", "1")
    cluster.assert_empty(but={"Service/store", "Job/train"})
    after = cluster.kubectl.get("service/store", "job/train")
    assert [(each["metadata"]["uid"], each["spec"]) for each in after] == [
        (each["metadata"]["uid"], each["spec"]) for each in before
    ]


def test_a_name_that_must_be_kept_and_is_taken_stops_the_run(repo, cluster):
    write(repo, cluster, [d.service("store", {}), d.batch_job(script(cluster, "true"))], **{"unique-names": False})
    cluster.kubectl.apply(d.service("store", {"app": "theirs"}))

    assert "Service store is already there, and is left alone" in repo.muster("run", code=2).stderr

    cluster.assert_empty(but={"Service/store"})


def test_the_failed_pod_is_named_and_every_container_has_its_log(repo, cluster):
    pod = script(cluster, '[ "$JOB_COMPLETION_INDEX" = 0 ] && echo fine && exit; echo shapes differ; exit 4')
    pod["spec"]["initContainers"] = script(cluster, "echo prepared")["spec"]["containers"]
    pod["spec"]["initContainers"][0]["name"] = "prepare"
    write(repo, cluster, [d.batch_job(pod, 2)], grace="60s")

    repo.muster("run", code=1)

    result, folder = repo.result(), repo.cell_folder()
    assert (result["reason"], result["excerpt"].strip()) == ("exit-code", "shapes differ")
    assert "-1-" in result["message"]
    logs = [each.read_text() for each in (folder / "logs").iterdir()]
    assert set(logs) == {"fine\n", "prepared\n", "shapes differ\n"}
    assert (folder / "diagnostics/pods.json").exists()
    cluster.assert_empty()


def test_no_line_is_lost_or_repeated_when_the_waiting_step_is_killed_and_run_again(repo, cluster):
    write(repo, cluster, [d.batch_job(script(cluster, f"seq 1 3000; {HELD}; seq 3001 6000; printf unfinished"))])
    repo.muster("pool", "create")
    repo.muster("job", "launch")
    first = repo.start("job", "wait")
    first.wait_for_line(r" 3000$")
    first.signal(signal.SIGKILL).wait(None)
    cluster.kubectl("exec", running_pod(cluster), "--", "sh", "-c", ": > /tmp/go", check=False)

    repo.muster("job", "wait")
    repo.muster("pool", "delete")

    (log,) = (repo.cell_folder() / "logs").iterdir()
    assert log.read_text().split() == [*map(str, range(1, 6001)), "unfinished"]
    cluster.assert_empty()


def test_a_pod_that_is_taken_away_is_tried_again_and_a_hang_times_out_with_its_log(repo, cluster):
    job = d.batch_job(script(cluster, "echo waiting for a peer; exec sleep 1000"), backoffLimit=0)
    write(repo, cluster, [job], timeout="15s")
    run = repo.start("run")
    run.wait_for_line("waiting for a peer")
    cluster.kubectl("delete", "pod", running_pod(cluster), "--wait=false")

    run.wait(1)

    assert (repo.result()["earlier_tries"], repo.result()["reason"]) == (["evicted"], "timeout")
    assert [each.read_text() for each in (repo.cell_folder() / "logs").iterdir()] == ["waiting for a peer\n"]
    cluster.assert_empty()


def test_a_companion_that_never_gets_ready_is_a_failure_to_start(repo, cluster):
    store = companion(cluster, "echo warming up; exec sleep 1000")
    store["spec"]["containers"][0]["readinessProbe"] = {"tcpSocket": {"port": 8000}}
    write(repo, cluster, [store, d.batch_job(script(cluster, "true"))], **{"start-timeout": "6s", "infra-retries": 0})

    repo.muster("run", code=3)

    assert repo.result()["reason"] == "start-timeout"
    cluster.assert_empty()
