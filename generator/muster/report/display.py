"""Shows results on the console, and failed tests as GitHub's annotations."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from muster.agent.reasons import Outcome
from muster.core import console
from muster.core.console import github
from muster.core.console.text import clipped, duration, one_line, printable, styled
from muster.core.errors import Place
from muster.model.result import CellResult, TestResult
from muster.report import metrics, wording

_MAX_TESTS_IN_FULL = 10
_MAX_TEXT = 12_000
_VERDICT_STYLES = {"passed": "green", "flaky": "yellow", "cancelled": "yellow", "infrastructure": "magenta"}
_STATUS_WORDS = {
    "failed": "failed",
    "victim": "only lost a peer",
    "stopped": "stopped by muster",
    "lost": "not heard from",
}


def show_cell(result: CellResult, *, annotate: bool = True) -> None:
    """Shows how a cell ended: the cause first, then the evidence, then what to do."""
    console.phase(None)
    checks = wording.checks_line(result)
    if result.verdict is Outcome.PASSED:
        details = filter(None, [wording.count_outcomes(result.tests), duration(sum(result.seconds.values()))])
        console.info(f"{_verdict(wording.verdict_word(result))} {result.cell} ({'; '.join(details)}) {checks}".rstrip())
    else:
        tell = console.error if annotate else console.info
        tell(f"{result.cell}: {result.verdict} ({result.reason}): {result.message}")
        _show_evidence(result)
        if checks:
            console.info(f"  Checks {checks}")
    for test in [each for each in result.tests if each.flaky and each.text][:_MAX_TESTS_IN_FULL]:
        console.info(f"  {styled('FLAKY', 'yellow')} {one_line(test.id)} - {one_line(test.message, 300)}")
        console.info(_quoted(test.text))
    for remark in (*metrics.lines(result), *wording.remarks(result)):
        console.info(f"  {remark}")
    if result.verdict is not Outcome.PASSED and result.rehearse:
        console.info(f"  {wording.repeat_advice(result)}: {result.rehearse}")


def _show_evidence(result: CellResult) -> None:
    if excerpt := wording.own_excerpt(result):
        console.info(_quoted(excerpt))
    for index, test in enumerate(wording.failed_tests(result)):
        console.info(f"  {styled('FAILED', 'red')} {one_line(test.id)} - {one_line(wording.failure_line(test), 300)}")
        if test.text and index < _MAX_TESTS_IN_FULL:
            console.info(_quoted(test.text))
        if test.rehearse and index < _MAX_TESTS_IN_FULL:
            console.info(f"  To run just this test: {test.rehearse}")
    for status, words in _STATUS_WORDS.items():
        if ranks := [each.name or each.rank for each in result.ranks if each.status == status]:
            console.info(f"  {words.capitalize()}: {wording.ranks_named(ranks)}")


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}".rstrip() for line in clipped(printable(text).strip("\n"), _MAX_TEXT).split("\n"))


def _verdict(word: str) -> str:
    return styled(word, _VERDICT_STYLES.get(word, "red"))


def show_table(results: Sequence[CellResult], missing: Sequence[str], coverage: Mapping[str, str]) -> None:
    """Shows a table with a row for each cell. `coverage` has each cell's percentage."""
    rows = [
        [
            result.cell,
            _verdict(wording.verdict_word(result)),
            wording.count_outcomes(result.tests),
            f"{coverage[result.cell]}%" if result.cell in coverage else "",
            duration(sum(result.seconds.values())),
            wording.money(result.cost, result.currency),
            _why(result),
        ]
        for result in results
    ]
    rows += [[one_line(cell), _verdict("no result"), "", "", "", "", ""] for cell in missing]
    if rows:
        header = [styled(name, "bold") for name in ("cell", "verdict", "tests", "coverage", "time", "cost", "why")]
        console.show("\n" + console.table(rows, header))


def show_metrics(results: Sequence[CellResult]) -> None:
    """Shows a table with a row for each metric of each cell."""
    if rows := [
        [*row[:-1], styled(row[-1], "green" if row[-1] == "proven" else "red")] for row in metrics.rows(results)
    ]:
        console.show("\n" + console.table(rows, [styled(name, "bold") for name in metrics.COLUMNS]))


def _why(result: CellResult) -> str:
    parts = [wording.gaps(result) if result.verdict is Outcome.PASSED else str(result.reason)]
    if result.culprit_rank is not None:
        parts.append(f"rank {result.culprit_rank}")
    if result.cleanup == "failed":
        parts.append("NOT DELETED")
    return ", ".join(filter(None, parts))


def annotate_tests(results: Sequence[CellResult], root: Path) -> None:
    """Puts one annotation on each failed test's line, however many cells it failed in."""
    failures: dict[str, list[tuple[str, TestResult]]] = {}
    for result in results:
        for test in wording.failed_tests(result):
            failures.setdefault(test.id, []).append((result.cell, test))
    for found in list(failures.values())[: github.MAX_ANNOTATIONS]:
        cells, test = [cell for cell, _ in found], found[0][1]
        where = ", ".join(cells[:3]) + (f" and {len(cells) - 3} more" if len(cells) > 3 else "")
        message = clipped(printable(f"{wording.failure_line(test)}\nin {where}\n\n{test.text}").strip(), 3500)
        place = Place(_from_workspace(root, test.file), test.line) if test.file else None
        github.annotate("error", message, place, title=test.id)


def _from_workspace(root: Path, file: str) -> str:
    """Returns a file's path from the repository's root, since the project can be in a subfolder."""
    workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root).resolve()
    path = root.resolve() / file
    return path.relative_to(workspace).as_posix() if path.is_relative_to(workspace) else file
