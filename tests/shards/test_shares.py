"""How tests are divided, and how cells and lanes follow from `shards` and `--test`."""

import json
import random

import pytest

from muster.agent.hooks.muster_shares import divide, estimate
from muster.core.errors import BadInput
from muster.plan import showing
from muster.plan.entries import Entries
from muster.run.selection import chosen_entries, keep_durations, read_durations


def shares(tests, count, seconds=None):
    return divide(estimate(tests, seconds or {}), count)


@pytest.mark.parametrize(("number", "sizes"), [(8, [2] * 4), (10, [2, 2, 3, 3]), (5, [1, 1, 1, 2]), (2, [0, 0, 1, 1])])
def test_without_durations_the_shares_are_even(number, sizes):
    assert sorted(map(len, shares([f"a.py::t{each}" for each in range(number)], 4))) == sizes


@pytest.mark.parametrize("seed", range(8))
def test_each_test_is_in_one_share_whatever_the_order_and_the_shares_are_balanced(seed):
    chance = random.Random(seed)
    tests = [f"f{chance.randrange(1 + seed**2)}.py::C{each % 3}::t{each % 11}[{each}]" for each in range(300)]
    seconds, count = {test: chance.lognormvariate(0, 1.5) for test in tests}, 2 + seed

    found = shares(tests, count, seconds)

    assert sorted(test for share in found for test in share) == sorted(tests)
    assert found == shares(chance.sample(tests, len(tests)), count, dict(reversed(seconds.items())))
    ideal = max(sum(seconds.values()) / count, *seconds.values())
    assert max(sum(seconds[test] for test in share) for share in found) <= 1.03 * ideal


def test_files_and_classes_stay_whole_where_the_balance_allows_it():
    files = [f"{file}.py::t{each}" for file in "abcd" for each in range(5)]
    assert [len({test[0] for test in share}) for share in shares(files, 2)] == [2, 2]
    classes = [f"a.py::{name}::t{each}" for name in "ABCD" for each in range(5)]
    assert [len({test[6] for test in share}) for share in shares(classes, 4)] == [1] * 4


def test_a_few_long_tests_are_exchanged_until_they_fit():
    seconds = {f"a.py::t{each}": time for each, time in enumerate([30, 30, 20, 20, 20])}
    assert [sum(seconds[test] for test in share) for share in shares(seconds, 2, seconds)] == [60, 60]


def test_a_new_test_is_taken_for_one_of_its_function_or_else_its_file():
    seconds = {"a.py::f[1]": 10, "a.py::g": 2, "b.py::h": 0, "gone.py::x": 1000}
    times = estimate(["a.py::f[1]", "a.py::g", "b.py::h", "a.py::f[2]", "a.py::new", "c.py::new"], seconds)
    assert [round(times[each] / 1e6) for each in ("a.py::f[2]", "a.py::new", "c.py::new")] == [10, 6, 4]


MIXED = {
    "unit.yml": "pytest: tests",
    "script.yml": "run: 'true'",
    "each.yml": "pytest-each: [a.py, b.py]",
    "quiet.yml": "{pytest: tests, expect: {logs: {lacks: NaN}}}",
    "loss.yml": "{pytest: tests, expect: {metrics: {loss: {log: 'loss (.*)', max: 1}}}}",
}


def test_only_what_can_be_split_is_and_the_plan_says_so(project):
    project.suite(f"shards: 3\nmatrix: {{job: [{', '.join(MIXED)}]}}", MIXED)

    lanes = project.lanes()

    assert [lane.id for lane in lanes] == [
        *(f"s_unit_shard-{each}-of-3" for each in (1, 2, 3)),
        "s_script",
        *(f"s_each_shard-{each}-of-2" for each in (1, 2)),
        *(f"s_quiet_shard-{each}-of-3" for each in (1, 2, 3)),
        "s_loss",
    ]
    assert "s_loss is not split into shards: its `expect`" in lanes[-1].cells[0].job.notes[-1]
    assert "leaves 1 other cell whole" in showing.as_text(project.config(), lanes)


def test_each_shard_costs_a_cell_and_has_its_own_name_but_the_same_durations(project):
    job = "{image: i, pytest: t, env: {NAME: '${{ muster.cell }}'}, durations: 'ci/${{ muster.cell }}.json'}"
    suite = f"matrix: {{node-type: t4}}\ndefaults: {job}"
    whole = showing.as_json(project.suite(suite).config(), project.lanes())
    split = showing.as_json(project.suite(f"shards: 2\n{suite}").config(), project.lanes())

    assert split["max_cost"] == pytest.approx(2 * whole["max_cost"], abs=0.001)
    assert split["cells"][1]["shard"] == {"cell": "s_t4", "index": 2, "count": 2}
    assert [(cell.job.settings.env["NAME"], cell.job.settings.durations) for cell in project.cells()] == [
        ("s_t4_shard-1-of-2", "ci/s_t4.json"),
        ("s_t4_shard-2-of-2", "ci/s_t4.json"),
    ]


