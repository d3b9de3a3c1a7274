"""Each YAML block in the docs is planned as a user's file would be.

A block may be a whole muster.yml or job file, or just some keys of one, or of a suite. What it leaves out is filled in:
clusters, node types and images from the other blocks, and stand-ins for axes and files. A block whose first line is a
comment with a path is that file for the whole page. One that is none of muster's is fenced as `yaml other`.
"""

import re

import pytest
import yaml
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from muster.config.editors import config_schema
from muster.config.job_schema import COMMAND_KEYS, DEFAULTS, JOB_KEYS
from muster.config.schema import CONFIG, SUITE
from tests.config.conftest import Project
from tests.docs.pages import PAGES, blocks
from tests.support.tools import REPOSITORY

EXAMPLES = [each for page in PAGES for each in blocks(page) if each.language in ("yaml", "yml")]
MANIFEST = {
    "apiVersion": "batch/v1",
    "kind": "Job",
    "metadata": {"name": "stand-in"},
    "spec": {"template": {"spec": {"containers": [{"name": "main", "image": "i", "command": ["true"]}]}}},
}
IN_AN_EDITOR = Draft7Validator(config_schema())
FOREIGN_KEYS = DEFAULTS["properties"].keys() - JOB_KEYS.keys()


def as_text(block):
    """With every scalar as it is written, so that 3.10 survives."""
    return next(yaml.load_all(block.text, yaml.BaseLoader))


def path_of(block):
    named = re.match(r"# ([\w./-]+\.ya?ml)\b", block.text)
    return named[1] if named and not named[1].endswith("muster.yml") else None


def is_some_of(record, keys):
    """Most of the keys are enough, so that a misspelt one is reported as such."""
    known = [key for key in keys if key in record["properties"] or key.startswith("x-")]
    return len(known) * 2 > len(keys)


def as_config(block):
    """None for another system's file."""
    keys = as_text(block)
    if isinstance(keys, list) or keys.keys() & {"apiVersion", "$schema", "command", "jobs", "runs", "repos"}:
        return None
    if is_some_of(CONFIG, keys):
        return keys
    if is_some_of(SUITE, keys):
        return {"suites": {"example": keys}}
    assert is_some_of(DEFAULTS, keys), "neither muster.yml, a suite nor a job; if it is not meant to be: ```yaml other"
    return {"suites": {"example": {"defaults": keys}}}


def from_other_blocks(block, key):
    """The nearest block before this one wins, then those after it, then other pages."""
    others = sorted(EXAMPLES, key=lambda each: (each.page == block.page, each.line <= block.line, each.line))
    tops = (top for top in map(as_text, others) if isinstance(top, dict) and is_some_of(CONFIG, top))
    return {name: entry for top in tops for name, entry in top.get(key, {}).items()}


def listed(value):
    return value if isinstance(value, list) else [value]


def completed(block, config, project):
    text = yaml.safe_dump(config, width=1000)
    node_types, clusters = config.setdefault("node-types", {}), config.setdefault("clusters", {})
    for name in clusters.keys() - {each.get("cluster") for each in node_types.values()}:
        node_types[f"on-{name}"] = {"cluster": name}
    suites = config.setdefault("suites", {"example": {"matrix": {"node-type": [*node_types] or ["local"]}}})
    for suite in suites.values():
        complete_suite(suite, project, text)
        for name in set(listed(suite["matrix"].get("node-type", []))) - {"local", *node_types}:
            node_types[name] = from_other_blocks(block, "node-types")[name]
    for name in {each["cluster"] for each in node_types.values()} - {"local", *clusters}:
        clusters[name] = from_other_blocks(block, "clusters")[name]
    for file in filter(None, (each.get("known-hosts") for each in clusters.values())):
        stand_in(project, file, "")
    if "muster.images." in text and "images" not in config:
        config["images"] = from_other_blocks(block, "images")
    for build in config.get("images", {}).get("build", {}).values():
        stand_in(project, build.get("dockerfile", f"{build.get('context', '.')}/Dockerfile"), "FROM scratch")
    return config


