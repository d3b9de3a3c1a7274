"""Reads and writes result.json. Readers ignore keys that they do not know, so adding one needs no new version."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeGuard, TypeVar

from muster.agent.reasons import Outcome, Reason
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import write_atomically

State = Literal["proven", "failed", "unproven", "off"]
# A gap in one of these is only shown, unless the job's `checks` key requires it. In any other check a gap is red.
ADJUSTABLE = ("code", "versions", "devices", "world")

FILE_NAME = "result.json"
# Under a cell's folder, a subfolder per node: coverage data files as the nodes wrote them, at any depth.
RAW_COVERAGE = "raw-coverage"

Cleanup = Literal["pending", "requested", "deleted", "kept", "failed"]
RankStatus = Literal["passed", "culprit", "failed", "victim", "stopped", "lost"]
_Record = TypeVar("_Record")


@dataclass(frozen=True)
class Check:
    """What the evidence says about one claim. `detail` is the proof, the fault or the gap, in a sentence."""

    state: State
    detail: str


@dataclass(frozen=True)
class Metric:
    """One number of `expect.metrics`, with what it was held to.

    Where ranks differ, they range from `lowest` to `highest`, and `value` is the one that did worst.
    """

    state: State = "unproven"
    detail: str = ""
    value: float | None = None
    lowest: float | None = None
    highest: float | None = None
    min: float | None = None
    max: float | None = None
    baseline: float | None = None
    within: str = ""
    baseline_file: str = ""

    def __post_init__(self) -> None:
        numbers = (self.value, self.lowest, self.highest, self.min, self.max, self.baseline)
        if not all(each is None or is_finite(each) for each in numbers):
            raise ValueError("a metric has something other than a finite number")
        if not all(isinstance(each, str) for each in (self.state, self.detail, self.within, self.baseline_file)):
            raise ValueError("a metric has something other than text")

    def change(self) -> str:
        """Returns the change from the baseline, as in "-2.5%". From a baseline of 0, it is the difference."""
        if self.value is None or self.baseline is None:
            return ""
        if self.value == self.baseline:
            return "0%"
        if not self.baseline:
            return f"{self.value:+.4g}"
        percent = (self.value - self.baseline) / abs(self.baseline) * 100
        return f"{percent:+.0f}%" if 100 <= abs(percent) < 1e9 else f"{percent:+.3g}%"


def is_finite(value: object) -> TypeGuard[float]:
    """Says whether a value from JSON is a finite number. `true` is none."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def in_full(number: float | None) -> str:
    """Returns a number with all its digits, and nothing for None."""
    return "" if number is None else repr(number).removesuffix(".0")


@dataclass(frozen=True)
class RankResult:
    """A rank, or a container of another system's job. `log` is relative to the cell's folder."""

    rank: int
    node: int
    exit_code: int | None
    status: RankStatus
    log: str
    name: str = ""


@dataclass(frozen=True)
class TestResult:
    """One test over all ranks. `ranks` are those at fault, and `text` their tracebacks and the others' stacks."""

    __test__ = False
    id: str
    outcome: Literal["passed", "failed", "skipped"]
    seconds: float = 0.0
    ranks: list[int] = field(default_factory=list)
    message: str = ""
    text: str = ""
    file: str = ""
    line: int | None = None
    # It passed only when it was run again. `message` and `text` are then of its earlier failure.
    flaky: bool = False
    # Pairs of a name and a value, as `record_property` gives them.
    properties: list[list[str]] = field(default_factory=list)
    # For a failed test of a pytest job, the command that runs just it.
    rehearse: str = ""
    # {rank: what differs}, for the ranks at fault whose error is not that of `message`.
    other_errors: dict[str, str] = field(default_factory=dict)
    # `message` is of a fixture's teardown, and the fixture may be one that only earlier tests have used.
    in_teardown: bool = False


@dataclass(frozen=True)
class ShardResult:
    """Which part of the cell `cell` a shard was, and what the shards have to show together.

    `collected` has the tests of all shards as this one saw them, or the entries of `pytest-each`, and is None if it
    did not come that far. `durations` is a digest of those by which it chose the `assigned` ones, and `inputs`
    one of the run's inputs.
    """

    cell: str
    index: int
    count: int
    unit: Literal["test", "entry"] = "test"
    allow_no_tests: bool = False
    requires_world: bool = False
    durations: str = ""
    inputs: str = ""
    collected: list[str] | None = None
    assigned: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not (isinstance(self.index, int) and isinstance(self.count, int) and 1 <= self.index <= self.count <= 256):
            raise ValueError("its shard has no valid number")
        if not all(isinstance(each, str) for each in (self.cell, *(self.collected or ()), *self.assigned)):
            raise ValueError("its shard has an id that is no text")


