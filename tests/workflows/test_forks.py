"""What `forks` refuses and adds. test_events.py has which events admit a fork."""

import pytest

from muster.core.errors import BadInput
from tests.support import lint
from tests.support.act import Act, pull_request
from tests.workflows.helpers import CLOUD, JOB, config, generate
from tests.workflows.test_runners import plan

RUN = {"pull_request": {"forks": "run"}}
REVIEWED = "muster-reviewed/**"
BOX = {"node-types": {"box": {"cluster": "local", "runs-on": "gpu", "container": True}}}
IMAGES = {"images": {"registry": "ghcr.io/example", "build": {"app": {}}}}


def with_step(value):
    return {"steps": {"after": [{"run": "true", "env": {"KEY": value}}]}}


@pytest.mark.parametrize(
    ("top", "suite", "why"),
    [
        (CLOUD, {"matrix": {"node-type": ["local", "t4"]}}, "uses the cluster ci"),
        ({}, {"defaults": JOB | {"secrets": {"TOKEN": "KEY"}}}, "needs the secret KEY"),
        ({}, {"checkout-secret": "MODULES"}, "needs the secret MODULES"),
        ({}, {"codecov": True}, "the secret CODECOV_TOKEN"),
        ({}, {"on": RUN | {"workflow_call": {}}}, "privileged event"),
        ({}, with_step("${{ secrets.KEY }}"), "reads `secrets`"),
        ({}, with_step("${{ format('}}{0}', toJSON(Secrets)) }}"), "reads `secrets`"),
        ({}, with_step("${{ secrets['KEY'] }}"), "reads `secrets`"),
        ({}, with_step("${{ secrets.GITHUB_TOKEN_2 }}"), "reads `secrets`"),
        (
            BOX | IMAGES,
            {"matrix": {"node-type": ["box"]}, "defaults": JOB | {"image": "${{ muster.images.app }}"}},
            "pushes `images`",
        ),
    ],
)
def test_a_suite_with_a_privilege_does_not_run_forks(repo, top, suite, why):
    repo.write({"Dockerfile": "FROM scratch\n"})
    with pytest.raises(BadInput, match=f"muster.yml:.*forks: .*{why}.*write `forks: reviewed`"):
        generate(repo, config(top, **{"on": RUN} | suite))
    assert not (repo.root / ".github").exists()


def test_plan_refuses_it_too_and_only_in_that_suite(repo):
    secret = {"defaults": JOB | {"secrets": ["KEY"]}}
    harmless = with_step("no secrets ${{ secrets.GITHUB_TOKEN }} ${{ env.secrets || 'secrets' }}")
    content = config(on=RUN, **harmless)
    content["suites"]["other"] = secret
    repo.write({"muster.yml": content}).muster("plan")
    repo.write({"muster.yml": config(on=RUN, **secret)})
    assert "needs the secret KEY" in repo.muster("plan", code=2).stderr


@pytest.mark.parametrize(
    ("node_type", "label", "warns"), [("local", {}, False), ("box", {}, True), ("box", {"label": "gpu"}, False)]
)
def test_any_forks_code_on_ones_own_runner_gets_a_warning(repo, capfd, node_type, label, warns):
    generate(repo, config(BOX, on={"pull_request": {"forks": "run", **label}}, matrix={"node-type": [node_type]}))
    assert ("without a review" in capfd.readouterr().err) == warns


@pytest.mark.parametrize(
    ("runs_on", "warns"),
    [("ubuntu-22.04-gpu", True), ("ubuntu-latest-8-cores", True), ("ubuntu-24.04-arm", False), (["macos-15"], False)],
)
def test_a_label_that_only_begins_like_githubs_gets_it_too(repo, capfd, runs_on, warns):
    generate(repo, config(on=RUN, **{"runs-on": runs_on}))
    assert ("without a review" in capfd.readouterr().err) == warns


@pytest.mark.parametrize("branches", [{}, {"branches": ["main"]}])
def test_paths_against_any_base_get_a_warning(repo, capfd, branches):
    generate(repo, config(on={"pull_request": {"forks": "run", **branches}}, paths=["muster.yml"]))
    assert ("green check that tested nothing" in capfd.readouterr().err) != bool(branches)


