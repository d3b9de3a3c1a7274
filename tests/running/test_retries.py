"""`test-retries` with real pytest jobs. A test knows its try by `run_number`, which counts outside the nodes."""

import os
import signal
from textwrap import dedent

import pytest

from tests.kube import jobs as kube
from tests.running.jobs import assert_nothing_left, hit_lines, log, processes, results_by_way, ways, write_job

HEADER = """\
import os, pathlib, time, pytest
RANK = int(os.environ["RANK"])
def run_number(name):
    with open(f"{os.environ['TMPDIR']}/count-{os.environ.get('WAY')}-{name}-{RANK}", "ab") as count:
        count.write(b".")
        return count.tell()
def test_steady(): run_number("steady")
"""
FLAKY = "def test_flaky(): assert run_number('flaky') > 1 or RANK == 0, 'bad luck'\n"


def write_tests(repo, source, **job):
    keys = {"pytest": "test_it.py", "coverage": False, "retry": "failed-tests", "test_retries": 1, **job}
    keys = {key: value for key, value in keys.items() if value is not None}
    keys["env"] = {"TMPDIR": str(repo.temp)}
    write_job(repo, files={"test_it.py": HEADER + dedent(source)}, **keys)


def runs(repo, name, way=None):
    return (repo.temp / f"count-{way}-{name}-0").stat().st_size


def outcomes(result):
    return {test["id"].split("::")[-1]: "flaky" if test["flaky"] else test["outcome"] for test in result["tests"]}


def test_only_the_failed_test_is_repeated_and_the_report_has_all_tries(repo):
    source = """
        def test_flaky():
            number = run_number("flaky")
            pathlib.Path(os.environ["MUSTER_OUTPUT"], f"try-{number}").touch()
            print("try", number)
            if number == 1:
                assert RANK == 0, "bad luck"
            else:
                pass
        def test_last(): run_number("last")
    """
    write_tests(repo, source, coverage={"source": ["."]}, setup=f"echo -n . >> {repo.temp}/setups", test_retries=2)

    run = repo.muster("run")

    result, folder = repo.result(), repo.cell_folder()
    assert outcomes(result) == {"test_steady": "passed", "test_flaky": "flaky", "test_last": "passed"}
    assert [runs(repo, name) for name in ("steady", "flaky", "last")] == [1, 2, 1]
    assert (repo.temp / "setups").read_text() == ".."
    assert (result["flaky"], result["earlier_tries"]) == (True, ["test-failed"])
    assert [(rank["status"], rank["exit_code"]) for rank in result["ranks"]] == [("passed", 0)] * 2
    assert 'assert RANK == 0, "bad luck"' in result["tests"][1]["text"]
    for report in (run.stderr, (folder / "junit.xml").read_text(), repo.read("muster-results/summary.md")):
        assert "rank 1: AssertionError: bad luck" in report
    assert "FLAKY test_it.py::test_flaky" in run.stderr
    assert "try 1" in log(repo, "rank-1") and "try 2" in log(repo, "rank-1")
    assert sorted(each.name for each in (folder / "outputs/node-1").iterdir()) == ["try-1", "try-2"]
    assert {14, 16} <= hit_lines(repo, "test_it.py")
    assert_nothing_left(repo)


