"""Keeps a rank's pytest in step with the other ranks', and tells the agent each result as it happens."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from collections.abc import Generator
from typing import Any

import pytest

_MAX_TEXT = 40_000


def pytest_addoption(parser: Any, pluginmanager: Any) -> None:
    # Taken out of the environment: a pytest that a test starts, as Lightning does, is not a rank.
    if channel := os.environ.pop("MUSTER_PYTEST_CHANNEL", None):
        pluginmanager.register(Rank(int(channel)), "muster-rank")


class Rank:
    def __init__(self, channel: int) -> None:
        os.set_inheritable(channel, False)
        self._socket = socket.socket(fileno=channel)
        self._replies = self._socket.makefile("rb")
        self._pid = os.getpid()
        self._console = os.dup(2)
        self._root = os.getcwd()
        self._done = set(json.loads(self._replies.readline())["done"])
        self._began = time.monotonic()
        self._saving = 0.0
        self._dismissed = False
        self._item: Any = None
        self._skipped: str | None = None
        self._failure = ""
        self._place: tuple[str, int | None] = ("", None)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, None]:
        if hasattr(config.option, "numprocesses"):  # xdist's workers would take the tests in any order
            config.option.numprocesses, config.option.dist = 0, "no"
        yield

    def pytest_collectreport(self, report: Any) -> None:
        test = report.nodeid or "collection"
        if report.failed and test not in self._done:
            message = (report.longreprtext.strip().splitlines() or [""])[-1].lstrip("E ")
            self._report(test, "failed", message=message, text=report.longreprtext, file=str(report.fspath))
        elif report.skipped:
            self._report(test, "skipped", message=_skip_reason(report))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        yield
        items[:] = [item for item in items if item.nodeid not in self._done]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Generator[None, Any, None]:
        tests = [item.nodeid for item in session.items]
        self._send(type="collected", tests=tests, maxfail=session.config.getoption("maxfail") or 0)
        yield
        if not self._dismissed:
            self._meet(None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
        self._save_coverage()
        if not self._meet(item.nodeid):
            self._dismissed = True
            pytest.exit("muster ends this launch", returncode=1 if item.session.testsfailed else 0)
        self._item, self._skipped, self._failure = item, None, ""
        self._place = file, line = self._place_of(item)
        self._send(type="started", test=item.nodeid, file=file, line=line)
        started = time.monotonic()
        outcome = yield
        if not self._failure and outcome.excinfo is None:
            verdict = "passed" if self._skipped is None else "skipped"
            self._report(item.nodeid, verdict, seconds=time.monotonic() - started, message=self._skipped or "")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Generator[None, Any, None]:
        if call.excinfo:
            lines = [entry.lineno + 1 for entry in call.excinfo.traceback if str(entry.path) == str(item.fspath)]
            self._place = (self._place[0], lines[-1] if lines else self._place[1])
        yield

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped and not hasattr(report, "context"):  # a subtest's skip is not the test's
            self._skipped = _skip_reason(report)
        if not report.failed:
            return
        crash = getattr(report.longrepr, "reprcrash", None)
        message = crash.message if crash else report.longreprtext.strip()
        file, line = self._place
        self._failure += f"{report.when} {line} {crash and (os.path.basename(crash.path), crash.lineno)};"
        os.write(self._console, f"\nFAILED {report.nodeid}\n{report.longreprtext}\n".encode(errors="replace"))
        details = {"seconds": report.duration, "message": message, "text": report.longreprtext}
        self._report(report.nodeid, "failed", file=file, line=line, **details)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, config: Any) -> Generator[None, Any, None]:
        if self._item is not None:
            config.option.tbstyle = "no"  # each traceback has been printed already
        yield

    def _meet(self, test: str | None) -> bool:
        self._send(type="meet", test=test, failure=self._failure)
        return bool(json.loads(self._replies.readline() or "{}").get("go"))

    def _save_coverage(self) -> None:
        """So that a crash loses only its own test's lines, at a bounded share of the time."""
        hook, started = sys.modules.get("muster_hook"), time.monotonic()
        if hook and self._saving < 2 + (started - self._began) / 20:
            hook.save_coverage(True)
            self._saving += time.monotonic() - started

    def _place_of(self, item: Any) -> tuple[str, int | None]:
        line = item.location[1]
        return os.path.relpath(str(item.fspath), self._root), None if line is None else line + 1

    def _report(self, test: str, outcome: str, message: str, text: str = "", **fields: Any) -> None:
        self._send(type="reported", test=test, outcome=outcome, message=_cut(message), text=_cut(text), **fields)

    def _send(self, **message: Any) -> None:
        if os.getpid() == self._pid:  # not from a fork that a test made
            self._socket.sendall(json.dumps(message).encode() + b"\n")


def _skip_reason(report: Any) -> str:
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}".rstrip(": ")
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
    return str(reason).removeprefix("Skipped: ")


def _cut(text: str) -> str:
    """Between lines, so that no secret is cut in two before it is masked."""
    if len(text) <= _MAX_TEXT:
        return text
    start, end = text[: _MAX_TEXT // 4].rpartition("\n")[0], text[-_MAX_TEXT // 2 :].partition("\n")[2]
    return f"{start}\n[the rest is in the rank's log]\n{end}"