@pytest.mark.parametrize(
    ("push", "warns"),
    [
        ({}, True),
        ({"branches": ["**"]}, True),
        ({"branches-ignore": ["x"]}, True),
        ({"branches": ["*"]}, False),
        ({"branches-ignore": [REVIEWED]}, False),
        ({"tags": ["v*"]}, False),
    ],
)
def test_another_suite_that_a_reviewed_commit_starts_gets_a_warning(repo, capfd, push, warns):
    content = config(on={"pull_request": {"forks": "reviewed"}})
    content["suites"]["other"] = {"on": {"push": push}, "defaults": JOB | {"secrets": ["PROD"]}}
    generate(repo, content)
    assert ("needs the secret PROD, also runs each fork's commit" in capfd.readouterr().err) == warns


@pytest.mark.parametrize(("before", "after"), [({}, {"label": "ok"}), ({"label": "ok"}, {"label": "other"})])
def test_a_label_that_was_not_generated_makes_the_workflow_stale(repo, before, after):
    workflow = generate(repo, config(on={"pull_request": {"forks": "run", **before}}))
    repo.write({"muster.yml": config(on={"pull_request": {"forks": "run", **after}})})
    assert f"stale (it lacks forks run with the label '{after['label']}'" in plan(repo, workflow, code=2)


QUEUE = "gh-readonly-queue/**"


@pytest.mark.parametrize(
    ("others", "push"),
    [
        ({}, {"branches": [REVIEWED]}),
        ({"push": {}}, None),
        ({"push": {"branches": [REVIEWED, "**", "!m*/**"]}}, {"branches": ["**", "!m*/**", REVIEWED]}),
        ({"push": {"branches-ignore": ["*/**"]}}, {"branches": ["**", "!*/**", REVIEWED]}),
        ({"push": {"tags": ["v*"]}}, {"branches": [REVIEWED], "tags": ["v*"]}),
        ({"merge_group": {}}, {"branches": [REVIEWED]}),
        ({"merge_group": {}, "push": {}}, {"branches-ignore": [QUEUE], "tags": ["**"]}),
        ({"merge_group": {}, "push": {"branches-ignore": ["x"]}}, {"branches": ["**", "!x", REVIEWED, f"!{QUEUE}"]}),
    ],
)
def test_a_reviewed_branch_starts_the_workflow_whatever_the_push_filters(repo, others, push):
    on = generate(repo, config(on={"pull_request": {"forks": "reviewed", "branches": ["main"]}, **others}))["on"]
    assert (on["push"], on["pull_request"]) == (push, {"branches": ["main"]})


@pytest.mark.parametrize("key", ["paths", "paths-ignore"])
def test_a_filter_that_could_hold_back_a_reviewed_commit_is_refused(repo, key):
    with pytest.raises(BadInput, match=rf"push\.{key}: .* without its check"):
        generate(repo, config(on={"push": {key: ["src/**"]}, "pull_request": {"forks": "reviewed"}}))


def test_the_linters_accept_each_choice(repo):
    triggers = {"a": {"forks": "run"}, "b": {"forks": "run", "label": "it's"}, "c": {"forks": "reviewed"}}
    suites = {name: {"on": {"pull_request": each}, "defaults": JOB} for name, each in triggers.items()}
    generate(repo, config() | {"suites": suites}, "a")
    assert lint.findings(repo.root) == ""


@pytest.mark.cluster
@pytest.mark.parametrize(("forks", "notice"), [("run", "adds the label 'gpu'"), ("reviewed", "muster-reviewed branch")])
def test_a_forks_next_push_is_not_checked_out_and_is_told_why(repo, forks, notice):
    generate(repo, config(on={"pull_request": {"label": "gpu", "forks": forks}}))
    run = Act(repo).run("muster-s.yml", "pull_request", payload=pull_request(labels=["gpu"], fork=True))
    assert (run.outcomes(), run.job("gate").name) == ({"gate": ["success"]}, "muster s (not run)")
    assert notice in run.job("gate").summary
    assert "Check out" not in run.log
