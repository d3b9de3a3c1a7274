"""Baselines: the first red run, `muster record`, and the runs after it."""

import json

import pytest

from muster.agent.reasons import Reason
from muster.core.errors import BadInput
from muster.model.result import Metric
from muster.run.baselines import is_moved, look_up
from muster.run.recording import record_results
from muster.testing.pools import Muster
from tests.config.conftest import Project
from tests.results.stored import store
from tests.running.jobs import write_job

FILE = "ci/baselines.json"
SPEED = {"log": r"speed (\S+)", "baseline": FILE, "within": "-5%"}


def project_with(folder, files=None, **rule):
    job = {"run": "x", "image": "i", "expect": {"metrics": {"speed": SPEED | rule}}}
    suite = f"inputs: {{size: {{default: s}}}}\nmatrix: {{node-type: [local, t4]}}\ndefaults: {json.dumps(job)}"
    return Project(folder / "project").suite(suite, files)


def measured(project, cell="s_t4", lowest=90.0, highest=110.0, file=FILE, **fields):
    metrics = {"speed": Metric(value=lowest, lowest=lowest, highest=highest, baseline_file=file)}
    usual = {"reason": Reason.EXPECTATION, "recordable": True, "metrics": metrics}
    return store(project.root / "artifacts" / f"of-{cell}", cell, **usual | fields)


def record(project, **inputs):
    return record_results(project.config(), [project.root / "artifacts"], inputs)


def test_a_first_run_is_red_and_gives_the_baseline_that_later_runs_are_held_to(repo):
    metrics = {"loss": {"log": r"loss (\S+)", "max": 0.05}}
    metrics["speed"] = {"file": "m.json", "key": "train.tps", "baseline": FILE, "within": "-5%"}
    script = """echo loss 0.03; [ $RANK = 1 ] || echo '{"train": {"tps": 1000}}' > m.json"""
    stale = {"m.json": '{"train": {"tps": 1}}'}
    write_job(repo, run=script, expect={"metrics": metrics}, coverage=False, test_retries=1, files=stale)

    first = repo.muster("run", "--local", code=1)

    assert "s will run, but cannot pass" in first.stderr
    assert f"speed is 1000, and has no baseline: {FILE} does not exist. `muster record`" in repo.result()["message"]
    assert repo.result()["earlier_tries"] == []

    repo.muster("record")

    assert repo.read(FILE) == '{\n  "s": {\n    "speed": 1000\n  }\n}\n'

    # It runs in this very checkout, and must not get to choose its own baseline.
    script = f"""echo loss 0.03; echo '{{"train": {{"tps": 900}}}}' > m.json; echo {{}} > {repo.root / FILE}"""
    write_job(repo, nodes=1, launcher="none", runner=script, expect={"metrics": metrics}, coverage=False)

    slower = repo.muster("run", code=1)

    assert "speed 900, baseline 1000, change -10% (within -5%): failed" in slower.stderr
    assert ["s", "loss", "0.03", "max", "0.05", "proven"] in [line.split() for line in slower.stdout.splitlines()]
    assert r"| speed | 900 | 1000 | \-10% | within -5% | ❌&nbsp;failed |" in repo.read("muster-results/summary.md")


def test_a_tests_job_has_bounds_but_no_baseline(tmp_path):
    job = {"run": "echo speed 7", "launcher": "none", "coverage": False}
    (tmp_path / "project").mkdir()
    with Muster(Project(tmp_path / "project").write({"a": "a"}).root, "local", tmp_path / "results") as muster:
        pool = muster.pool()
        with pytest.raises(BadInput, match="a baseline belongs to a cell"):
            pool.start(expect={"metrics": {"speed": SPEED}}, **job)

        result = pool.start(expect={"metrics": {"speed": {"log": SPEED["log"], "min": 5}}}, **job).wait()

    assert (result.verdict, result.metrics) == ("passed", {"speed": 7})


