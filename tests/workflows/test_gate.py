"""The report action: green takes both a passing result for each planned cell and the success of every job."""

import json
import re

import pytest

from tests.results.stored import store

SUCCEEDED = {"plan": "success", "test": "success", "cleanup": "success"}


def gate(repo, jobs, cells, code, plan="", cleanup="requested"):
    """Only s_a has a result. Returns the verdict and the summary."""
    store(repo.temp / "lanes/one", "s_a", cleanup=cleanup)
    inputs = {"FROM": repo.temp / "lanes", "CELLS": cells, "JOBS": json.dumps(SUCCEEDED | jobs), "PLAN": plan}
    outputs, summary = repo.temp / "outputs", repo.temp / "summary"
    env = {f"MUSTER_INPUT_{name}": value for name, value in inputs.items()}
    env |= {"GITHUB_OUTPUT": outputs, "GITHUB_STEP_SUMMARY": summary}
    repo.action("report", code=code, env=env)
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


@pytest.mark.parametrize(
    ("plan", "planned", "code", "why"),
    [
        ("count=0", "success", 0, "✅"),
        ("count=0\nsuite=gpu", "success", 0, "muster gpu\n\n**no cells**\n\nNothing was tested"),
        ("count=2", "success", 3, "did not arrive"),
        ("count=", "success", 3, "did not arrive"),
        ("count=0\nhas-inputs=false", "success", 3, "did not arrive"),
        ("count=0\nrepeats=41", "success", 0, "runs/41, which passed"),
        ("count=0\nrepeats=41", "failure", 1, "runs/41, which failed"),
        # A workflow that an earlier muster generated.
        ("", "success", 0, "✅"),
    ],
)
def test_no_cell_passes_only_on_the_plans_word(repo, plan, planned, code, why):
    assert why in gate(repo, {"plan": planned, "test": "skipped", "cleanup": "skipped"}, "", code, plan)[1]


@pytest.mark.parametrize(("plan", "code"), [("beyond-cleanup=s_b", 0), ("beyond-cleanup=s_b s_a", 3)])
def test_the_cleanup_job_does_not_vouch_for_a_lanes_own_runner(repo, plan, code):
    assert gate(repo, {}, "s_a", code, plan, cleanup="failed")[0] == ("infrastructure" if code else "passed")
