"""What the report and `muster record` make of stored shards."""

import json

import pytest

from muster.agent.reasons import Reason
from muster.core.errors import BadInput
from muster.model.result import Check, ShardResult, TestResult
from muster.report.discovery import find_results
from muster.report.publishing import report_artifacts
from muster.run.recording import record_results
from tests.results.stored import MODULE, junit_cases, merge_coverage, store, store_measured

BOTH = ["s_shard-1-of-2", "s_shard-2-of-2"]


def ids(names):
    return [f"t.py::{name}" for name in names]


def shard(out, index, ran, collected="abc", outcome="passed", reason=Reason.OK, assigned=None, result=None, **keys):
    described = ShardResult(
        "s", index, 2, collected=collected and ids(collected), assigned=ids(assigned or ran), **keys
    )
    tests = [TestResult("skipped.py", "skipped"), *(TestResult(each, outcome) for each in ids(ran))]
    store(out, BOTH[index - 1], reason, shard=described, tests=tests, **(result or {}))


def report(out, planned=None, partial=False):
    code = report_artifacts(out, out, find_results([out], planned), planned=planned is not None, partial=partial)
    return code, (out / "summary.md").read_text().replace("\\", "")


def test_shards_that_ran_each_test_once_are_one_suite(tmp_path):
    shard(tmp_path, 1, "ab")
    shard(tmp_path, 2, "c", outcome="skipped", result={"attempt": 2})

    code, summary = report(tmp_path, BOTH)

    assert code == 0
    assert "3 tests ran, each in exactly one of 2 shards" in summary and "2 passed, 2 skipped" in summary
    assert list(junit_cases(tmp_path / "junit.xml")) == [("s", "", "skipped"), *(("s", "t", name) for name in "abc")]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"ran": "cd", "collected": "abcd"}, "shard 2 has t.py::d, and shard 1 does not"),
        ({"ran": "bc"}, "t.py::b ran in more than one shard, the first in shards 1, 2"),
        ({"ran": "c", "inputs": "others"}, "shards 1 and 2 were given different inputs"),
        ({"ran": ""}, "t.py::c ran in no shard. Run all"),
        ({"ran": "", "assigned": "c"}, "t.py::c ran in no shard, although shard 2 was to run it"),
        ({"ran": "a", "durations": "new", "result": {"attempt": 2}}, "different `durations`, in different runs or"),
        ({"ran": "", "collected": None}, "shard 1 has t.py::a and 2 more, and shard 2 does not"),
    ],
)
def test_passing_shards_that_do_not_add_up_are_red(tmp_path, second, message):
    shard(tmp_path, 1, "ab")
    shard(tmp_path, 2, **second)

    code, summary = report(tmp_path, BOTH, partial=True)

    assert code == 1 and message in summary
    assert message in junit_cases(tmp_path / "junit.xml")["muster", "muster", "run"].get("message")


@pytest.mark.parametrize(("allowed", "code"), [(False, 1), (True, 0)])
def test_a_test_has_to_pass_in_some_shard(tmp_path, allowed, code):
    shard(tmp_path, 1, "abc", outcome="skipped", allow_no_tests=allowed)
    shard(tmp_path, 2, "", allow_no_tests=allowed)
    found, summary = report(tmp_path)
    assert (found, "no test passed in any shard" in summary) == (code, not allowed)


@pytest.mark.parametrize(("state", "code"), [("proven", 0), ("unproven", 1)])
def test_a_required_world_has_to_be_proven_in_some_shard(tmp_path, state, code):
    shard(tmp_path, 1, "ab", requires_world=True, result={"checks": {"world": Check("unproven", "no group")}})
    shard(tmp_path, 2, "c", requires_world=True, result={"checks": {"world": Check(state, "")}})
    assert report(tmp_path)[0] == code


def test_a_shard_that_stopped_early_is_not_blamed_twice(tmp_path):
    shard(tmp_path, 1, "a", assigned="ab", outcome="failed", reason=Reason.TEST_FAILED)
    shard(tmp_path, 2, "", collected=None, reason=Reason.SETUP)

    code, summary = report(tmp_path)

    assert code == 1 and "CAUTION" not in summary and "shards 1, 2 of 2 did not pass" in summary
    cases = junit_cases(tmp_path / "junit.xml")
    assert cases["s", "t", "a"].tag == cases["s", BOTH[1], "job"].tag == "failure"


