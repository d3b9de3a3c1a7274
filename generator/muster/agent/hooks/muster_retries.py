"""Tells node 0 when it would prove nothing to repeat only the tests that failed.

pytest lays the failed teardown of a shared fixture at the door of whichever test ran last. That test may not use the
fixture, and would then pass by itself.
"""

from __future__ import annotations

import atexit
import enum
from collections.abc import Generator
from typing import Any

import pytest

_SHARED_TEARDOWN = "the teardown of a class, a module or the session did not end well"
_AT_THE_END = "pytest failed at the end of its session"
_ExitCode = enum.IntEnum("_ExitCode", "TESTS_FAILED")

Wrapper = Generator[None, Any, None]


class RetryWatcher:
    """Watches for failures that are not one test's own. `agent` is the Agent of muster_pytest_agent.py."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._exit_code: int | None = None
        self._failures = 0
        self._objection = ""
        self._test_failed = self._tearing_down = False
        atexit.register(self._at_exit)

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._object("pytest could not collect them all")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> Wrapper:
        plugins = session.config.pluginmanager
        if plugins.has_plugin("dsession"):
            self._object("xdist's workers choose their own tests")
        if getattr(getattr(plugins.get_plugin("_cov"), "options", None), "cov_fail_under", None):
            self._object("pytest-cov's `fail-under` is about them all")
        yield

    def pytest_runtest_logstart(self) -> None:
        self._test_failed = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Wrapper:
        yield
        if fixturedef.scope != "function":
            # The last finalizer runs first. A fixture with parameters is torn down in a later test's set-up.
            request.addfinalizer(self._begin_shared_teardown)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: Any, nextitem: Any) -> Wrapper:
        if nextitem is None or nextitem.parent is not item.parent:
            self._begin_shared_teardown()
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Wrapper:
        outcome = yield
        failed = outcome.excinfo is not None or outcome.get_result().failed
        self._test_failed |= failed
        self._end_shared_teardown(failed)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._failures += report.failed

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> Wrapper:
        # An equal status that is another object shows whether anyone sets it, even to the 1 that it already is.
        usual = session.exitstatus
        session.exitstatus = marked = _ExitCode.TESTS_FAILED if usual == _ExitCode.TESTS_FAILED else usual
        outcome = yield
        if outcome.excinfo is not None:
            self._object(_AT_THE_END)
        elif session.exitstatus is marked and session.testsfailed <= self._failures:
            session.exitstatus = usual
        elif session.exitstatus:
            self._object("a plugin or a conftest failed pytest's session")
        self._end_shared_teardown(failed=False)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Wrapper:
        outcome = yield
        if outcome.excinfo is None:
            self._exit_code = int(outcome.get_result())
        else:  # as for a warning that `-W error` raises in the last collection of garbage
            self._object(_AT_THE_END)

    def _at_exit(self) -> None:
        """Says that pytest has ended in order. The tests' own handlers, which may yet fail the process, have run."""
        if self._exit_code is not None:
            self._agent.send(type="event", event="PytestEnded", exit_code=self._exit_code)
            self._agent.send(type="pytest-ended", exit_code=self._exit_code)

    def _begin_shared_teardown(self) -> None:
        # Said beforehand, for a crash or a hang. After a failure, a hang is only the wait for a rank that is behind.
        if not (self._tearing_down or self._test_failed or self._objection):
            self._agent.send(type="repeat-all", why=_SHARED_TEARDOWN)
        self._tearing_down = True

    def _end_shared_teardown(self, failed: bool) -> None:
        if self._tearing_down and failed:
            self._object(_SHARED_TEARDOWN)
        elif self._tearing_down and not self._objection:
            self._agent.send(type="repeat-all", why="")
        self._tearing_down = False

    def _object(self, why: str) -> None:
        if not self._objection:
            self._objection = why
            self._agent.send(type="repeat-all", why=why)
