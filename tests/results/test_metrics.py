"""Reading a metric, and holding it to its limits."""

import json
import tracemalloc

import pytest

from muster.agent import events
from muster.core.console import masking
from muster.model.result import Metric
from muster.plan.changes import affected_cells
from muster.verdict import expect
from muster.verdict.evidence import Evidence
from muster.verdict.judge import judge
from muster.verdict.metrics.in_files import number_at
from muster.verdict.metrics.in_logs import BLOCK_BYTES, last_number
from muster.verdict.metrics.numbers import NoNumber
from tests.config.conftest import Project

# The forms of these lines are from logs in the issues and pull requests of torchtitan and of a fork of Megatron-LM.
TITAN = (
    "[titan] 2026-02-24 19:46:17,508 - root - INFO - \x1b[31mstep:  4  \x1b[32mloss:  7.62585  grad_norm: 26.6250  "
    "memory: 66.91GiB(37.51%)  \x1b[34mtps: 10,050  \x1b[36mtflops: 314.71  \x1b[35mmfu: 13.99%\x1b[39m\n"
)
MEGATRON = (
    " iteration 182/ 250000 | elapsed time per iteration (ms): 126995.3 | lm loss: 2.382640E+00 | loss scale: 1.0 |"
)
ANY, DIGITS = r"loss (\S+)", r"loss ([\d.]+)"


def in_log(folder, text, pattern):
    (folder / "log").write_bytes(text.encode(errors="surrogateescape"))
    return last_number(folder / "log", pattern)


@pytest.mark.parametrize(
    ("text", "pattern", "wanted"),
    [
        (TITAN, r"loss: +(\S+)", 7.62585),
        (TITAN, r"tps: ([\d,.]+)", 10050),
        (TITAN, r"memory: +([\d.]+)GiB", 66.91),
        (TITAN, r"mfu: (\S+)%$", 13.99),
        (MEGATRON, r"lm loss: (\S+)", 2.38264),
        (MEGATRON, r"iteration \(ms\): (?P<ms>[\d.]+)", 126995.3),
        ("{'train_loss': 1.598, 'epoch': 3.0}", r"train_loss.: .??([\d.]+)", 1.598),
        ("{'train_loss': '2.992', 'epoch': '5'}", r"train_loss.: .??([\d.]+)", 2.992),
        ("loss tensor(0.03, device='cuda:0')", r"loss tensor\(([^,)]+)", 0.03),
        ("loss nan\nloss 3\nloss 2 loss 1e-3\r\n\udcff done", ANY, 0.001),
        ("loss 3\rloss 2\b\bloss \x1b[1m-.5\x1b[0m", r"^loss (\S+)$", -0.5),
        ("loss 1,234.5", ANY, 1234.5),
        ("loss 1,234,567", ANY, 1234567),
        ("loss 0.5, step 3", DIGITS, 0.5),
        ("7,42,100", r"^7,(\d+),", 42),
        ("loss-0.5", r"loss-(\S+)", 0.5),
        ("12.5k tokens", r"([\d.]+)k tokens", 12.5),
        ("Größe 3", r"(?i)[(]?GRÖßE (\d+)", 3),
        ("loss\n3", r"loss\s+(\S+)", None),
        ("", ANY, None),
    ],
)
def test_the_last_number_in_a_log(tmp_path, text, pattern, wanted):
    assert in_log(tmp_path, text, pattern) == wanted


@pytest.mark.parametrize(
    ("text", "pattern", "complaint"),
    [
        ("loss 1\nloss NaN", ANY, "is nan, which is not a finite number"),
        ("loss -inf", ANY, "is -inf"),
        ("loss 1e999", ANY, "is inf"),
        ("loss 0.03, step 2", ANY, "is '0.03,', which is not a number"),
        ("loss tensor(0.03)", ANY, "is 'tensor(0.03)', which is not a number"),
        ("loss 0,03", ANY, "is '0,03', which is not a number"),
        ("loss 1_000", ANY, "is '1_000', which is not a number"),
        ("loss", r"loss( \d+)?", "is '', which is not a number"),
        (TITAN, r"tps: (\S+)", "is '10,050', whose comma could be a decimal one"),
        (TITAN, r"tps: (\d+)", "printed as '10,050', of which the pattern's group takes only '10'"),
        (TITAN, r"(\d+)  tflops", "takes only '050'"),
        (MEGATRON, r"lm loss: ([\d.]+)", "takes only '2.382640'"),
        ("loss 0.9", r"loss (\d+)", "takes only '0'"),
        ("loss 0,9", DIGITS, "takes only '0'"),
        ("loss 1.5k", DIGITS, "takes only '1.5'"),
        ("loss: -1.5", r"loss\D+([\d.]+)", "takes only '1.5'"),
        ("loss 12.5", r"loss.*(\d\.\d+)", "takes only '2.5'"),
        ("1e-3 s", r"([\d.]+) s", "takes only '3'"),
        ("loss 0.01\nloss nan", DIGITS, "was last printed as 'nan'"),
        ("loss 0.01 loss   inf", DIGITS, "was last printed as 'inf'"),
        ("loss 0.01\nloss -4", DIGITS, "was last printed as '-4'"),
        ("loss 0.01\nloss 12.5", r"loss (0\.\d+)", "was last printed as '12.5'"),
        ("loss 0.01 |\nloss 1e+09 |", r"loss ([\d.]+) \|", "was last printed as '1e+09'"),
    ],
)
def test_no_wrong_number_is_read_from_a_log(tmp_path, text, pattern, complaint):
    with pytest.raises(NoNumber) as refusal:
        in_log(tmp_path, text, pattern)
    assert complaint in str(refusal.value)