def complete_suite(suite, project, text):
    is_part = "matrix" not in suite or ("defaults" not in suite and "job" not in suite["matrix"])
    matrix, defaults = suite.setdefault("matrix", {}), suite.setdefault("defaults", {})
    foreign = defaults.keys() & FOREIGN_KEYS or "after-marker" in str(defaults)
    if foreign:
        matrix.setdefault("job", "job.yml")
    jobs = [each for entry in [matrix, *listed(matrix.get("include", []))] for each in listed(entry.get("job", []))]
    for file in jobs:
        if file.endswith(".sbatch"):
            stand_in(project, file, "#!/bin/bash\n#SBATCH --nodes=4\nsrun true\n")
        stand_in(project, file, MANIFEST if foreign else {"image": "i", "run": "true"})
    for file in listed(defaults.get("with", [])):
        stand_in(project, file, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "beside"}})
    if isinstance(defaults.get("pytest-each"), str):
        stand_in(project, defaults["pytest-each"], "test_a.py")
    if not jobs and not defaults.keys() & COMMAND_KEYS:
        defaults["run" if isinstance(defaults.get("nodes"), dict) else "pytest"] = "tests"
    if is_part and not jobs:
        defaults.setdefault("image", "i")
        for axis, key in re.findall(r"\$\{\{ *matrix\.([\w-]+)(?:\.([\w-]+))?", text):
            matrix.setdefault(axis, {} if key else "1")
            if key and isinstance(matrix[axis], dict):
                matrix[axis][key] = "1"
        for name in re.findall(r"\$\{\{ *muster\.inputs\.([\w-]+)", text):
            suite.setdefault("inputs", {}).setdefault(name, {"default": "1"})


def stand_in(project, pattern, content):
    if not any(project.root.glob(pattern)):
        project.write({pattern.replace("*", "x"): content if isinstance(content, str) else yaml.safe_dump(content)})


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: f"{block.page}:{block.line}")
def test_example(block, tmp_path):
    if config := as_config(block):
        files = {path_of(each): each.text for each in EXAMPLES if each.page == block.page and path_of(each)}
        project = Project(tmp_path).write(files)
        project.write({"muster.yml": yaml.safe_dump(completed(block, config, project), sort_keys=False)})
        assert project.cells()
    for step in steps_in(as_text(block)):
        if used := re.search(r"muster((?:/actions/[\w-]+)?)(?:@|$)", step["uses"]):
            action = yaml.safe_load((REPOSITORY / f".{used[1]}/action.yml").read_text())
            assert step.get("with", {}).keys() <= action["inputs"].keys()


@pytest.mark.parametrize("block", EXAMPLES, ids=lambda block: f"{block.page}:{block.line}")
def test_an_editor_finds_no_fault(block):
    if as_config(block):
        keys = YAML(typ="safe").load(block.text)
        if not is_some_of(CONFIG, keys):
            keys = {"suites": {"example": keys if is_some_of(SUITE, keys) else {"defaults": keys}}}
        IN_AN_EDITOR.validate({"suites": {"example": {}}, **keys})


def steps_in(value):
    if isinstance(value, dict) and "uses" in value:
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from steps_in(each)


def test_each_example_of_the_root_action_has_a_deletion_that_its_timeout_does_not_end():
    """The runner gives each step of a composite action what is left of the whole action's `timeout-minutes`."""
    examples = [list(steps_in(as_text(block))) for block in EXAMPLES]
    pairs = [steps[at : at + 2] for steps in examples for at, step in enumerate(steps) if "/muster@" in step["uses"]]
    assert pairs
    for run, *after in pairs:
        assert [("/delete-pool@" in each["uses"], each["if"], each["with"]) for each in after] == [
            (True, "always()", run["with"])
        ]
