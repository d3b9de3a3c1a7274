"""Writes junit.xml, with a suite for each cell over all its shards, and a case for each test over all its ranks."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from junitparser import Error, Failure, JUnitXml, Properties, Property, Skipped, TestCase, TestSuite
from junitparser.xunit2 import FlakyFailure

from muster.agent.reasons import Outcome
from muster.core.console.text import clipped, printable
from muster.core.files import write_atomically
from muster.model.result import CellResult, TestResult
from muster.report import shards
from muster.report.wording import axis_value, failed_tests, failure_line

FILE_NAME = "junit.xml"
_MAX_TEXT = 100_000


def write_cell(result: CellResult, cell_folder: Path) -> None:
    write_merged([result], [], cell_folder)


def write_merged(
    results: Sequence[CellResult],
    missing: Sequence[str],
    folder: Path,
    problems: Mapping[str, int] | None = None,
    proofs: Sequence[shards.Proof] = (),
) -> None:
    """Writes junit.xml. `problems` is whatever else makes the run red, as {message: exit code}."""
    document = JUnitXml("muster")
    of_cells = {proof.cell: proof for proof in proofs}
    suites = [*(_suite(group, of_cells) for group in shards.by_cell(results)), *map(_missing_suite, missing)]
    if problems:
        suites.append(_run_suite(problems))
    for suite in suites:
        document.append(suite)
    document.update_statistics()
    written = io.BytesIO()
    document.write(written)
    write_atomically(folder / FILE_NAME, written.getvalue().decode() + "\n")


def _suite(group: Sequence[CellResult], proofs: Mapping[str, shards.Proof]) -> Any:
    """Returns the suite of one cell, or of its shards, whose properties are those of the one that did worst."""
    worst = max(group, key=lambda each: (each.verdict is not Outcome.PASSED, each.attempt))
    proof = proofs.get(worst.shard.cell) if worst.shard else None
    suite = TestSuite(printable(proof.cell) if proof else worst.cell)
    properties = {
        **{name: getattr(worst, name) for name in ("suite", "commit", "attempt", "verdict", "reason")},
        **{f"matrix.{axis}": axis_value(value) for axis, value in worst.matrix.items()},
        **{f"check.{name}": _weakest(name, group) for result in group for name in result.checks},
        **({"check.shards": proof.state, "shards": proof.detail} if proof else {}),
        **({"only-tests": " ".join(worst.only_tests)} if worst.only_tests else {}),
        **{f"version.{package}": version for package, version in worst.versions.items()},
    }
    for name, value in properties.items():
        suite.add_property(printable(name), printable(str(value)))
    cases = [_test_case(test) for test in shards.tests_of(group)]
    has_tests = bool(cases)
    for result in group:
        # Whoever reads only this file must not see green where the cell is red.
        blamed_on_tests = result.verdict in (Outcome.FAILED, Outcome.TIMED_OUT) and failed_tests(result)
        if not has_tests or (result.verdict is not Outcome.PASSED and not blamed_on_tests):
            cases.append(_job_case(result))
        if result.cleanup == "failed":
            cases.append(TestCase("cleanup", result.cell, 0))
            cases[-1].result = [Error("the job or its nodes could not be deleted", "cleanup")]
    suite.add_testcases(cases)
    return suite


def _weakest(check: str, group: Sequence[CellResult]) -> str:
    states = [result.checks[check].state for result in group if check in result.checks]
    return next((state for state in ("failed", "unproven", "off") if state in states), states[0])


def _test_case(test: TestResult) -> Any:
    # As pytest's own --junitxml splits an id.
    path, bracket, parameters = printable(test.id).partition("[")
    names = path.split("::")
    names[0] = names[0].replace("/", ".").removesuffix(".py")
    case = TestCase(names[-1] + bracket + parameters, ".".join(names[:-1]), round(test.seconds, 3))
    pairs = list(test.properties)
    if test.flaky:
        pairs.append(["flaky", test.message])
    if pairs:
        properties = Properties()
        for name, value in pairs:
            properties.add_property(Property(printable(name), printable(value)))
        case.append(properties)
    if test.outcome == "failed":
        case.result = [_explained(Failure(printable(failure_line(test))), test.text)]
    elif test.outcome == "skipped":
        case.result = [Skipped(printable(test.message))]
    elif test.flaky and test.text:
        case.append(_explained(FlakyFailure(printable(test.message)), test.text))
    return case


def _job_case(result: CellResult) -> Any:
    case = TestCase("job", result.cell, round(result.seconds.get("run", 0), 3))
    if result.verdict is not Outcome.PASSED:
        kind = Failure if result.verdict in (Outcome.FAILED, Outcome.TIMED_OUT) else Error
        case.result = [_explained(kind(printable(result.message), str(result.reason)), result.excerpt)]
    return case


def _missing_suite(cell: str) -> Any:
    suite, case = TestSuite(printable(cell)), TestCase("job", printable(cell), 0)
    case.result = [Error("the cell was planned, and has no result", "no-result")]
    suite.add_testcase(case)
    return suite


def _run_suite(problems: Mapping[str, int]) -> Any:
    suite = TestSuite("muster")
    for number, (message, exit_code) in enumerate(problems.items(), 1):
        case = TestCase("run" if number == 1 else f"run-{number}", "muster", 0)
        kind = Failure if exit_code == 1 else Error
        case.result = [kind(printable(message), "run")]
        suite.add_testcase(case)
    return suite


def _explained(outcome: Any, text: str) -> Any:
    outcome.text = clipped(printable(text), _MAX_TEXT)
    return outcome
