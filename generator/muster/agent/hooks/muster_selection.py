"""Chooses which of the tests that a rank's pytest has collected it is to run.

The runner's `selection` has `tests`, the ids of `--test`, or `shard`, with its `index`, `count` and `durations`.
"""

from __future__ import annotations

import importlib
import os
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest

_shares = importlib.import_module("muster_shares")
_NO_TESTS_COLLECTED = 5

Wrapper = Generator[None, Any, None]


class Selection:
    """Leaves out the tests that were not asked for, those of other shards, and those that have run already.

    `agent` is the Agent of muster_pytest_agent.py.
    """

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._left_some_out = False
        # For each of xdist's workers, the positions of the tests that it is to run.
        self._of_workers: dict[Any, list[int]] = {}

    def pytest_configure(self, config: Any) -> None:
        if names := self._agent.orders["selection"].get("tests"):
            starts = [str(getattr(config, "rootpath", "")), os.getcwd(), self._agent.orders["root"]]
            self._left_some_out |= importlib.import_module("muster_named_files").narrow(config, names, starts)

    # Only now has every plugin had its say in `pytest_collection_modifyitems`.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> Wrapper:
        items = list(session.items)
        for item in items:
            self._agent.note_rank_label(item)
        kept = set(self._choose([item.nodeid for item in items], session.config))
        if len(kept) < len(items):
            session.items[:] = [item for position, item in enumerate(items) if position in kept]
            session.config.hook.pytest_deselected(items=[e for position, e in enumerate(items) if position not in kept])
        yield

    def pytest_sessionstart(self, session: Any) -> None:
        """Deals with pytest-cov's threshold, which is meant for all of the tests."""
        options = getattr(session.config.pluginmanager.get_plugin("_cov"), "options", None)
        selection = self._agent.orders["selection"]
        if options and options.cov_fail_under and "tests" in selection:
            options.cov_fail_under = 0
        elif options and options.cov_fail_under and "shard" in selection:
            fix = "Give pytest --cov-fail-under=0, and set the job's `coverage.fail-under`"
            why = "pytest-cov's `fail-under` sees only one shard's tests, and may fail the shard for that"
            self._agent.send(type="notice", message=f"{why}. {fix}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: Any) -> None:
        # It was muster that left tests or files out. Whether any had to run here is for the runner to judge.
        if self._left_some_out and session.exitstatus == _NO_TESTS_COLLECTED:
            session.exitstatus = 0

    @pytest.hookimpl(hookwrapper=True, tryfirst=True, optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> Wrapper:
        """Shows the other plugins only the chosen tests. xdist's scheduler needs them all, to number them."""
        collected = list(ids)
        self._of_workers[node] = self._choose(collected, node.config)
        ids[:] = [collected[position] for position in self._of_workers[node]]
        yield
        ids[:] = collected

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: Any, log: Any) -> Any:
        """Has the workers of `--dist=each`, which collect for themselves, run only the chosen tests."""
        if not (self._agent.orders["selection"] or self._agent.done):
            return None
        of_workers, begun = self._of_workers, set()

        class ChosenForEach(importlib.import_module("xdist.scheduler").EachScheduling):  # type: ignore[misc]
            def schedule(self) -> None:
                for node, pending in self.node2pending.items():
                    if node not in begun and node in self.node2collection:
                        begun.add(node)
                        # A worker that replaces a dead one has been given the rest of its tests.
                        pending[:] = pending or of_workers[node]
                        node.send_runtest_some(list(pending))
                        node.shutdown()

        return ChosenForEach(config, log)

    def _choose(self, nodeids: Sequence[str], config: Any) -> list[int]:
        """Returns the positions of the tests to run, in their order, and tells the agent of the choice."""
        tests, selection = [self._agent.short(each) for each in nodeids], self._agent.orders["selection"]
        chosen = set(tests)
        if "tests" in selection:
            rootdir = str(getattr(config, "rootpath", None) or config.rootdir)
            starts = [os.getcwd(), self._agent.orders["root"]]
            found = {name: _named_by(name, chosen, rootdir, starts) for name in selection["tests"]}
            chosen = set().union(*found.values())
            self._tell(event="NamedTestsFound", names=[name for name in found if found[name]])
        elif "shard" in selection:
            chosen = _share_of(tests, **selection["shard"])
            self._tell(event="ShardChosen", collected=sorted(set(tests)), assigned=sorted(chosen))
        done, kept = self._agent.done.copy(), []
        for position, test in enumerate(tests):
            done[test] -= 1
            if test in chosen and done[test] < 0:
                kept.append(position)
        self._left_some_out |= len(kept) < len(tests)
        return kept

    def _tell(self, **event: Any) -> None:
        # The ranks' choices are compared anyway, before the first test.
        if self._agent.orders["rank"] == 0:
            self._agent.send(type="event", **event)


def _share_of(tests: Sequence[str], index: int, count: int, durations: dict[str, float]) -> set[str]:
    """Returns one shard's tests. An id that was collected several times stays in one shard."""
    repeats = Counter(tests)
    times = {test: time * repeats[test] for test, time in _shares.estimate(repeats, durations).items()}
    share: set[str] = _shares.divide(times, count)[index - 1]
    return share


def _named_by(name: str, tests: set[str], rootdir: str, starts: Sequence[str]) -> set[str]:
    """Returns the test with this id, or else all that are within it.

    The id's path starts at pytest's rootdir or, if that finds nothing, at one of the folders `starts`.
    """
    path, separator, rest = name.partition("::")
    paths = [path, *(os.path.relpath(os.path.join(each, path), rootdir) for each in starts if path)]
    for spelt in (each + separator + rest for each in paths):
        if spelt in tests:
            return {spelt}
        beginnings = ("",) if spelt == "." else (f"{spelt}::", f"{spelt}[", f"{spelt}/")
        if within := {test for test in tests if test.startswith(beginnings)}:
            return within
    return set()