# {name: (source, job keys, reason, tests, how often test_steady ran)}
PASSES = {"test_steady": "passed", "test_flaky": "flaky"}
STAYS = {"test_steady": "passed", "test_flaky": "failed"}
LATER = "def test_later(): pass\n"
SHARED = """
    @pytest.fixture(scope="session")
    def shared():
        yield
        {}
    def test_uses_it(shared): pass
    def test_flaky(): pass
"""
CASES = {
    "always": ("def test_flaky(): assert RANK", {}, "test-failed", STAYS, 1),
    "crash": ("def test_flaky(): run_number('a') > 1 or RANK or os.abort()", {}, "ok", PASSES, 1),
    "exitfirst": (FLAKY + LATER, {"args": "-x"}, "ok", PASSES | {"test_later": "passed"}, 1),
    "exitfirst-then-fails": (
        FLAKY + "def test_later(): assert 0",
        {"args": "-x"},
        "test-failed",
        PASSES | {"test_later": "failed"},
        1,
    ),
    "skipped": (
        "def test_flaky(): assert run_number('a') > 1; pytest.skip('no')",
        {},
        "test-failed",
        STAYS,
        1,
    ),
    "skipped-where-it-failed": (
        "def test_flaky(): assert run_number('a') > 1 or not RANK; RANK and pytest.skip('no')",
        {},
        "test-failed",
        STAYS,
        1,
    ),
    "subtest-skipped": (
        "def test_flaky(subtests):\n with subtests.test('x'): assert run_number('a') > 1; pytest.skip('no')",
        {},
        "test-failed",
        STAYS,
        1,
    ),
    "another-subtest-skipped": (
        "def test_flaky(subtests):\n with subtests.test(n=1): assert run_number('a') > 1"
        "\n with subtests.test(n=2): pytest.skip('no')",
        {},
        "ok",
        PASSES,
        1,
    ),
    "error-in-cleanup": (
        "def test_cause(request): request.config.add_cleanup(lambda: 1 / 0)\n" + FLAKY,
        {},
        "exit-code",
        PASSES | {"test_cause": "passed", "test_error_in_cleanup.py": "failed"},
        2,
    ),
    "status-set": (
        "class Plugin:\n def pytest_sessionfinish(self, session): session.exitstatus = pytest.ExitCode.TESTS_FAILED\n"
        "def test_cause(request): request.config.pluginmanager.register(Plugin())\n" + FLAKY,
        {},
        "exit-code",
        PASSES | {"test_cause": "passed", "test_status_set.py": "failed"},
        2,
    ),
    "exit-1-at-exit": (
        "import atexit\ndef test_cause(): atexit.register(os._exit, 1)\n" + FLAKY,
        {},
        "exit-code",
        PASSES | {"test_cause": "passed", "test_exit_1_at_exit.py": "failed"},
        2,
    ),
    "gone": ("if run_number('import') == 1:\n    def test_flaky(): assert 0", {}, "test-failed", STAYS, 1),
    "collection": ("assert run_number('import') > 1", {}, "ok", {"test_steady": "passed"}, 1),
    "teardown": (SHARED.format("assert 0"), {}, "test-failed", STAYS | {"test_uses_it": "passed"}, 2),
    "crash-in-teardown": (SHARED.format("os.abort()"), {}, "test-failed", STAYS | {"test_uses_it": "passed"}, 2),
    "crash-at-exit": (
        "import atexit\ndef test_cause(): RANK and atexit.register(os.abort)\n" + FLAKY,
        {},
        "exit-code",
        PASSES | {"test_cause": "passed", "test_crash_at_exit.py": "failed"},
        2,
    ),
    "crash-at-exit-once": (
        "import atexit\nrun_number('import') > 1 or atexit.register(os.abort)",
        {},
        "ok",
        {"test_steady": "passed"},
        2,
    ),
    "pytest-exit": ("def test_flaky(): run_number('a') > 1 or pytest.exit('no')", {}, "ok", PASSES, 2),
    "twice": (FLAKY, {"args": "--keep-duplicates test_twice.py"}, "ok", PASSES, 2),
    "reruns": (
        "def test_flaky(): assert run_number('a') > 2",
        {"args": "-p rerunfailures --reruns 1"},
        "ok",
        PASSES,
        1,
    ),
    "cov-fail-under": (FLAKY, {"args": "-p pytest_cov --cov=. --cov-fail-under=1"}, "ok", PASSES, 2),
}


@pytest.mark.cluster
def test_a_retry_makes_good_only_what_it_has_passed(repo):
    files = {f"test_{name.replace('-', '_')}.py": HEADER + dedent(case[0]) for name, case in CASES.items()}
    commands = [f"{file} {case[1].get('args', '')}".strip() for file, case in zip(files, CASES.values(), strict=True)]
    matrix, env = ways(**dict(zip(CASES, commands, strict=True))), {"WAY": "${{ matrix.way.name }}"}
    keys = {"retry": "failed-tests", "test_retries": 1, "coverage": False, "env": env | {"TMPDIR": str(repo.temp)}}
    write_job(repo, files=files, matrix=matrix, pytest="${{ matrix.way.run }}", **keys)

    repo.muster("run", code=1)

    results = results_by_way(repo)
    for name, (_, _, reason, tests, steady) in CASES.items():
        result = results[name]
        assert (name, result["reason"], result["earlier_tries"]) == (name, reason, ["test-failed"])
        assert (name, outcomes(result), runs(repo, "steady", name)) == (name, tests, steady)
    assert "the retry skipped it on rank 1" in results["skipped-where-it-failed"]["tests"][1]["message"]
    assert "the retry did not run it" in results["gone"]["tests"][1]["message"]
    assert "`pytest test_teardown.py` were repeated, since the teardown" in results["teardown"]["notes"][0]
    assert "SIGABRT" in results["crash-at-exit"]["message"]


