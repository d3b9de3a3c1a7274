"""Tells the agent the outcome of each of a rank's tests as it happens.

It is called while a test's mocks are in force, under the rule that muster_pytest.py states.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .muster_pytest_agent import Agent

_MAX_TEXT = 40_000

Wrapper = Generator[None, Any, None]


class _Attempt:
    """What has been heard of one test, in this process or from one of xdist's workers."""

    def __init__(self, file: str, line: int | None) -> None:
        self.file, self.line = file, line
        self.seconds = 0.0
        self.failed = self.called = False
        self.skipped: str | None = None
        self.properties: list[list[str]] = []
        self.skipped_subtests: list[str] = []
        # Failures that pytest has made a report of, and that no plugin has published so far.
        self.withheld: list[Any] = []


class Results:
    """Turns pytest's reports into one outcome for each test."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._attempts: dict[tuple[str, str], _Attempt] = {}
        self._printed = False
        self._rootdir = ""
        # Where the last test failed. Ranks that differ in this have left their group in an unknown state.
        self.last_failure = ""

    def begin(self, item: Any) -> None:
        self.last_failure = ""
        self._begin("", item.nodeid, _path_of(item), item.location[1])

    def end(self, test: str, worker: str = "") -> None:
        attempt = self._attempts.pop((worker, test))
        if not attempt.failed:
            why = attempt.skipped
            if why is None and not attempt.called:
                why = "its body did not run"
            outcome = "passed" if why is None else "skipped"
            details: dict[str, Any] = {"properties": attempt.properties, "skipped_subtests": attempt.skipped_subtests}
            self._report(test, outcome, why or "", seconds=attempt.seconds, **details)

    def end_by_exit(self, test: str, reason: str) -> None:
        """Fails a test during which `pytest.exit` was called, since pytest makes no report of it."""
        attempt, message = self._attempts.pop(("", test)), f"pytest.exit was called: {reason}"
        self.last_failure += "exit;"
        self._report(test, "failed", message, message, file=attempt.file, line=attempt.line)

    def pytest_sessionstart(self, session: Any) -> None:
        self._rootdir = f"{getattr(session.config, 'rootpath', None) or session.config.rootdir}/"

    def pytest_collectreport(self, report: Any) -> None:
        test = report.nodeid or "collection"
        self._printed |= report.failed
        if report.failed and self._agent.short(test) not in self._agent.done:
            self._agent.show(f"ERROR {test}", report.longreprtext)
            message = (report.longreprtext.strip().splitlines() or [""])[-1].lstrip("E ")
            file = self._agent.short(self._rootdir + str(report.fspath)) if report.fspath else ""
            self._report(test, "failed", message, report.longreprtext, file=file)
        elif report.skipped:
            self._report(test, "skipped", _skip_reason(report))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: Any) -> Wrapper:
        """Reports a rerun. Whichever plugin does it, it is a second set-up after a failure that was never published."""
        attempt = self._attempts.get(("", item.nodeid))
        while attempt and attempt.withheld:
            self._report_failure(attempt, attempt.withheld.pop(0), "rerun")
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Wrapper:
        attempt = self._attempts.get(("", item.nodeid))
        if attempt and call.excinfo:
            lines = [entry.lineno + 1 for entry in call.excinfo.traceback if str(entry.path) == _path_of(item)]
            attempt.line = lines[-1] if lines else attempt.line
        outcome = yield
        if attempt and outcome.excinfo is None and outcome.get_result().failed:
            attempt.withheld.append(outcome.get_result())

    def pytest_runtest_logreport(self, report: Any) -> None:
        worker = getattr(getattr(getattr(report, "node", None), "gateway", None), "id", "")
        attempt = self._attempts.get((worker, report.nodeid)) or self._begin(
            worker, report.nodeid, self._rootdir + report.location[0], report.location[1]
        )
        is_subtest = hasattr(report, "context")
        if not is_subtest and isinstance(report.duration, (int, float)):
            attempt.seconds += report.duration
        attempt.called |= report.when == "call"
        attempt.properties = [[str(name), _cut(str(value))] for name, value in report.user_properties]
        if report.skipped and is_subtest:
            attempt.skipped_subtests.append(_subtest_heading(report))
        elif report.skipped:
            attempt.skipped = _skip_reason(report)
        elif report.failed or (worker and report.outcome == "rerun"):
            attempt.withheld = [each for each in attempt.withheld if each is not report]
            self._report_failure(attempt, report, report.outcome, worker)
        if worker and report.when == "teardown":
            self.end(report.nodeid, worker)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_report_header(self, config: Any) -> Wrapper:
        """Takes back muster's `-v`, for which Hypothesis, if only installed, is imported to name its profile."""
        config.option.verbose -= 1
        yield
        config.option.verbose += 1

    @pytest.hookimpl(hookwrapper=True, tryfirst=True, optionalhook=True)
    def pytest_terminal_summary(self, config: Any) -> Wrapper:
        if self._printed:
            config.option.tbstyle = "no"  # each traceback has been printed already
        yield

    def _begin(self, worker: str, test: str, path: str, line: int | None) -> _Attempt:
        attempt = self._attempts[worker, test] = _Attempt(self._agent.short(path), None if line is None else line + 1)
        self._agent.send(type="started", test=self._agent.short(test), file=attempt.file, line=attempt.line)
        return attempt

    def _report_failure(self, attempt: _Attempt, report: Any, outcome: str, worker: str = "") -> None:
        crash, text = getattr(report.longrepr, "reprcrash", None), report.longreprtext
        message = (f"[{worker}] " if worker else "") + (crash.message if crash else text.strip())
        text = _subtest_heading(report) + text if hasattr(report, "context") else text
        if outcome == "failed":
            attempt.failed = self._printed = True
            self.last_failure += f"{report.when} {attempt.line} {crash and (crash.path.split('/')[-1], crash.lineno)};"
        in_teardown = report.when == "teardown"
        self._agent.show(f"{outcome.upper()} {report.nodeid}{' in teardown' * in_teardown}", text)
        details = {"file": attempt.file, "line": attempt.line, "properties": attempt.properties}
        details["in_teardown"] = in_teardown
        self._report(report.nodeid, outcome, message, text, seconds=attempt.seconds, **details)

    def _report(self, test: str, outcome: str, message: str, text: str = "", **fields: Any) -> None:
        test = self._agent.short(test)
        self._agent.send(type="reported", test=test, outcome=outcome, message=_cut(message), text=_cut(text), **fields)


def _path_of(item: Any) -> str:
    return str(getattr(item, "path", None) or item.fspath)  # `path` came with pytest 7, and `fspath` can be turned off


def _subtest_heading(report: Any) -> str:
    """Returns the line that begins a failed subtest's text. By it, the judge knows the subtest again in a retry."""
    return f"In the subtest {report.head_line}:\n"


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}".rstrip(": ")
    reason = report.longrepr[2] if isinstance(report.longrepr, (tuple, list)) else str(report.longrepr)
    return str(reason).removeprefix("Skipped: ")


def _cut(text: str) -> str:
    """Shortens a text between lines, so that no secret is cut in two before it is masked."""
    if len(text) <= _MAX_TEXT:
        return text
    start, end = text[: _MAX_TEXT // 4].rpartition("\n")[0], text[-_MAX_TEXT // 2 :].partition("\n")[2]
    return f"{start}\n[the rest is in the rank's log]\n{end}"
