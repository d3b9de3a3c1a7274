"""Reads the JUnit files that a job wrote itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from muster.agent.events import Event, FilesGathered, JUnitRead, Notice
from muster.agent.harvest import JUNIT
from muster.verdict.evidence import Evidence

_SHARED = (
    "a node's ranks all wrote {}, which shows only the last one's tests. "
    "Give each its own file, as in `junit-$RANK.xml`, and name them with `junit`"
)


def read_gathered(evidence: Evidence, nodes: Mapping[int, Path]) -> Iterator[Event]:
    """Reads the files that the nodes gathered. `nodes` are the runner's copies of their folders."""
    done = {(each.node, each.file) for each in evidence.all(JUnitRead)}
    ranks = evidence.deciding_ranks_by_node()
    for gathered in evidence.all(FilesGathered):
        files = list(dict.fromkeys(file for files in gathered.junit.values() for file in files))
        shared = len(ranks[gathered.node]) > 1 and len(files) == 1
        for file in (each for each in files if (gathered.node, each) not in done):
            with contextlib.suppress(OSError), (nodes[gathered.node] / JUNIT / file).open("rb") as stream:
                yield read_junit(gathered.node, file, stream, shared=shared)
            if shared and not any(map(str.isdigit, file)):
                yield Notice(_SHARED.format(file))


def read_junit(node: int, file: str, stream: IO[bytes], *, prefix: str = "", shared: bool = False) -> JUnitRead:
    """Reads one JUnit file into an event.

    `prefix` goes before each test's id. A `shared` file may end in the rest of another rank's longer report.
    """
    try:
        root = _first_document(stream) if shared else ElementTree.parse(stream).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        return JUnitRead(node, file, error=str(error))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    if root.tag not in ("testsuite", "testsuites"):
        return JUnitRead(node, file, error=f"it starts with <{root.tag}>, and not with <testsuites>")
    by_element = {each: _case(each, prefix) for each in root.iter("testcase")}
    unlisted = []
    for suite in root.iter("testsuite"):
        if suite.get("tests") and (suite.get("name") == "pytest" or root.get("name") == "pytest tests"):
            unlisted += _apply_pytests_count(suite, [by_element[each] for each in suite.findall("testcase")], prefix)
    cases = [*by_element.values(), *unlisted]
    if not any(each["outcome"] == "failed" for each in cases):
        cases += _failures_of_suites(root, prefix)
    return JUnitRead(node, file, cases)


def _first_document(stream: IO[bytes]) -> Element:
    """Parses up to the end of the root element, and ignores whatever follows it."""
    parsed = ElementTree.iterparse(stream, ("start", "end"))
    root: Element = next(parsed)[1]
    next(element for _, element in parsed if element is root)
    return root


def _case(case: Element, prefix: str) -> dict[str, Any]:
    """Returns the fields of a TestResult for one <testcase>."""
    if not case.get("name"):  # what pytest writes for the test in which it was interrupted
        return {"id": prefix or "(unnamed)", "outcome": "failed", "message": "the run was interrupted in a test"}
    failures = [*case.findall("failure"), *case.findall("error")]
    reruns = [*case.findall("flakyFailure"), *case.findall("flakyError")]
    # GoogleTest and CTest say with an attribute that a test did not run.
    skipped = case.findall("skipped") or case.get("status") in ("notrun", "disabled")
    failed = failures or case.get("status") in ("fail", "failed")
    explanation = next(iter([*failures, *case.findall("skipped"), *reruns]), Element(""))
    if failed:
        outcome = "failed"
    elif skipped:
        outcome = "skipped"
    else:
        outcome = "passed"
    return {
        "id": "::".join(filter(None, (prefix, case.get("classname"), case.get("name")))),
        "outcome": outcome,
        "seconds": _number(case.get("time")),
        "message": explanation.get("message", ""),
        "text": "\n\n".join(each.text or "" for each in failures),
        "flaky": bool(reruns),
        "properties": [[each.get("name", ""), each.get("value", "")] for each in case.iter("property")],
    }


def _apply_pytests_count(suite: Element, cases: list[dict[str, Any]], prefix: str) -> list[dict[str, Any]]:
    """Corrects the cases of a suite by pytest's count of its passes, and returns a case for passes that none shows.

    pytest writes what looks like a pass for a try that was repeated, and for a test whose body did not run. It writes
    a skip for a test of which one subtest was skipped.
    """
    counted = _number(suite.get("tests")) - sum(_number(suite.get(each)) for each in ("failures", "errors", "skipped"))
    passed = [each for each in cases if each["outcome"] == "passed"]
    if any(each["outcome"] == "failed" for each in cases):
        return []
    if counted > 0 and not passed:
        message = "pytest counts passed subtests in tests that it lists as skipped"
        return [{"id": "::".join(filter(None, (prefix, "subtests"))), "outcome": "passed", "message": message}]
    if len(passed) > counted:
        last_tries = {each["id"]: each for each in cases}
        for case in passed:
            if (last := last_tries[case["id"]]) is not case:
                last["flaky"] = True
                case.update(outcome="skipped", message=last["message"])
            elif counted <= 0:
                case.update(outcome="skipped", message="its body did not run")
    return []


def _failures_of_suites(root: Element, prefix: str) -> Iterator[dict[str, Any]]:
    """Yields a failed case for each suite with a failure. Some runners count a crash outside any test only there."""
    for suite in root.iter("testsuite"):
        failures = [*suite.findall("failure"), *suite.findall("error")]
        if failures or _number(suite.get("failures")) or _number(suite.get("errors")):
            message = "".join(each.get("message", "") for each in failures[:1]) or "the suite counts failures or errors"
            name = "::".join(filter(None, (prefix, suite.get("name") or "suite")))
            yield {"id": name, "outcome": "failed", "message": message}


def _number(text: str | None) -> float:
    try:
        number = float(text or 0)
    except ValueError:
        return 0.0
    return number if 0 <= number < float("inf") else 0.0
