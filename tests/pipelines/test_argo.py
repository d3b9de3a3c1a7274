"""`generate --format argo`: the file, and its steps executed in dependency order."""

import pytest
import yaml

from tests.pipelines.argo import Argo, validate
from tests.pipelines.katib import copy_example
from tests.pipelines.registry import BASE, SECRETS

ARGO = {"repository": "https://example.com/project.git", "image": "tools:1"}
LOCAL_JOB = {"launcher": "plain", "coverage": False, "run": "true"}


def workflow(repo, suite):
    return yaml.safe_load(repo.read(f".argo/muster-{suite}.yml"))


def start(katib):
    """A pod has no OIDC token of GitHub's, so the SDK finds the login of its own accord."""
    katib.generate("--format", "argo")
    env = dict.fromkeys(katib.cloud.github.oidc_env) | katib.cloud.laptop_env
    return Argo(katib.repo, workflow(katib.repo, "e2e"), secrets={"muster": SECRETS}, env=env)


def test_the_katib_pipeline_passes(katib):
    run = start(katib)
    katib.see_experiments_through(run, lambda: sum(name == "lane" for name, _ in run.pods))

    assert run.succeeded(), str(run)
    once = {name: [0] for name in ("checkout", "plan", "cluster", "prepare", "cleanup", "report")}
    assert run.exit_codes() == once | {"image": [0, 0], "lane": [0, 0, 0]}
    assert "on 20 points" in run.log("lane") and "building" not in run.log("prepare") + run.log("lane")
    assert "teardown 1" in run.log("cleanup") and "teardown" not in run.log("lane")
    katib.assert_cluster_came_and_went()


def test_the_exit_handler_deletes_the_cluster_after_a_failed_build(katib):
    katib.repo.write({"trainer/Dockerfile": f"FROM {BASE}\nCOPY missing.py /app/\n"})
    run = start(katib)

    assert not run.succeeded()
    codes = run.exit_codes()
    assert codes.pop("report") != [0]
    assert codes == {"checkout": [0], "plan": [0], "image": [0, 1], "cluster": [0], "cleanup": [0]}, str(run)
    katib.assert_cluster_came_and_went()


@pytest.mark.cluster
def test_parameters_and_secrets_reach_the_job_and_a_failed_cell_fails_the_workflow(repo):
    script = 'echo "$WORDS with $TOKEN"; exit ${{ matrix.code }}'
    job = LOCAL_JOB | {"run": script, "secrets": "TOKEN", "env": {"WORDS": "${{ muster.inputs.words }}"}}
    suite = {"inputs": {"words": {"default": "x"}}, "matrix": {"code": [1, 0]}, "max-parallel": 1, "defaults": job}
    argo = ARGO | {"repository": f"file://{repo.root}", "secret": "ci"}
    repo.write({"muster.yml": {"argo": argo, "suites": {"s": suite}}}).muster("generate", "--format", "argo")
    commit = repo.commit().git("rev-parse", "HEAD")
    repo.write({"muster.yml": {"argo": argo, "suites": {"s": suite | {"matrix": {"code": [0]}}}}})
    words = """it's "$HOME" `id`"""
    options = {"secrets": {"ci": {"TOKEN": "an-argo-secret"}}}

    run = Argo(repo, workflow(repo, "s"), parameters={"commit": commit, "input-words": words}, **options)
    assert not run.succeeded()
    assert run.exit_codes() == {"checkout": [0], "plan": [0], "lane": [0, 1], "cleanup": [0], "report": [1]}, str(run)
    assert run.log("lane").count(f"[rank 0] {words} with ***\n") == 2

    stale = Argo(repo, workflow(repo, "s"), **options)
    assert not stale.succeeded()
    assert "lane" not in stale.exit_codes() and "run `muster generate --format argo`" in stale.log("plan")


def test_the_example_is_valid_with_every_key_and_the_check_can_fail(repo):
    config = copy_example(repo)
    config["argo"] |= {
        "privileged-builds": True,
        "workspace": {"size": "1Gi", "storage-class": "efs"},
        "mounts": {"/cache": {"claim": "cache"}},
    }
    repo.write({"muster.yml": config}).muster("generate", "--format", "argo")
    text = repo.read(".argo/muster-e2e.yml")
    validate(yaml.safe_load(text))

    templates = {each["name"]: each for each in yaml.safe_load(text)["spec"]["templates"]}
    after = {each["name"]: each.get("dependencies") for each in templates["main"]["dag"]["tasks"]}
    assert (after["image"], after["cluster"], after["prepare"]) == (["plan"], ["plan"], ["image", "cluster"])
    privileged = [name for name, each in templates.items() if "securityContext" in each.get("container", ())]
    assert privileged == ["image"] and "claimName: cache" in text and "storageClassName: efs" in text
    for right, wrong in {
        "retryPolicy": "retry_policy",
        "parallelism: 2": "parallelism: '2'",
        "workingDir": "workDir",
        "[checkout]": "[lanes]",
        "template: plan": "template: plans",
        "workflow.uid": "workflow.id",
    }.items():
        with pytest.raises((AssertionError, KeyError, ValueError)):
            validate(yaml.safe_load(text.replace(right, wrong)))


@pytest.mark.parametrize(
    ("argo", "message"),
    [({}, "add argo: {repository: URL"), ({"argo": ARGO | {"image": "{{tag}}"}}, "which Argo would evaluate")],
)
def test_mistakes(repo, argo, message):
    repo.write({"muster.yml": argo | {"suites": {"s": {"defaults": LOCAL_JOB}}}})
    assert message in repo.muster("generate", "--format", "argo", code=2).stderr
    assert not (repo.root / ".argo").exists()
