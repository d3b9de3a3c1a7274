"""Chooses which of the tests that a rank's pytest has collected it is to run."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest


class Selection:
    """Leaves out the tests that earlier launches have run. `agent` is muster_pytest.py's connection to the agent."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None, Any, None]:
        yield
        done, remaining = self._agent.done.copy(), []
        for item in items:
            self._agent.note_rank_label(item)
            test = self._agent.short(item.nodeid)
            done[test] -= 1
            if done[test] < 0:
                remaining.append(item)
        items[:] = remaining
