"""Registers muster's plugins in a rank's pytest, and keeps that in step with the other ranks'.

Hooks run while a test's mocks are in force. So they use nothing from json, os or time but what was taken at the start.
"""

from __future__ import annotations

import fcntl
import importlib
import os
import sys
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .muster_pytest_agent import Agent
    from .muster_pytest_results import Results

_SECONDS_FOR_SAVES, _SHARE_FOR_SAVES = 2, 0.05

Wrapper = Generator[None, Any, None]


def pytest_addoption(parser: Any, pluginmanager: Any) -> None:
    # Taken out of the environment: a pytest that a test starts, as Lightning does, is not a rank.
    if channel := os.environ.pop("MUSTER_PYTEST_CHANNEL", None):
        line = os.environ.pop("MUSTER_PYTEST_LINE", channel)
        agent = importlib.import_module("muster_pytest_agent").Agent(int(channel), int(line))
        results = importlib.import_module("muster_pytest_results").Results(agent)
        pluginmanager.register(results, "muster-results")
        pluginmanager.register(importlib.import_module("muster_selection").Selection(agent), "muster-selection")
        pluginmanager.register(Lockstep(agent, results), "muster-rank")
        if agent.orders["may_retry"]:
            pluginmanager.register(importlib.import_module("muster_retries").RetryWatcher(agent), "muster-retries")
        if guard := getattr(sys.modules.get("muster_first_import"), "guard", None):
            pluginmanager.register(guard, "muster-preload")


def pytest_configure(config: Any) -> None:
    if paths := getattr(config, "workerinput", {}).get("muster_named_paths"):
        config.pluginmanager.register(importlib.import_module("muster_named_files").NamedFiles(paths))


class Lockstep:
    """Keeps this rank in step with the others: it waits for them before each test, unless xdist runs the tests."""

    def __init__(self, agent: Agent, results: Results) -> None:
        self._agent, self._results = agent, results
        self._store_port = os.environ.pop("MUSTER_PYTEST_STORE_PORT", None)
        self._environment, self._clock = os.environ, time.monotonic
        self._began, self._seconds_saving = self._clock(), 0.0
        self._dismissed = False
        self._collected_by_workers: dict[str, None] | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Wrapper:
        self._settle_xdist(config.option)
        self._settle_pytest_mpi(config.option)
        yield

    def _settle_pytest_mpi(self, options: Any) -> None:
        """Turns on the tests that pytest-mpi's `mpi` marks, which it would skip."""
        if "MUSTER_MPI" in self._environment and not any(getattr(options, e, True) for e in ("with_mpi", "only_mpi")):
            options.with_mpi = True
            self._notice("pytest-mpi's --with-mpi was turned on, since the ranks run under MPI")

    def _settle_xdist(self, options: Any) -> None:
        """Turns xdist's workers off, unless they are how the job starts its own ranks."""
        if not (getattr(options, "numprocesses", 0) or getattr(options, "tx", None)):
            return
        if options.dist == "each" and self._agent.orders["starts_own_workers"]:
            self._collected_by_workers = {}
            self._notice(
                "xdist's workers run the tests, so nodes are not kept in step and `test-timeout` does not apply"
            )
            return
        if options.dist == "each":
            self._notice("pytest's --dist=each was turned off. If it is to start the ranks, set `launcher: none`")
        else:
            self._notice("pytest-xdist's workers were turned off, since the ranks must run the tests in one order")
        options.numprocesses, options.dist, options.distload, options.tx = 0, "no", False, []

    def pytest_sessionstart(self, session: Any) -> None:
        config = session.config
        written = " ".join([*config.getini("addopts"), self._environment.get("PYTEST_ADDOPTS", "")])
        if "--capture" in written and "no" not in written.partition("--capture")[2][:3]:
            self._notice("`--capture` in addopts was turned off, so that a killed rank's output is not lost")
        if getattr(config.option, "basetemp", None) and hasattr(config, "_tmp_path_factory"):
            _empty_basetemp(config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if self._collected_by_workers is not None:
            self._collected_by_workers.update(dict.fromkeys(ids))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: Any) -> Wrapper:
        if self._collected_by_workers is None:
            self._tell_collected([item.nodeid for item in session.items], session)
        yield
        if self._collected_by_workers is not None:
            self._tell_collected(list(self._collected_by_workers), session)
        if not self._dismissed:
            self._meet(None)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Wrapper:
        self._save_coverage()
        if not self._meet(self._agent.short(item.nodeid)):
            self._dismissed = True
            pytest.exit("muster ends this launch", returncode=1 if item.session.testsfailed else 0)
        self._results.begin(item)
        outcome = yield
        if outcome.excinfo is None:
            self._results.end(item.nodeid)
        elif isinstance(outcome.excinfo[1], pytest.exit.Exception):
            self._results.end_by_exit(item.nodeid, str(outcome.excinfo[1]))

    def pytest_unconfigure(self) -> None:
        self._agent.close()

    def _notice(self, message: str) -> None:
        self._agent.send(type="notice", message=message)

    def _tell_collected(self, tests: list[str], session: Any) -> None:
        maxfail = session.config.getoption("maxfail") or 0
        self._agent.send(type="collected", tests=[self._agent.short(test) for test in tests], maxfail=maxfail)

    def _meet(self, test: str | None) -> bool:
        """Waits until all ranks have named their next test, or None at the end. Returns whether to run it.

        agent/stacks.py knows this method by its name.
        """
        answer = self._agent.ask(
            type="at-barrier", test=test, failure=self._results.last_failure, left_group=_left_torch_group()
        )
        if answer.get("own_store") and self._store_port:
            # torchrun's store keeps the addresses of a destroyed group, and the next group would read them.
            self._environment.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=self._store_port)
            self._store_port = None
        return bool(answer.get("go"))

    def _save_coverage(self) -> None:
        """Saves coverage, so that a crash loses only its own test's lines. It takes a bounded share of the time."""
        hook, started = sys.modules.get("muster_hook"), self._clock()
        if hook and self._seconds_saving < _SECONDS_FOR_SAVES + (started - self._began) * _SHARE_FOR_SAVES:
            hook.save_coverage(True)
            self._seconds_saving += self._clock() - started


def _empty_basetemp(config: Any) -> None:
    """Has pytest empty `--basetemp` now, one rank at a time. At its first use, that would take another rank's files."""
    parent = os.path.dirname(os.path.abspath(config.option.basetemp))
    if os.path.isdir(parent):
        lock = os.open(parent, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            config._tmp_path_factory.getbasetemp()
        finally:
            os.close(lock)


def _left_torch_group() -> bool:
    """Says whether this process has been in PyTorch's default group, and has destroyed it since."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    joined = getattr(sys.modules.get("muster_witness"), "joined_torch_group", False)
    return bool(joined and c10d and c10d.GroupMember.WORLD is None)
