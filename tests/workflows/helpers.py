"""Configs, and the generator run in this process."""

import json
import re
from pathlib import Path

from ruamel.yaml import YAML

from muster.config.load import load_config
from muster.workflows import tree
from muster.workflows.github import github_changes
from tests.support.act import PUBLISHED
from tests.support.lint import node

CLOUD = {
    "clusters": {
        "ci": {"provider": "eks", "name": "ci", "region": "us-east-2", "role": "arn:aws:iam::111122223333:role/ci"},
        "onprem": {"provider": "kubernetes", "kubeconfig-secret": "ONPREM"},
    },
    "node-types": {"t4": {"cluster": "ci", "machine": "g4dn.xlarge"}, "a100": {"cluster": "onprem"}},
}
JOB = {"image": "python:3.12", "launcher": "plain", "run": "true"}


def config(top=None, name="s", **suite):
    """One suite that does nothing, with the actions in their published home."""
    return {"action": PUBLISHED, **(top or {}), "suites": {name: {"defaults": JOB, **suite}}}


def generate(repo, content=None, name="s"):
    """Returns a workflow, parsed."""
    if content:
        repo.write({"muster.yml": content})
    tree.apply(repo.root, github_changes(load_config(repo.root)))
    return YAML(typ="safe").load(repo.read(f".github/workflows/muster-{name}.yml"))


def step(job, action):
    (found,) = [each for each in job["steps"] if re.search(f"/{action}(@|$)", each.get("uses", ""))]
    return found


def evaluate(repo, asked):
    """Returns what GitHub's own evaluator makes of each (expression, context), as text."""
    (repo.temp / "asked.json").write_text(json.dumps(asked))
    done = node(Path(__file__).with_name("evaluate.mjs"), repo.temp / "asked.json")
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


def secrets_of(part):
    return set(re.findall(r"secrets\.(\w+)", str(part)))