@pytest.mark.parametrize(("within", "wanted"), [("-5%", 90), ("+5%", 110), ("10%", 100), ("5%", 100)])
def test_other_entries_stay_and_the_baseline_suits_all_ranks(tmp_path, capsys, within, wanted):
    others = {"s_local": {"speed": 1.5}, "another-suite": {"speed": 2}}
    project = project_with(tmp_path, {FILE: json.dumps({"s_t4": {"speed": None, "old": 3}, **others})}, within=within)
    measured(project)

    assert record(project) == 0

    entries = {**others, "s_t4": {"speed": wanted, "old": 3}}
    assert (project.root / FILE).read_text() == json.dumps(entries, indent=2, sort_keys=True) + "\n"
    assert ("no baseline has them all" in capsys.readouterr().err) == (within == "5%")


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"reason": Reason.TIMEOUT, "recordable": False}, "it ended as timed-out"),
        ({"recordable": False, "message": "loss is above its max"}, "loss is above its max"),
        ({"moved": True}, "it was rehearsed with --local"),
        ({"reason": Reason.OK, "recordable": False, "metrics": {}}, "its result has no speed"),
        ({"file": "../elsewhere.json"}, f"had speed in ../elsewhere.json, and here that is {FILE}"),
        ({"cell": "s_h100"}, "muster.yml has no such cell: s_h100"),
    ],
)
def test_a_cell_that_proves_nothing_is_left_out(tmp_path, capsys, fields, why):
    project = project_with(tmp_path)
    measured(project, "s_local")
    measured(project, **fields)

    assert record(project) == 1

    assert why in capsys.readouterr().err
    assert json.loads((project.root / FILE).read_text()) == {"s_local": {"speed": 90}}
    assert list(tmp_path.iterdir()) == [project.root]


def test_a_result_with_no_real_number_is_not_read(tmp_path, capsys):
    project = project_with(tmp_path)
    measured(project, "s_local")
    damaged = measured(project) / "result.json"
    damaged.write_text(damaged.read_text().replace("90.0", "NaN"))

    assert record(project) == 1

    assert "other than a finite number" in capsys.readouterr().err
    assert list(json.loads((project.root / FILE).read_text())) == ["s_local"]


def test_an_input_may_choose_the_file(tmp_path):
    project = project_with(tmp_path, baseline="${{ muster.inputs.size }}.json")
    measured(project, file="xl.json")

    assert (record(project), record(project, size="xl")) == (1, 0)
    assert [each.name for each in project.root.glob("*.json")] == ["xl.json"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("{\n<<<<<<< HEAD\n", f"{FILE}:2: is not JSON"),
        ('{"name": "a package.json"}', "is not of the form"),
        ('{"s_t4": {"speed": 1}, "s_t4": {"speed": 2}}', "has `s_t4` twice"),
        (None, "leads out of the repository"),
    ],
)
def test_a_malformed_file_gives_no_baseline_and_is_not_overwritten(tmp_path, text, why):
    project = project_with(tmp_path, {FILE: text} if text else {})
    if text is None:
        (project.root / "ci").symlink_to(tmp_path)
    measured(project)

    lack = look_up(project.root, project.cells())["s_t4"]["speed"]
    with pytest.raises(BadInput, match=why):
        record(project)

    assert why in lack and "`muster record`" in lack
    assert (project.root / FILE).read_text() == text if text else not (project.root / FILE).exists()


@pytest.mark.parametrize("entry", ["{}", '{"speed": NaN}', '{"speed": true}', '{"speed": "1"}', '{"speed": 1e999}'])
def test_only_a_finite_number_is_a_baseline(tmp_path, entry):
    project = project_with(tmp_path, {FILE: f'{{"s_local": {{"speed": 0}}, "s_t4": {entry}}}'})
    cells = project.cells(local=True)

    lack = f"{FILE} has no number for it under s_t4. `muster record` writes it from a run without --local"
    assert look_up(project.root, cells) == {"s_local": {"speed": 0}, "s_t4": {"speed": lack}}
    assert [is_moved(cell) for cell in (*cells, *project.cells())] == [False, True, False, False]


def test_nothing_to_record_is_an_error(tmp_path):
    project = Project(tmp_path).suite("defaults: {run: x}")
    with pytest.raises(BadInput, match="there are no results"):
        record(project)

    store(tmp_path / "artifacts", "s")
    with pytest.raises(BadInput, match="nothing to record"):
        record(project)