@pytest.mark.cluster
def test_a_new_job_does_not_make_good_what_it_skips_where_it_had_failed(repo):
    write_tests(repo, CASES["skipped-where-it-failed"][0], test_retries=2)

    repo.muster("run", code=1)

    assert (outcomes(repo.result()), runs(repo, "steady")) == (STAYS, 2)
    assert "the retry skipped it on rank 1" in repo.result()["tests"][1]["message"]


@pytest.mark.cluster
def test_of_pytest_each_only_the_launch_that_hung_is_repeated_and_after_all_others(repo):
    source = "def test_flaky(): time.sleep(1000 * (run_number('flaky') == 1))\n" + LATER
    each = [f"test_it.py::test_{name}" for name in ("flaky", "steady")]
    write_tests(repo, source, pytest=None, pytest_each=each, test_timeout="3s")

    repo.muster("run")

    assert (outcomes(repo.result()), runs(repo, "steady")) == (PASSES, 1)
    assert "test-timeout" in repo.result()["tests"][0]["message"]
    assert log(repo, "rank-0").rindex("test_flaky") > log(repo, "rank-0").rindex("test_steady")


@pytest.mark.cluster
def test_all_tests_are_repeated_where_xdist_runs_them(repo):
    args = "test_it.py -p xdist --dist=each --tx 2*popen"
    source = "def test_flaky(): assert run_number('flaky') > 1"
    write_tests(repo, source, pytest=args, launcher="none", nodes=1, setup="export RANK=0")

    repo.muster("run")

    assert (outcomes(repo.result()), runs(repo, "steady")) == (PASSES, 4)
    assert "xdist's workers choose their own tests" in " ".join(repo.result()["notes"])


@pytest.mark.cluster
def test_a_retry_counts_and_its_test_is_named_after_muster_was_killed_and_a_node_was_lost(repo):
    source = """
        def test_flaky():
            print("try", number := run_number("flaky"))
            assert number > 1
            time.sleep(1000 * (number == 2))
    """
    write_tests(repo, source)
    repo.env["MUSTER_RUN"] = "again"
    repo.muster("pool", "create")
    first = repo.start("job", "wait")
    first.wait_for_line("try 2", count=2)
    first.signal(signal.SIGKILL).wait(None)

    for pid in processes(repo, "node-1"):
        os.kill(pid, signal.SIGKILL)
    repo.muster("job", "wait")
    repo.muster("pool", "delete")

    assert (outcomes(repo.result()), repo.result()["earlier_tries"]) == (PASSES, ["test-failed", "node-lost"])
    assert_nothing_left(repo)


def test_pods_repeat_the_failed_test(repo, cluster):
    source = "import os\ndef test_flaky(): os.path.exists('tried') or (os.mkdir('tried'), 1 / 0)\n" + LATER
    repo.write({"test_it.py": source})
    kube.write_job(repo, cluster, image=cluster.torch_image, pytest="test_it.py", retry="failed-tests", test_retries=1)

    repo.muster("run")

    assert outcomes(repo.result()) == {"test_flaky": "flaky", "test_later": "passed"}
    cluster.assert_empty()


@pytest.mark.cluster
def test_a_whole_job_follows_a_retry_that_skipped_and_has_to_pass_the_test_too(repo):
    write_tests(repo, "def test_flaky(): assert run_number('a') > 1; pytest.skip('no')", test_retries=2)

    repo.muster("run", code=1)

    assert (outcomes(repo.result()), runs(repo, "steady"), runs(repo, "a")) == (STAYS, 2, 3)


def test_flaky_tests_are_also_named_where_the_whole_job_is_repeated(repo):
    write_tests(repo, FLAKY, retry="job")

    run = repo.muster("run")

    assert (outcomes(repo.result()), runs(repo, "steady")) == (PASSES, 2)
    assert "test_it.py::test_flaky passed only when it was run again: rank 1: AssertionError: bad luck" in run.stderr


@pytest.mark.parametrize(("retries", "said"), [(0, "repeats nothing without"), (1, "repeats this whole job")])
def test_the_key_says_when_it_has_no_effect(repo, retries, said):
    write_job(repo, run="true", nodes=1, coverage=False, retry="failed-tests", test_retries=retries)

    assert said in repo.muster("run").stderr
