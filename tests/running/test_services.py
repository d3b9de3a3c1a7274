"""`serve` and `ready`: a service on every node, and the command on node 0."""

import pytest

from tests.running.jobs import assert_nothing_left, ending, hit_lines, log, results_by_way, statuses, ways, write_job

# Answers each connection with its node's number. Nodes share this machine, so each has a port of its own.
SERVER = """
    import os, socket

    node = int(os.environ["MUSTER_NODE_RANK"])
    server = socket.create_server((os.environ["MUSTER_ADDRESS"], 0))
    os.symlink(str(server.getsockname()[1]), f"{os.environ['MUSTER_SHARED']}/{node}")
    print("serving on", os.environ["PORT"])
    while True:
        with server.accept()[0] as peer:
            if peer.recv(3) == b"die":
                raise RuntimeError("out of shards")
            if node == 1:
                peer.sendall(b"one")
"""
CLIENT = """
    import os, socket

    def ask(node, question=b"who"):
        port = int(os.readlink(f"{os.environ['MUSTER_SHARED']}/{node}"))
        with socket.create_connection(("127.0.0.1", port)) as server:
            server.sendall(question)
            return server.recv(3)
"""
READY = 'test -L "$MUSTER_SHARED/0"; test -L "$MUSTER_SHARED/1"'


def write_service(repo, tests, **job):
    files = {"server.py": SERVER, "client.py": CLIENT, "test_it.py": f"import os\nfrom client import ask\n{tests}"}
    keys = {"serve": "python server.py", "ready": READY, "shared": True, "env": {"PORT": "$MUSTER_PORT"}}
    write_job(repo, files=files, **keys | {"launcher": "none", "pytest": "test_it.py"} | job)


def test_the_service_outlives_a_relaunch_and_its_logs_and_coverage_come_back(repo):
    tests = """
def test_crashes(): os.abort()
def test_node_1_answers():
    print("testing on", os.environ["PORT"])
    assert ask(1) == b"one"
"""
    write_service(repo, tests)

    run = repo.muster("run", code=1)

    result = repo.result()
    assert [test["outcome"] for test in result["tests"]] == ["failed", "passed"]
    assert (result["reason"], len(result["ranks"])) == ("test-failed", 1)
    port = log(repo, "service-node-1").split()[-1]
    assert port.isdigit() and f"testing on {port}" in log(repo, "rank-0") and "service node 1" in run.output
    assert 12 in hit_lines(repo, "server.py")
    assert_nothing_left(repo)


def test_expect_reads_the_services_logs_too(repo):
    expect = {"logs": {"lacks": "CUDA error"}, "metrics": {"loss": {"log": r"loss (\S+)", "max": 1}}}
    serve = 'echo "CUDA error, loss 9"; touch "$MUSTER_SHARED/$MUSTER_NODE_RANK"; sleep 1000'
    write_job(repo, serve=serve, ready=READY.replace("-L", "-e"), shared=True, run="echo loss 0", expect=expect)

    repo.muster("run", code=1)

    assert "/CUDA error/" in repo.result()["message"] and repo.result()["metrics"]["loss"]["value"] == 9


def test_expect_reads_the_files_of_a_node_that_has_only_a_service(repo):
    expect = {"metrics": {"loss": {"file": "m.json", "max": 1}}}
    serve = 'echo $((9 * MUSTER_NODE_RANK)) > m.json; touch "$MUSTER_SHARED/$MUSTER_NODE_RANK"; sleep 1000'
    write_job(repo, serve=serve, ready=READY.replace("-L", "-e"), shared=True, run="true", expect=expect)

    repo.muster("run", code=1)

    assert repo.result()["message"] == "loss is 9 on node 1, above its max of 1"


def test_a_service_that_dies_fails_the_job_with_its_last_lines(repo):
    tests = """
def test_kills_it():
    ask(1, b"die")
    import time; time.sleep(1000)
"""
    write_service(repo, tests, coverage=False)

    repo.muster("run", code=1)

    result = repo.result()
    assert ending(result) == ("failed", "service", None)
    assert result["message"] == "the service on node 1 exited with code 1 while the command ran"
    assert result["excerpt"].endswith("RuntimeError: out of shards")
    assert statuses(result) == ["stopped"]
    assert_nothing_left(repo)


@pytest.mark.cluster
def test_only_a_service_that_lasts_and_gets_ready_passes(repo):
    matrix = ways(
        daemon={"serve": "setsid sleep 1000 &", "ready": "true"},
        ends={"serve": "echo nothing to do", "ready": "sleep 1000"},
        unready={"serve": "echo loading; sleep 1000", "ready": "echo 1 of 2 nodes; false", "wait": "8s"},
    )
    keys = {key: f"${{{{ matrix.way.{key} }}}}" for key in ("serve", "ready")}
    write_job(repo, matrix=matrix, run="true", coverage=False, start_timeout="${{ matrix.way.wait }}", **keys)

    repo.muster("run", "--parallel", "3", code=1)

    results = results_by_way(repo)
    assert {way: each["reason"] for way, each in results.items()} == {
        "daemon": "ok",
        "ends": "service",
        "unready": "service",
    }
    assert "exited with code 0 before the command could start" in results["ends"]["message"]
    assert results["unready"]["message"] == "`ready` did not succeed within `start-timeout` (8s)"
    assert "1 of 2 nodes" in results["unready"]["excerpt"] and "loading" in results["unready"]["excerpt"]
    assert_nothing_left(repo)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"ready": "true"}, "ready: waits for a service, so it needs `serve`"),
        ({"serve": "x", "nodes": {"min": 1, "max": 2}, "launcher": "torchrun"}, "a service needs the same nodes"),
        ({"serve": "# later"}, "serve: holds no command"),
        ({"working_directory": "../tests"}, "working-directory: `../tests` is outside the repository"),
    ],
)
def test_keys_that_cannot_work_are_refused(repo, keys, complaint):
    write_job(repo, run="true", **keys)

    assert complaint in repo.muster("plan", code=2).stderr