@pytest.mark.parametrize("filler", ["x" * 999 + "\n", "x" * 999 + " ", "x" * 1000], ids=["lines", "words", "one word"])
@pytest.mark.parametrize("blocks", [2, 16])
def test_a_large_log_is_read_in_blocks_that_cut_no_number(tmp_path, filler, blocks):
    after = (filler * (blocks * BLOCK_BYTES // 999))[: blocks * BLOCK_BYTES - 3]
    (tmp_path / "log").write_text(f"loss 1\n{filler * 1100}loss 12345 {after}")

    tracemalloc.start()
    try:
        assert last_number(tmp_path / "log", ANY) == 12345
        assert tracemalloc.get_traced_memory()[1] < 12 * BLOCK_BYTES
    finally:
        tracemalloc.stop()


def test_no_part_of_a_secret_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_needles", frozenset())
    masking.mask(["correct horse battery", "48151623"])

    for text, complaint in [("loss correct horse battery", r"is '\*\*\*'"), ("loss 48151623", "value of a secret")]:
        with pytest.raises(NoNumber, match=complaint):
            in_log(tmp_path, text, ANY)
    assert in_log(tmp_path, "loss 0.48151623", ANY) == 0.48151623


@pytest.mark.parametrize(
    ("text", "key", "wanted"),
    [
        ('{"train": {"tps": 7}}', "train.tps", 7),
        ('{"a": {"b.c": {"d": 7}, "b": 1}}', "a.b.c.d", 7),
        ('{"h": [{"loss": 9}, {"loss": 7}]}', "h.-1.loss", 7),
        ('{"lm loss": {"values": {"50": 7}}}', "lm loss.values.50", 7),
        ("\ufeff7\n", "", 7),
        ('{"a": {"b": 1}, "a.b": 2}', "a.b", "is ambiguous"),
        ('{"train": {"loss": 1}}', "train.los", "`train` in m.json has no `los`; did you mean `loss`?"),
        ('{"h": [1]}', "h.1", "`h` in m.json has no `1`; it is a list of 1 item"),
        ('{"h": [1]}', "h[0]", "write an index between dots"),
        ('{"a": 1}', "a.b", "it is a number"),
        ('{"a": 1}', "", "m.json is a mapping, with 'a'"),
        ('{"a": NaN}', "a", "is nan"),
        ('{"a": -Infinity}', "a", "is -inf"),
        pytest.param("9" * 5000, "", "is inf", id="long"),
        ('{"a": true}', "a", "`a` in m.json is true"),
        ('{"a": null}', "a", "`a` in m.json is null"),
        ('{"a": "7"}', "a", "is the text '7'"),
        ('{"a": 1}\n{"a": 2}', "a", "print it and use `log`"),
        ("", "a", "m.json is not JSON (line 1"),
        pytest.param("[" * 200_000, "a", "cannot be read", id="deep"),
    ],
)
def test_a_number_in_json(tmp_path, text, key, wanted):
    (tmp_path / "m.json").write_text(text, encoding="utf-8")
    try:
        found = number_at(tmp_path, "m.json", key)
    except NoNumber as refusal:
        found = str(refusal)
    assert wanted in found if isinstance(wanted, str) else found == wanted


def finished(count, group="g", code=0):
    """The events of a job with one rank on each node."""
    yield events.Launched(group, count)
    for node in range(count):
        yield events.NodeStarted(node, "host", "/work")
        yield events.RankStarted(node, node, group, count, f"logs/{group}.log", 0.0)
        yield events.RankEnded(node, node, group, code)
        yield events.NodeEnded(node, finished=True)
        yield events.Collected(node)


def judged(folder, rule, files, seen=None, baseline="there is none", more=None, **job):
    """`files` are by their path under the nodes' folders, or are a list of what each rank printed after `loss`."""
    if isinstance(files, list):
        files = {f"{rank}/logs/g.log": "" if each is None else f"loss {each}\n" for rank, each in enumerate(files)}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    nodes = {int(each.name): each for each in folder.iterdir()}
    evidence = Evidence([events.Submitted(len(nodes), expects=True, **job), *(seen or finished(len(nodes)))])
    rule = ({} if "file" in rule else {"log": ANY}) | ({"baseline": "b.json"} if "within" in rule else {}) | rule
    evidence.add(expect.compare({"metrics": {"loss": rule}, **(more or {})}, evidence, nodes, {"loss": baseline}))
    return judge(evidence)


@pytest.mark.parametrize(
    ("rule", "baseline", "printed", "state", "detail", "only_baselines"),
    [
        ({"min": 1, "max": 1}, "", [1, None], "proven", "loss is 1", False),
        ({"max": 2}, "", [1, 2], "proven", "loss is 2 on rank 1", False),
        ({"max": 0}, "", [0, 3], "failed", "loss is 3 on rank 1, above its max of 0", False),
        ({"min": 0}, "", [-1, 3], "failed", "loss is -1 on rank 0, below its min of 0", False),
        ({"max": 2}, "", [1, "nan"], "failed", "loss is nan, which is not a finite number (rank 1)", False),
        ({"max": 2}, "", [None], "failed", f"loss is missing: no line of the logs matches /{ANY}/", False),
        ({"within": "5%"}, 1.0, [0.95, 1.05], "proven", "loss is 0.95 on rank 0", False),
        ({"within": "5%"}, 1.0, [1, 1.06], "failed", "1.06 on rank 1: +6% from its baseline of 1, where 5% is", True),
        ({"within": "5%"}, 1.0, [0.94], "failed", "-6% from", True),
        ({"within": "-5%"}, 100.0, [900], "proven", "loss is 900", False),
        ({"within": "-5%"}, 100.0, [94.9], "failed", "-5.1% from", True),
        ({"within": "+5%"}, 100.0, [1], "proven", "loss is 1", False),
        ({"within": "+5%"}, 100.0, [106], "failed", "+6% from", True),
        ({"within": "-5%"}, -200.0, [-210], "proven", "loss is -210", False),
        ({"within": "-5%"}, -200.0, [-212], "failed", "-6% from", True),
        ({"within": "0%"}, 0.0, [0], "proven", "loss is 0", False),
        ({"within": "+5%"}, 0.0, [0.001], "failed", "+0.001 from its baseline of 0", True),
        ({"within": "5%"}, "why", [1], "unproven", "loss is 1, and has no baseline: why", True),
        ({"within": "5%", "max": 1}, "why", [2], "failed", "above its max", False),
        ({"within": "5%", "max": 1}, 2.0, [2], "failed", "above its max", False),
    ],
)
def test_every_rank_is_held_to_the_limits(tmp_path, rule, baseline, printed, state, detail, only_baselines):
    verdict = judged(tmp_path, rule, printed, baseline=baseline)

    assert (verdict.metrics["loss"].state, verdict.checks["expect"].state) == (state, state)
    assert detail in verdict.metrics["loss"].detail
    assert (verdict.cause.reason, verdict.only_baselines) == (
        "ok" if state == "proven" else "expectation",
        only_baselines,
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seen": list(finished(2, code=1))}, "exited with code 1"),
        ({"more": {"logs": {"lacks": "loss"}}}, "the log has a match"),
        ({"strictness": {"world": "required"}}, "requires the `world` check"),
    ],
)
def test_any_other_fault_outranks_a_baseline(tmp_path, other, message):
    verdict = judged(tmp_path, {"within": "5%"}, [9, 9], baseline=1.0, **other)

    assert message in verdict.cause.message
    assert not verdict.only_baselines


@pytest.mark.parametrize(
    ("rule", "seen", "state", "detail"),
    [
        ({}, [*finished(2), events.LogCut(1, "logs/g.log")], "unproven", "the log of rank 1 has lost lines"),
        ({}, list(finished(2))[:-1], "unproven", "files of node 1 did not arrive"),
        ({"file": "./m"}, list(finished(2)), "failed", "loss is 9 on node 1"),
        ({"file": "m"}, [*finished(2), events.FilesGathered(1, untouched=["m"])], "proven", "loss is 1"),
        ({"file": "m"}, [*finished(1), events.FilesGathered(0, untouched=["m"])], "failed", "before the job started"),
        ({"file": "m"}, [*finished(2), events.FilesGathered(1, left_out=["m"])], "unproven", "was left out"),
        ({"file": "absent"}, list(finished(2)), "failed", "no node has the file absent"),
        ({"file": "folder"}, list(finished(2)), "failed", "Is a directory"),
    ],
)
def test_only_what_is_whole_and_the_jobs_own_counts(tmp_path, rule, seen, state, detail):
    files = {"0/logs/g.log": "loss 1", "0/outputs/m": "1", "1/outputs/m": "9", "0/outputs/folder/m": "1"}

    metric = judged(tmp_path, {"max": 2, **rule}, files, seen).metrics["loss"]

    assert metric.state == state and detail in metric.detail


def test_an_abandoned_round_does_not_count(tmp_path):
    seen = [*finished(2, "first", code=1), *finished(2, "last")]
    files = {"0/logs/first.log": "loss 0", "1/logs/first.log": "loss nan", "0/logs/last.log": "loss 1"}

    assert judged(tmp_path, {"max": 2}, files, seen, elastic=True).metrics["loss"].detail == "loss is 1"


def test_a_companion_and_a_replaced_pod_do_not_count(tmp_path):
    printed = {"etcd": 9, "crashed": 9, "evicted": 9, "master": 1, "worker": 2}
    seen = [
        events.ContainerStarted(node, name, "logs/g.log", "companion" if name == "etcd" else "worker", place="p")
        for node, name in enumerate(printed)
    ]
    seen += [events.ContainerEnded(1, "crashed", 1, tolerated=True), events.ContainerStopped(2, "evicted", True)]
    seen += [events.ContainerEnded(3, "master", 0), events.ContainerEnded(4, "worker", 0)]

    verdict = judged(tmp_path, {"max": 2}, list(printed.values()), seen, has_controller=True)

    assert verdict.metrics["loss"] == Metric("proven", "loss is 2 on worker", 2, 1, 2, max=2)


@pytest.mark.parametrize(
    ("keys", "mistake"),
    [
        ("log: '(x)'", "m: any number would pass"),
        ("max: 1", "m: needs exactly one of `log` and `file`"),
        ("log: '(x)', file: f, max: 1", "m: needs exactly one of `log` and `file`"),
        ("log: '(x)', key: k, max: 1", "m.key: goes with `file`"),
        ("log: x, max: 1", "m.log: has no group"),
        ("log: '(a|b) (x)', max: 1", "m.log: has 2 groups"),
        ("log: '(x', max: 1", "m.log: not a regular expression"),
        ("file: f, max: .nan", "m.max: must be a number"),
        ("file: f, min: 2, max: -1e-3", "m.min: must not be above `max`"),
        ("file: '*.json', max: 1", "m.file: name one file"),
        ("file: $MUSTER_OUTPUT/f, max: 1", "m.file: give the path relative to"),
        ("file: f, baseline: b.json", "m: needs `within`"),
        ("file: f, within: 5%", "m.within: needs `baseline`"),
        ("file: f, baseline: b.json, within: 0.05", "m.within: `0.05` will not do; give a percentage"),
        ("file: f, baseline: 120, within: 5%", "m.baseline: names the JSON file"),
        ("file: f, baseline: a/../../b.json, within: 5%", "m.baseline: give the path relative to"),
        ("file: b.json, baseline: ./b.json, within: 5%", "m.baseline: is the file that the job writes"),
    ],
)
def test_mistakes_are_found_in_planning(tmp_path, keys, mistake):
    (found,) = Project(tmp_path).job(f"run: x\nexpect: {{metrics: {{m: {{{keys}}}}}}}").mistakes()

    assert found.startswith(f"job.yml:2: expect.metrics.{mistake}")


def test_the_matrix_gives_limits_and_a_changed_baseline_runs_its_cells(tmp_path):
    rule = {"file": "m.json", "baseline": "./ci/${{ matrix.m.name }}.json", "within": "${{ matrix.m.within }}"}
    project = Project(tmp_path).suite(
        "paths: [src]\nmatrix: {m: [{name: a, within: -5%}, {name: b, within: +2.5%}]}\n"
        f"defaults: {json.dumps({'run': 'x', 'expect': {'metrics': {'speed': rule}}})}"
    )

    (cell,) = affected_cells(project.config(), project.cells(), ["ci/b.json"])

    assert cell.job.settings.expect["metrics"]["speed"]["within"] == "+2.5%"
    assert cell.job.settings.outputs == ("m.json",)
