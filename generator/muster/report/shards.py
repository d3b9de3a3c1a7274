"""Proves that the shards of a cell together ran each of its tests exactly once, and joins them for the reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from muster.agent.reasons import Outcome
from muster.core.console.text import counted, one_line
from muster.model.plan import Shard
from muster.model.result import CellResult, ShardResult, State, TestResult

_FAILED, _NO_EVIDENCE = 1, 3
_WORST_FIRST = ("failed", "passed", "skipped")
_RUN_AGAIN = "Run all its shards again"


@dataclass(frozen=True)
class Proof:
    """What the shards of one cell show together. An `exit_code` makes the run red, if its cells do not already."""

    cell: str
    state: State
    detail: str
    exit_code: int = 0

    def __str__(self) -> str:
        return f"{self.cell}: {self.detail}"


def by_cell(results: Iterable[CellResult]) -> list[list[CellResult]]:
    """Returns the results in groups: the shards of one cell together, and any other alone."""
    groups: dict[tuple[str, int], list[CellResult]] = {}
    for result in results:
        key = (result.shard.cell, result.shard.count) if result.shard else (result.cell, 0)
        groups.setdefault(key, []).append(result)
    return list(groups.values())


def tests_of(group: Sequence[CellResult]) -> list[TestResult]:
    """Returns a group's tests, each once. Every shard reports a module that was skipped or could not be collected."""
    tests: dict[str, TestResult] = {}
    for test in (test for result in group for test in result.tests):
        tests[test.id] = min(tests.get(test.id, test), test, key=lambda each: _WORST_FIRST.index(each.outcome))
    return list(tests.values()) if group[1:] else group[0].tests


def incomplete_suites(results: Sequence[CellResult]) -> set[str]:
    """Returns the suites of which a cell lacks a shard, or ran only the tests of `--test`."""
    lacking = (group[0] for group in by_cell(results) if group[0].shard and len(group) < group[0].shard.count)
    return {each.suite for each in lacking} | {each.suite for each in results if each.only_tests}


def prove(results: Sequence[CellResult], missing: Collection[str], *, partial: bool) -> list[Proof]:
    """Returns a proof for each cell that was split. With `partial`, a shard that was not planned may be absent."""
    return [_prove(group, missing, partial) for group in by_cell(results) if group[0].shard]


def _prove(group: Sequence[CellResult], missing: Collection[str], partial: bool) -> Proof:
    shards = sorted(((each.shard, each) for each in group if each.shard), key=lambda pair: pair[0].index)
    cell, count = shards[0][0].cell, shards[0][0].count
    if fault := _differing_inputs(shards) or _differing_collections(shards) or _run_twice(shards):
        return Proof(cell, "failed", fault, _FAILED)
    present = [shard.index for shard, _ in shards]
    if absent := [index for index in range(1, count + 1) if index not in present]:
        # The report names a planned cell without a result anyway.
        unplanned = [index for index in absent if Shard(cell, index, count).id not in missing]
        if unplanned and not partial:
            advice = "Run them all, or give --partial to report only the others"
            return Proof(cell, "unproven", f"{_named(unplanned)} of {count} left no result. {advice}", _NO_EVIDENCE)
        return Proof(cell, "unproven", f"this covers only {_named(present)} of {count}, and proves nothing of the rest")
    if red := [shard.index for shard, result in shards if result.verdict is not Outcome.PASSED]:
        if all(shard.collected for shard, _ in shards) and not _never_run(shards):
            return Proof(cell, "proven", _each_once(shards))
        return Proof(
            cell, "unproven", f"{_named(red)} of {count} did not pass, and not every test is known to have run"
        )
    if fault := _never_run(shards) or _lacking_in_all(shards):
        return Proof(cell, "failed", fault, _FAILED)
    return Proof(cell, "proven", _each_once(shards))


_Shards = Sequence[tuple[ShardResult, CellResult]]


