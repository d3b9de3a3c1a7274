"""What the plan action makes of the event: which runs it refuses, and which repeat an earlier verdict."""

import json
import os
import re

import pytest

from tests.support.act import GITHUB_REPOSITORY, Act, pull_request
from tests.workflows.helpers import JOB, config, generate, step
from tests.workflows.rest_api import TOKEN, RestApi

pytestmark = pytest.mark.cluster

WORKFLOW_REF = f"{GITHUB_REPOSITORY}/.github/workflows/muster-s.yml@refs/pull/7/merge"


class PullRequest:
    """A repository that is checked out at the merge of a pull request with the suite's label."""

    def __init__(self, repo, api):
        self.repo, self.api = repo, api
        self.workflow = generate(repo, config(on={"pull_request": {"label": "gpu"}}))
        self.base = repo.commit().git("rev-parse", "HEAD")
        self.head = repo.write({"change.txt": "new"}).commit().git("rev-parse", "HEAD")
        self.merge = repo.git("commit-tree", "-p", self.base, "-p", self.head, "-m", "Merge", "HEAD^{tree}")
        repo.git("switch", "--detach", self.merge)
        self.marker = f"muster.s.tested.7.{self.head}.{self.base}"

    def payload(self, label):
        payload = pull_request(labels=["gpu", label], action="labeled", label=label, base="an older commit")
        payload["pull_request"]["head"]["sha"] = self.head
        return payload

    def action(self, name="plan", label="docs", code=0, **env):
        """Runs the action's step as the generated workflow does. Returns its outputs, and what it printed."""
        temp = self.repo.temp
        (temp / "event.json").write_text(json.dumps(self.payload(label)))
        (temp / "outputs").write_text("")
        given = {
            "MUSTER_INPUT_TOKEN": TOKEN,
            "MUSTER_INPUT_GENERATED_FOR": step(self.workflow["jobs"]["plan"], "plan")["with"]["generated-for"],
            "GITHUB_API_URL": self.api.url,
            "GITHUB_EVENT_NAME": "pull_request",
            "GITHUB_EVENT_PATH": temp / "event.json",
            "GITHUB_OUTPUT": temp / "outputs",
            "GITHUB_REPOSITORY": GITHUB_REPOSITORY,
            "GITHUB_SHA": self.merge,
            "GITHUB_WORKFLOW_REF": WORKFLOW_REF,
            "RUNNER_TEMP": temp,
        }
        done = self.repo.action(name, code=code, env=given | env)
        return dict(re.findall(r"([\w-]+)<<\w+\n(.*)", (temp / "outputs").read_text())), done.output


@pytest.fixture
def change(repo):
    with RestApi() as api:
        yield PullRequest(repo, api)


FAILED, CANCELLED = {"conclusion": "failure"}, {"conclusion": "cancelled"}
OTHERS = [{"path": ".github/workflows/other.yml"}, {"event": "push"}, {"head_repository": {"id": 9}}, {"head_sha": "0"}]


@pytest.mark.parametrize(
    ("runs", "repeats", "code"),
    [
        ([], None, 0),
        ([FAILED, {}], "101", 0),
        ([{}, FAILED], "101", 1),
        ([FAILED | {"run_started_at": "2026-01-02T00:00:00Z"}, {}], "100", 1),
        ([{}, CANCELLED], None, 0),
        ([{}, {"status": "in_progress", "conclusion": None}], None, 0),
        ([FAILED, *OTHERS], "100", 1),
    ],
)
def test_another_label_repeats_this_workflows_newest_verdict_or_runs(change, runs, repeats, code):
    for fields in runs:
        change.api.add_run([change.marker], change.head, **fields)
    change.api.add_run([change.marker.replace(change.base, "1" * 40)], change.head)
    change.api.add_run([change.marker.replace(".7.", ".8.")], change.head)

    outputs, _ = change.action(code=code)

    assert outputs.get("repeats") == repeats
    assert (outputs["count"], outputs.get("marker")) == (("0", None) if repeats else ("1", change.marker))