def test_a_missing_shard_is_red_unless_only_some_were_asked_for(tmp_path):
    shard(tmp_path, 1, "ab")

    for planned, partial, code, message in [
        (None, False, 3, "shard 2 of 2 left no result"),
        (BOTH[:1], False, 3, "shard 2 of 2 left no result"),
        (BOTH, True, 3, f"without a result: {BOTH[1]}"),
        (BOTH[:1], True, 0, "this covers only shard 1 of 2"),
    ]:
        found, summary = report(tmp_path, planned, partial)
        assert found == code and message in summary


def test_a_run_of_one_test_is_no_result_for_its_cell(tmp_path):
    store(tmp_path, "s", only_tests=ids("a"), tests=[TestResult("t.py::a", "passed")])
    assert [report(tmp_path, *each)[0] for each in [(None, False), (["s"], True), (None, True)]] == [3, 3, 0]

    shard(tmp_path, 1, "ab")
    shard(tmp_path, 2, "c")
    assert report(tmp_path)[0] == 0


def test_the_summary_has_the_command_of_each_of_many_failed_tests(tmp_path):
    tests = [TestResult(f"t.py::t{each}", "failed", rehearse=f"muster run --test '```{each}'") for each in range(30)]
    store(tmp_path, "s", Reason.TEST_FAILED, tests=tests)
    assert {test.rehearse for test in tests} <= set(report(tmp_path)[1].splitlines())


def test_fail_under_waits_for_all_shards_and_all_tests(project):
    root = project.write({"pkg/mod.py": MODULE}).root
    store_measured(root / "one", "s", ranks=[0], fail_under=100, only_tests=ids("a"))
    assert merge_coverage(root, root / "one", None) == 0

    store_measured(root / "out", BOTH[0], ranks=[0], fail_under=100, shard=ShardResult("s", 1, 2))
    assert merge_coverage(root, root / "out", None) == 0
    for rank, code in ((0, 1), (1, 0)):
        store_measured(root / "out", BOTH[1], ranks=[rank], fail_under=100, shard=ShardResult("s", 2, 2))
        assert merge_coverage(root, root / "out", None) == code


def record(project):
    return record_results(project.config(), [project.root / "out"], {})


def test_record_updates_what_ran_and_keeps_the_rest(project):
    old = {f"t.py::{name}": 9 for name in ("faster", "fails", "skipped", "of_another_suite")}
    suite = "shards: 3\nmatrix: {n: [a, b]}\ndefaults: {pytest: t, durations: ci/d.json}"
    project.suite(suite, {"ci/d.json": json.dumps(old)})
    outcomes = {"faster": "passed", "new": "passed", "fails": "failed", "skipped": "skipped", "new_skip": "skipped"}
    for cell, seconds in (("s_a", 2.0), ("s_b_shard-1-of-2", 1.0)):
        tests = [TestResult(f"t.py::{name}", outcome, seconds) for name, outcome in outcomes.items()]
        odd = [TestResult("module.py", "skipped"), TestResult("t.py::odd", "passed", "long")]
        store(project.root / "out", cell, Reason.TEST_FAILED, tests=tests + odd)

    assert record(project) == 0

    new = {"t.py::faster": 2, "t.py::new": 2, "t.py::new_skip": 2}
    assert json.loads((project.root / "ci/d.json").read_text()) == old | new


@pytest.mark.parametrize("fields", [{"moved": True}, {"only_tests": ids("a")}, {"reason": Reason.SETUP, "tests": []}])
def test_record_takes_no_times_that_mislead(project, fields, capsys):
    project.suite("defaults: {pytest: t, durations: d.json}")
    store(project.root / "out", "s", **{"tests": [TestResult("t.py::a", "passed", 1)], **fields})

    assert record(project) == 1
    assert "s gives no durations" in capsys.readouterr().err and not (project.root / "d.json").exists()


def test_record_leaves_a_damaged_file_as_it_is(project):
    project.suite("shards: 2\ndefaults: {pytest: t, durations: d.json}", {"d.json": "{"})
    shard(project.root / "out", 1, "ab")
    with pytest.raises(BadInput, match="is not JSON"):
        record(project)
    assert (project.root / "d.json").read_text() == "{"