def _each_once(shards: _Shards) -> str:
    first = shards[0][0]
    number = len(first.collected or ())
    what = counted(number, "test") if first.unit == "test" else f"{number:,} entries of `pytest-each`"
    return f"{what} ran, each in exactly one of {first.count} shards"


def _differing_inputs(shards: _Shards) -> str | None:
    first = shards[0][0]
    other = next((shard for shard, _ in shards if shard.inputs != first.inputs), None)
    return f"shards {first.index} and {other.index} were given different inputs. {_RUN_AGAIN}" if other else None


def _differing_collections(shards: _Shards) -> str | None:
    # A pytest that broke has collected nothing, and its own cell says why.
    seen = [shard for shard, result in shards if shard.collected or result.verdict is Outcome.PASSED]
    for other in seen[1:]:
        for one, another in ((seen[0], other), (other, seen[0])):
            if extra := Counter(one.collected) - Counter(another.collected):
                return (
                    f"its shards collected different tests: shard {one.index} has {_some(extra)}, and shard "
                    f"{another.index} does not. Tests and their parameters must not depend on the node or on chance"
                )
    return None


def _ran(shard: ShardResult, result: CellResult) -> Counter[str]:
    """Returns what a shard ran. Ids are counted, since masking a secret can make two alike."""
    if shard.unit == "entry":
        # A pass shows that each entry had its launch.
        return Counter(shard.assigned if result.verdict is Outcome.PASSED else ())
    return Counter(test.id for test in result.tests) & Counter(shard.collected)


def _collected(shards: _Shards) -> Counter[str]:
    return Counter(next(filter(None, (shard.collected for shard, _ in shards)), ()))


def _all_runs(shards: _Shards) -> Counter[str]:
    runs: Counter[str] = Counter()
    for shard, result in shards:
        runs.update(_ran(shard, result))
    return runs


def _run_twice(shards: _Shards) -> str | None:
    if not (twice := _all_runs(shards) - _collected(shards)):
        return None
    where = [shard.index for shard, result in shards if min(twice) in _ran(shard, result)]
    return f"{_some(twice)} ran in more than one shard, the first in {_named(where)}. {_why_splits_differ(shards)}"


def _never_run(shards: _Shards) -> str | None:
    if not (never := _collected(shards) - _all_runs(shards)):
        return None
    if owners := [shard.index for shard, _ in shards if min(never) in shard.assigned]:
        return f"{_some(never)} ran in no shard, although {_named(owners)} was to run it"
    return f"{_some(never)} ran in no shard. {_why_splits_differ(shards)}"


def _why_splits_differ(shards: _Shards) -> str:
    first, result = shards[0]
    for other, of_other in shards:
        if other.durations != first.durations:
            same_start = (result.run, result.attempt) == (of_other.run, of_other.attempt)
            when = "" if same_start else ", in different runs or attempts"
            return f"Shards {first.index} and {other.index} were split by different `durations`{when}. {_RUN_AGAIN}"
    return _RUN_AGAIN


def _lacking_in_all(shards: _Shards) -> str | None:
    """Says what a cell has to show, and none of its shards has."""
    results, first = [result for _, result in shards], shards[0][0]
    if not (first.allow_no_tests or any(test.outcome == "passed" for test in tests_of(results))):
        what = "no test passed in any shard" if first.collected else "no shard collected a test"
        return f"{what}; set `allow-no-tests` if that is as meant"
    worlds = [result.checks["world"] for result in results if "world" in result.checks]
    if first.requires_world and worlds and not any(check.state == "proven" for check in worlds):
        return f"the job requires the `world` check, and no shard proved it: {worlds[0].detail}"
    return None


def _some(tests: Counter[str]) -> str:
    return one_line(min(tests), 300) + (f" and {len(tests) - 1:,} more" if len(tests) > 1 else "")


def _named(indexes: Sequence[int]) -> str:
    return f"shard{'s' if indexes[1:] else ''} {', '.join(map(str, indexes))}"