@dataclass(frozen=True)
class CellResult:
    """How one cell ended, as its result.json says. docs/results.md describes the keys."""

    suite: str
    cell: str
    matrix: dict[str, Any]
    commit: str
    run: str
    attempt: int
    verdict: Outcome
    reason: Reason
    message: str
    # A digest of the tracked files as they were, with or without a commit. Empty where that is unknown.
    source: str = ""
    # When the run began, in epoch seconds. It tells apart runs that were given the same id.
    began: float = 0.0
    # By name. One that does not apply is absent.
    checks: dict[str, Check] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    # It passed, or nothing but its baselines kept it from passing.
    recordable: bool = False
    # `--local` took it off its own node type.
    moved: bool = False
    shard: ShardResult | None = None
    # The ids that `--test` narrowed it to. With any, it is no result for the whole cell.
    only_tests: list[str] = field(default_factory=list)
    culprit_rank: int | None = None
    # The culprit's last lines or traceback; after a timeout, the ranks' stacks.
    excerpt: str = ""
    # {rank: what differs}, for the ranks at fault whose error is not that of `excerpt`.
    other_errors: dict[str, str] = field(default_factory=dict)
    ranks: list[RankResult] = field(default_factory=list)
    tests: list[TestResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The reason of each earlier try. `flaky`: one of them was the job's own failure, and this one passed.
    earlier_tries: list[str] = field(default_factory=list)
    flaky: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    # What Docker or podman ran. There are several if a tag meant different images on different nodes.
    image_digests: list[str] = field(default_factory=list)
    # Whether coverage was asked for, where the nodes had the checkout, and {rank: why it has no coverage}.
    measured: bool = False
    checkouts: list[str] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)
    # Paths on the nodes of modules that ran with other content than the checkout's, and so add nothing to its coverage.
    other_copies: list[str] = field(default_factory=list)
    fail_under: float | None = None
    rehearse: str = ""
    cleanup: Cleanup = "pending"
    # By phase, in order: pool, start, setup, run, collect.
    seconds: dict[str, float] = field(default_factory=dict)
    node_seconds: float = 0.0
    cost: float | None = None
    currency: str = "USD"

    def write(self, folder: Path) -> None:
        text = json.dumps({"version": 1, **asdict(replace(self, tests=[]))}, indent=2)
        # A line for each test, since `asdict` and `indent` are slow for thousands.
        if lines := ",\n".join(f"    {json.dumps(vars(test))}" for test in self.tests):
            text = text.replace('\n  "tests": []', f'\n  "tests": [\n{lines}\n  ]')
        write_atomically(folder / FILE_NAME, text + "\n")

    @classmethod
    def read(cls, path: Path) -> CellResult:
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] != 1:
                raise ValueError(f"it has version {stored['version']}; upgrade muster")
            stored["verdict"], stored["reason"] = Outcome(stored["verdict"]), Reason(stored["reason"])
            stored["ranks"] = [known_fields(RankResult, each) for each in stored.get("ranks", [])]
            stored["tests"] = [known_fields(TestResult, each) for each in stored.get("tests", [])]
            stored["checks"] = {name: known_fields(Check, each) for name, each in stored.get("checks", {}).items()}
            stored["metrics"] = {name: known_fields(Metric, each) for name, each in stored.get("metrics", {}).items()}
            stored["shard"] = known_fields(ShardResult, stored["shard"]) if stored.get("shard") else None
            return known_fields(cls, stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BadInput(Problem(f"not a result that this muster can read: {error}", Place(str(path)))) from error


def known_fields(record: type[_Record], stored: dict[str, Any]) -> _Record:
    """Makes a dataclass from stored JSON, leaving out the keys that this version does not know."""
    names = record.__dataclass_fields__  # type: ignore[attr-defined]
    return record(**{key: value for key, value in stored.items() if key in names})


_EXIT_CODES = {
    Outcome.PASSED: 0,
    Outcome.FAILED: 1,
    Outcome.TIMED_OUT: 1,
    Outcome.CANCELLED: 130,
    Outcome.INFRASTRUCTURE: 3,
}


def worst_exit_code(codes: Iterable[int]) -> int:
    """Returns the code that matters most. A fault of the infrastructure outranks a cancel, and that a failed test."""
    return max(codes, key=[0, 1, 2, 130, 3].index, default=0)


def exit_code(results: Iterable[CellResult]) -> int:
    """Returns the exit code for these results.

    Nodes that could not be deleted count as a fault of the infrastructure.
    """
    return worst_exit_code(3 if each.cleanup == "failed" else _EXIT_CODES[each.verdict] for each in results)