def test_the_suites_label_a_re_run_a_caller_and_a_refusal_all_run_the_tests(change):
    change.api.add_run([change.marker], change.head)
    assert change.action(label="GPU")[0]["count"] == "1"
    assert change.action(GITHUB_RUN_ATTEMPT="2")[0]["count"] == "1"
    called, _ = change.action(GITHUB_WORKFLOW_REF=WORKFLOW_REF.replace("muster-s", "caller"))
    assert (called["count"], called.get("marker")) == ("1", None)
    change.api.artifacts[0]["expired"] = True
    assert change.action()[0]["count"] == "1"
    change.api.is_readable = False
    outputs, printed = change.action()
    assert outputs["count"] == "1"
    assert "did not list its earlier runs (HTTP Error 403" in printed


def test_the_workflow_finds_the_marker_that_it_left(change):
    env = {"GITHUB_API_URL": change.api.url, "GITHUB_WORKFLOW_REF": WORKFLOW_REF}
    act = Act(change.repo, secrets={"GITHUB_TOKEN": TOKEN}, env=env)
    first = act.run("muster-s.yml", "pull_request", payload=change.payload("gpu"), job="plan")
    change.api.add_run(os.listdir(first.artifacts), change.head)

    second = act.run("muster-s.yml", "pull_request", payload=change.payload("docs"))

    assert second.outcomes() == {"plan": ["success"], "gate": ["success"]}
    assert second.job("gate").name == "muster s"
    assert "actions/runs/100, which passed" in second.job("gate").summary


@pytest.mark.parametrize("name", ["plan", "run", "create-pool"])
def test_the_base_is_not_tested_in_place_of_a_pull_request(change, name):
    change.repo.git("switch", "--detach", change.base)
    change.repo.write({"the-base-has-moved": ""})
    (change.repo.root / "made-by-an-earlier-step").touch()
    _, printed = change.action(name, code=2, GITHUB_EVENT_NAME="pull_request_target", GITHUB_SHA=change.base)
    assert "checks out the base" in printed


def test_a_merge_of_another_push_is_not_tested_in_place_of_the_labelled_commit(change):
    change.workflow = generate(change.repo, config(on={"pull_request": {"label": "gpu", "forks": "run"}}))
    merge = change.repo.git("commit-tree", "-p", change.base, "-p", change.head, "-m", "Merge", "HEAD^{tree}")
    change.repo.git("switch", "--detach", merge)
    assert change.action(label="gpu")[0]["count"] == "1"
    merged, change.head = change.head, "1" * 40
    outputs, printed = change.action(label="gpu", code=2)
    assert f"GitHub's merge is of {merged}" in printed
    assert not outputs


@pytest.mark.parametrize("commit", ["merge", "head"])
def test_pull_request_target_works_with_a_checkout_of_the_change(change, commit):
    change.repo.git("switch", "--detach", getattr(change, commit))
    assert change.action(GITHUB_EVENT_NAME="pull_request_target", GITHUB_SHA=change.base)[0]["count"] == "1"


@pytest.mark.parametrize(("server", "code"), [("https://github.example.org", 2), ("https://example.ghe.com", 0)])
def test_an_enterprise_server_is_refused_before_any_node(change, server, code):
    outputs, printed = change.action(code=code, GITHUB_SERVER_URL=server)
    assert ("GitHub Enterprise Server" in printed, "cells" in outputs) == (bool(code), not code)


def test_in_a_container_the_checkout_of_another_user_is_read(change):
    if os.geteuid():
        pytest.skip("only root can give files away")
    root = change.repo.root
    for path in [root, *root.rglob("*")]:
        os.lchown(path, 1001, 1001)
    assert change.action(GITHUB_WORKSPACE=root)[0]["marker"] == change.marker


def test_dependabot_is_told_where_its_secrets_are(repo):
    repo.write({"muster.yml": config(defaults=JOB | {"secrets": ["KEY"]})})
    repo.env["GITHUB_ACTOR"] = "dependabot[bot]"
    assert "Dependabot secrets" in repo.muster("run", code=2).stderr