@pytest.mark.parametrize(("limit", "sizes"), [("", [2, 2, 2]), ("max-parallel: 2", [3, 3])])
def test_with_reuse_shards_get_lanes_of_their_own_up_to_the_limit(project, limit, sizes):
    project.suite(f"shards: 3\nreuse: true\nmatrix: {{n: [a, b]}}\ndefaults: {{pytest: t}}\n{limit}")
    assert [len(lane.cells) for lane in project.lanes()] == sizes
    assert [lane.id for lane in project.lanes(cells=("s_a_shard-2-of-3",))] == ["s_lane-2"]


def test_a_cell_is_selected_as_a_whole_or_by_its_shards(project):
    project.suite("shards: 2\nmatrix: {n: [a, b]}\ndefaults: {pytest: t}")
    one, two = "s_b_shard-1-of-2", "s_b_shard-2-of-2"

    assert project.ids(cells=("s_b",)) == project.ids(only=(("n", "b"),)) == [one, two]
    assert project.ids(cells=(two,)) == project.ids(lane=two) == [two]
    assert project.ids(cells=(two,), tests=("t.py::x",)) == ["s_b"]
    assert "there is no cell `s_b_shard-3-of-2`; did you mean" in project.mistakes(cells=("s_b_shard-3-of-2",))[0]
    assert "there is no lane `s_b`" in project.mistakes(lane="s_b")[0]


@pytest.mark.parametrize(
    ("suite", "mistake"),
    [
        ("shards: 0\ndefaults: {pytest: t}", "muster.yml:3"),
        ("defaults: {run: x, durations: d.json}", "applies to `pytest` and `pytest-each`, not to `run`"),
        ("defaults: {pytest: t, durations: ../d.json}", "is outside the repository"),
        ("shards: 2\ndefaults: {pytest: t}\nmatrix: {include: [{n: a}, {n: a, m: shard-1-of-2}]}", "id of a shard"),
    ],
)
def test_mistakes(project, suite, mistake):
    assert mistake in project.suite(suite).mistakes()[0]


def test_one_test_is_not_held_to_the_output_of_all(project):
    project.suite("defaults: {pytest: t, expect: {logs: [{lacks: NaN}, {contains: done}]}}")
    job = project.only_job(tests=("t.py::x",))
    assert job.settings.expect == {"logs": [{"lacks": "NaN"}]}
    assert "is not held to the output" in job.notes[-1]


@pytest.mark.parametrize("defaults", ["{run: x}", "{pytest-each: [a.py::one, b.py]}"])
def test_a_test_that_no_cell_can_have_is_refused(project, defaults):
    assert "no cell can have `a.py::two`" in project.suite(f"defaults: {defaults}").mistakes(tests=("a.py::two",))[0]


@pytest.mark.parametrize(
    ("test", "entries"),
    [
        ("a.py::f[1]", ["a.py::f"]),
        ("tests/a.py::f[x::y]", ["a.py::f"]),
        ("pkg/tests/a.py::ff", ["a.py::ff"]),
        ("a.py", ["a.py::f", "a.py::ff"]),
        ("a.py::g", []),
        ("tests/unit/u.py::C::m", ["unit"]),
        ("u.py::C::m", ["unit"]),
        ("b.py::any", ["b.py"]),
        ("other.py::f", []),
    ],
)
def test_an_id_leads_to_its_entry_wherever_the_rootdir_is(project, test, entries):
    job = "{working-directory: pkg/tests, pytest-each: ['a.py::f', 'a.py::ff', b.py, unit]}"
    project.suite(f"defaults: {job}", {f"pkg/tests/{name}.py": "" for name in ("a", "b", "unit/u")})
    assert Entries(project.root, project.only_job()).holding(test) == entries


def test_entries_are_split_by_the_durations_that_the_run_began_with(project, tmp_path):
    seconds = {"a.py::f[1]": 20, "a.py::f[2]": 20, "b.py::g": 12, "c.py::h": 12}
    job = "{pytest-each: [a.py, b.py, c.py, new.py], durations: d.json}"
    cells = project.suite(f"shards: 2\ndefaults: {job}", {"d.json": json.dumps(seconds)}).cells()
    keep_durations(read_durations(project.root, cells), tmp_path)
    project.write({"d.json": "<<<<<<< HEAD"})

    assert [chosen_entries(cell, project.root, tmp_path) for cell in cells] == [{"a.py"}, {"b.py", "c.py", "new.py"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n<<<<<<< HEAD\n"a": 1}', "d.json:2: is not JSON"),
        ('{"a::b": "3"}', "no number of seconds for `a::b`"),
        ('{"a::b": NaN}', "no number of seconds"),
        ('{"a::b": -1}', "no number of seconds"),
        ("[1]", "is not of the form"),
    ],
)
def test_a_damaged_durations_file_is_refused(project, content, message):
    project.suite("shards: 2\ndefaults: {pytest: t, durations: d.json}", {"d.json": content})
    with pytest.raises(BadInput, match=message):
        read_durations(project.root, project.cells())


def test_the_old_format_of_pytest_split_is_read_and_a_missing_file_is_named(project, capsys):
    project.suite("shards: 2\ndefaults: {pytest: t, durations: d.json}")
    assert read_durations(project.root, project.cells()) == {"d.json": {}}
    assert "there is no d.json" in capsys.readouterr().err

    project.write({"d.json": '[["a::b", 1.5]]'})
    assert read_durations(project.root, project.cells()) == {"d.json": {"a::b": 1.5}}
