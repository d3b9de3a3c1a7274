"""Static checks of workflows and actions: actionlint with shellcheck, zizmor, and GitHub's own parser."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.support.tools import NODE_MODULES, installed, tool

_REQUIRE = "import {createRequire} from 'node:module'; const require = createRequire(import.meta.url);"


def findings(root, files=None):
    """What the three say about these files, by default the workflows under `root`. Empty when all is well."""
    files = [str(each) for each in files or sorted((root / ".github/workflows").glob("*.yml"))]
    assert files, f"nothing to check in {root}"
    actions = [each for each in files if Path(each).name == "action.yml"]
    workflows = [each for each in files if each not in actions]
    actionlint = [tool("actionlint"), "-oneline", "-no-color", f"-shellcheck={tool('shellcheck')}"]
    zizmor = [Path(sys.executable).with_name("zizmor"), "--offline", "--strict-collection", "--persona=pedantic"]
    with tempfile.TemporaryDirectory() as folder:
        wrapped = [_as_workflow(root / each, Path(folder, f"{number}.yml")) for number, each in enumerate(actions)]
        commands = [[*actionlint, *workflows, *wrapped], [*zizmor, "--quiet", "--color=never", *files]]
        done = [subprocess.run(command, cwd=root, capture_output=True, text=True) for command in commands]
    done.append(node(Path(__file__).with_name("lint.mjs"), *files, cwd=root))
    return "".join(f"{each.args[0]}:\n{each.stdout}{each.stderr}" for each in done if each.returncode)


def _as_workflow(action_file, target):
    """actionlint reads no composite action, so its steps are put into a workflow with the same inputs."""
    action = yaml.safe_load(action_file.read_text())
    job = {"runs-on": "ubuntu-24.04", "steps": action["runs"]["steps"]}
    job |= {"outputs": {name: each["value"] for name, each in action["outputs"].items()}} if "outputs" in action else {}
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    target.write_text(yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}))
    return target


def node(script, *arguments, cwd=None):
    """Runs a script that imports GitHub's packages."""
    command = [tool("node"), "--input-type=module", "-", *arguments]
    return subprocess.run(command, cwd=cwd, input=_bundled(script), capture_output=True, text=True)


@functools.cache
def _bundled(script):
    """Node cannot import those packages as they are published."""
    esbuild = installed(NODE_MODULES / "esbuild/bin/esbuild")
    command = [esbuild, "--bundle", "--platform=node", "--format=esm", f"--banner:js={_REQUIRE}"]
    source = script.read_text()
    return subprocess.run(
        command, cwd=NODE_MODULES.parent, input=source, capture_output=True, text=True, check=True
    ).stdout
