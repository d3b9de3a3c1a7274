"""What a repository's files say about its jobs, tests and versions."""

from __future__ import annotations

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from muster.config.job_schema import COMMAND_KEYS, JOB_KEYS
from muster.config.text import read_text
from muster.errors import BadInput
from muster.jobfiles.foreign import describe
from muster.steps.payload_git import listed_files

_JOINS_A_GROUP = {
    "torch": re.compile(r"\b(init_process_group|init_device_mesh|deepspeed\.init_distributed)\("),
    "jax": re.compile(r"\bjax\.distributed\.initialize\("),
}
_STARTS_WORKERS = re.compile(
    r"\b(spawn|start_processes|elastic_launch|notebook_launcher|Process|Popen)\(|MultiProcessTestCase|\btorchrun['\"]"
    r"|strategy=['\"]ddp"
)
_HAS_TESTS = re.compile(r"^\s*(async )?def test", re.MULTILINE)
_PROBE = """
import importlib.metadata, json, sys
found = {"python": "%d.%d" % sys.version_info[:2]}
for name in sys.argv[1:]:
    try:
        found[name] = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        pass
print(json.dumps(found))
"""


@dataclass
class Project:
    # {file: its kind}, where muster's own is None.
    job_files: dict[str, str | None] = field(default_factory=dict)
    eksctl_files: dict[str, str] = field(default_factory=dict)
    # By framework: test files, or folders whose conftest.py does it for them, that join a process group.
    rank_tests: dict[str, list[str]] = field(default_factory=dict)
    spawning_tests: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    # Major and minor, of Python and of the frameworks.
    installed: Mapping[str, str] = field(default_factory=dict)
    declared: Mapping[str, str] = field(default_factory=dict)
    setup: str | None = None


def survey(root: Path) -> Project:
    project = Project(installed=_installed(), declared=_declared(root), setup=_setup(root))
    for file, text in _texts(root):
        if file.endswith(".py"):
            _note_python(project, file, text)
        elif re.search(r"^apiVersion: *['\"]?eksctl\.io/", text, re.MULTILINE):
            project.eksctl_files[file] = text
        elif (kind := describe(file, text)) or _is_own_job(text):
            project.job_files[file] = kind
    return project


def _texts(root: Path) -> Iterator[tuple[str, str]]:
    with tempfile.TemporaryDirectory() as scratch:
        files = listed_files(root, Path(scratch))
    for file in sorted(files):
        if file.endswith((".py", ".yml", ".yaml")) and not file.startswith(".github/") and file.isprintable():
            yield file, _text(root, file)


def _text(root: Path, file: str) -> str:
    try:
        return read_text(root, file) if (root / file).is_file() else ""
    except BadInput:
        return ""


def _is_own_job(text: str) -> bool:
    keys = set(re.findall(r"^([\w-]+):", text, re.MULTILINE))
    return keys <= JOB_KEYS.keys() and len(keys) > 1 and not keys.isdisjoint(COMMAND_KEYS)


def _note_python(project: Project, file: str, text: str) -> None:
    framework = next((name for name, call in _JOINS_A_GROUP.items() if call.search(text)), None)
    path = PurePosixPath(file)
    is_test = (path.match("test_*.py") or path.match("*_test.py")) and _HAS_TESTS.search(text)
    if is_test and _STARTS_WORKERS.search(text) and re.search(r"torch\.distributed|lightning", text):
        project.spawning_tests.append(file)
    elif framework and is_test:
        project.rank_tests.setdefault(framework, []).append(file)
    elif framework and path.name == "conftest.py" and not _STARTS_WORKERS.search(text):
        project.rank_tests.setdefault(framework, []).append(str(path.parent))
    elif framework == "torch" and not _STARTS_WORKERS.search(text) and ("__main__" in text or "def " not in text):
        project.scripts.append(file)


def _installed() -> dict[str, str]:
    """Asks the Python that a local job would get, which need not be muster's own."""
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    try:
        answer = subprocess.run([python, "-I", "-c", _PROBE, *_JOINS_A_GROUP], capture_output=True, timeout=60)
        found = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
    return {name: ".".join(version.split(".")[:2]) for name, version in found.items()}


def _declared(root: Path) -> dict[str, str]:
    """Pinned versions only: a lower bound says little about what the project is run on."""
    requirements = "\n".join(_text(root, file) for file in ("requirements.txt", "pyproject.toml", "setup.py"))
    pins = {
        name: re.search(rf"(?<![\w-]){name}(?:\[.*?\])? *[=~]= *(\d+\.\d+)", requirements) for name in _JOINS_A_GROUP
    }
    pins["python"] = re.match(r"\s*(3\.\d+)", _text(root, ".python-version"))
    return {name: pin[1] for name, pin in pins.items() if pin}


def _setup(root: Path) -> str | None:
    if (root / "setup.py").is_file() or re.search(r"^\[(project|tool\.poetry)\]", _text(root, "pyproject.toml"), re.M):
        return "pip install -e ."
    return "pip install -r requirements.txt" if (root / "requirements.txt").is_file() else None
