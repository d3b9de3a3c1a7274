"""The report action: green takes both a passing result for each planned cell and the success of every job."""

import json
import re
import sys

import pytest

from tests.results.stored import store

SUCCEEDED = {"plan": "success", "test": "success", "cleanup": "success"}


def gate(repo, jobs, cells, code):
    """Only s_a has a result. Returns the verdict and the summary."""
    store(repo.temp / "lanes/one", "s_a", cleanup="requested")
    inputs = {"FROM": repo.temp / "lanes", "CELLS": cells, "JOBS": json.dumps(SUCCEEDED | jobs)}
    outputs, summary = repo.temp / "outputs", repo.temp / "summary"
    env = {f"MUSTER_INPUT_{name}": value for name, value in inputs.items()}
    env |= {"GITHUB_OUTPUT": outputs, "GITHUB_STEP_SUMMARY": summary}
    repo.spawn(sys.executable, "-m", "muster.action", "report", env=env).wait(code)
    return re.findall(r"verdict<<\w+\n(.*)", outputs.read_text())[-1], summary.read_text()


@pytest.mark.parametrize(
    ("jobs", "cells", "code", "verdict", "why"),
    [
        ({}, "s_a", 0, "passed", "1 cell passed"),
        ({}, "s_a s_b", 3, "infrastructure", "without a result: s"),
        # The result is left from an earlier attempt.
        ({"test": "cancelled"}, "s_a", 1, "failed", "result is cancelled"),
        ({"test": "skipped"}, "s_a", 1, "failed", "result is skipped"),
        ({"plan": "failure", "test": "skipped", "cleanup": "skipped"}, "", 1, "failed", "nothing was tested"),
        ({"images": "failure", "test": "skipped"}, "s_b", 1, "failed", "images job"),
        ({"cluster": "failure", "test": "skipped"}, "s_b", 3, "infrastructure", "cluster job"),
        ({"cleanup": "failure"}, "s_a", 3, "infrastructure", "nodes may still be running"),
    ],
)
def test_the_gate(repo, jobs, cells, code, verdict, why):
    found, summary = gate(repo, jobs, cells, code)
    assert found == verdict
    assert why in summary
    assert summary.startswith("## ✅" if code == 0 else "## ❌")
