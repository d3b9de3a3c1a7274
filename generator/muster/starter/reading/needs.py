"""Works out what a suite's tests need installed, and the versions that the project uses."""

from __future__ import annotations

import json
import posixpath
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from muster.starter.reading.calls import Call
from muster.starter.reading.code import Code
from muster.starter.reading.repository import Repository, get
from muster.starter.reading.shell import UNKNOWN

FRAMEWORKS = ("torch", "jax", "mpi4py")

_COMPILES = re.compile(r"\b(maturin|scikit.build|mesonpy|ext_modules|rust_extensions)\b")
_VERSION_FROM_GIT = re.compile(r"setuptools.scm|hatch.vcs|versioningit|git.versioning|dynamic.versioning|\bpbr\b")
_FOR_TESTS = ("test", "tests", "testing", "dev")
_REQUIREMENT_FILES = ("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "requirements/{}.txt")
_REQUIREMENT = re.compile(r"([A-Za-z][\w.-]*)(\[[\w,-]+\])?([<>=!~][\w.<>=!~,*]+)?")
_PIP_OPTIONS_WITH_VALUE = re.compile(
    r"-[cCfip]|--(?!(no-(?!binary).*|upgrade|pre|user|quiet|verbose|system|.*reinstall|editable|requirement|group)$)[^=]*"
)
_PRINT_VERSIONS = """
import importlib.metadata, json, sys
found = {"python": "%d.%d" % sys.version_info[:2]}
for name in sys.argv[1:]:
    try:
        found[name] = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        pass
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Install:
    """The commands that install a project and what its tests need, and the files that they were taken from."""

    commands: list[str]
    sources: list[str]


def compiles(repository: Repository) -> bool:
    return any(_COMPILES.search(repository.text(file)) for file in ("pyproject.toml", "setup.py"))


def version_comes_from_git(repository: Repository) -> bool:
    return any(_VERSION_FROM_GIT.search(repository.text(file)) for file in ("pyproject.toml", "setup.py", "setup.cfg"))


def allows_python(repository: Repository, version: str) -> bool:
    try:
        allowed = SpecifierSet(get(repository.pyproject, "project.requires-python", str))
    except InvalidSpecifier:
        return True
    return any(f"{version}.{patch}" in allowed for patch in (0, 99))


def installed_versions() -> dict[str, str]:
    """Returns the major and minor versions in the Python that is active, which need not be muster's own."""
    python = shutil.which("python") or shutil.which("python3") or sys.executable
    try:
        answer = subprocess.run([python, "-I", "-c", _PRINT_VERSIONS, *FRAMEWORKS], capture_output=True, timeout=60)
        found = json.loads(answer.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
    return {name: ".".join(version.split(".")[:2]) for name, version in found.items()}


def pinned_version(repository: Repository, name: str) -> tuple[str, str] | None:
    """Returns the version that the project pins, and the file. A lower bound says little about what it is run on."""
    locked = rf'(?m)^name = "{name}"\nversion = "(\d+\.\d+)'
    required = rf"(?<![\w-]){name}(?:\[.*?\])? *(?:== *(\d+\.\d+)|~= *(\d+\.\d+)\.\d)"
    patterns = {
        **dict.fromkeys(("uv.lock", "poetry.lock"), locked),
        **dict.fromkeys(("requirements.txt", "pyproject.toml", "setup.py"), required),
    }
    for file, pattern in ({".python-version": r"\A\s*(3\.\d+)"} if name == "python" else patterns).items():
        if len(found := {"".join(each) for each in re.findall(pattern, repository.text(file))}) == 1:
            return found.pop(), file
    return None


def own_packages(repository: Repository) -> set[str]:
    """Returns the top-level packages that installing the project gives."""
    tops = (file for file in repository.python_files if re.fullmatch(r"(src/)?\w+/__init__.py", file))
    return {file.split("/")[-2] for file in tops} - {"examples", "tools", "scripts", "benchmarks", "docs"}


def imports_of(repository: Repository, code: Code, tests: Sequence[str], share: float) -> list[str]:
    """Returns the project's packages that these test files import, and the others that this share of them do."""
    counts = Counter(
        name for file in tests for name in set().union(*map(code.imports, [file, *code.conftests_of(file)]))
    )
    packages = own_packages(repository)
    local = {part.removesuffix(".py") for file in repository.python_files for part in file.split("/")}
    # A folder of the project may share its name with a framework.
    left_out = (local - packages - {*FRAMEWORKS, "pytest", "numpy"}) | set(sys.stdlib_module_names)
    common = {name for name, count in counts.items() if count >= share * len(tests) or name in packages}
    common |= packages & {file.partition("/")[0] for file in tests}
    return sorted(name for name in common if name not in left_out and not name.startswith(("test", "unittest")))


def find_install(
    repository: Repository, calls: Sequence[Call], imports: Sequence[str], tools: Sequence[str]
) -> Install:
    """Returns how to install the project, and these `tools` for its tests.

    `calls` are those of the workflow's job that runs the tests, and `imports` the packages that the tests import.
    """
    if repository.has("uv.lock") and not any(_installed_by(repository, call) for call in calls):
        named = [f" --{kind} {name}" for kind, name in _declared_for_tests(repository)]
        sync = f'uv sync --frozen --inexact --active --python "$(command -v python)"{"".join(named)}'
        unlocked = [each for each in tools if f'name = "{each.partition("=")[0]}"' not in repository.text("uv.lock")]
        return Install([" ".join(["pip install uv", *map(_quoted, unlocked)]), sync], ["uv.lock"])
    taken = {each: call.file for call in calls for each in _installed_by(repository, call)}
    if not any(each.startswith("-e ") for each in taken):
        taken = dict(_declared(repository, has_requirements=any(each.startswith("-r ") for each in taken))) | taken
    # Of several ways to install the project, for different cells, the one with the most extras serves all.
    for lesser in sorted((each for each in taken if re.match(r'-e "?\.(\[|$)', each)), key=len)[:-1]:
        del taken[lesser]
    if taken.keys() <= {"-e ."}:
        taken |= _from_conda(repository, imports)
    wanted = [*taken, *(_quoted(each) for each in tools if each not in taken)]
    commands = ['pip install "pip>=25.1"'] if any(each.startswith("--group") for each in wanted) else []
    return Install(
        [*commands, f"pip install {' '.join(wanted)}"] if wanted else [], list(dict.fromkeys(taken.values()))
    )


def _quoted(requirement: str) -> str:
    return f'"{requirement}"' if "=" in requirement else requirement


def _installed_by(repository: Repository, call: Call) -> list[str]:
    """Returns what a call of `pip install` names, as far as it can be repeated elsewhere, as arguments for pip."""
    words = call.words
    if "install" not in words or not re.fullmatch(r"pip[\d.]*", posixpath.basename(words[words.index("install") - 1])):
        return []
    found, after = [], words[words.index("install") :]
    for before, word in pairwise(after):
        folder, bracket, extras = word.partition("[")
        if UNKNOWN in word or _PIP_OPTIONS_WITH_VALUE.fullmatch(before) or "--no-index" in words:
            continue
        if before in ("-r", "--requirement"):
            found += [f"-r {shlex.quote(file)}" for file in filter(None, [repository.find(word, call.folder)])]
        elif before == "--group":
            found.append(f"--group {shlex.quote(word)}")
        elif (before == "-e" or re.match(r"\.|.*/", folder)) and (project := repository.find(folder, call.folder)):
            path = project if project == "." else f"./{project}"
            found.append(f'-e "{path}[{extras}"' if bracket else f"-e {shlex.quote(path)}")
        elif (named := _REQUIREMENT.fullmatch(word)) and not re.match(
            "torch$|torch(vision|audio)|jax|pip$|uv$", named[1]
        ):
            found.append(shlex.quote(word))
    return found


def _declared_for_tests(repository: Repository) -> Iterator[tuple[str, str]]:
    """Yields the extra and the dependency group that hold the tests' needs, each with its kind."""
    extras = set(get(repository.pyproject, "project.optional-dependencies", dict))
    extras |= set(repository.ini("setup.cfg").get("options.extras_require", {}))
    if "extras_require" in (script := repository.text("setup.py")):
        extras |= set(re.findall(r"""["'](\w+)["'](?:\] *=|:)""", script))
    for kind, names in (("extra", extras), ("group", get(repository.pyproject, "dependency-groups", dict))):
        yield from [(kind, name) for name in _FOR_TESTS if name in names][:1]


def _declared(repository: Repository, *, has_requirements: bool) -> Iterator[tuple[str, str]]:
    """Yields the arguments for pip that the project's own metadata asks for, each with its file."""
    pyproject, for_tests = repository.pyproject, dict(_declared_for_tests(repository))
    switches = (get(pyproject, "tool.uv", dict).get("package"), get(pyproject, "tool.poetry", dict).get("package-mode"))
    # For uv, a project without a build system is no package.
    is_application = False in switches or ("build-system" not in pyproject and "dependency-groups" in pyproject)
    described = "project" in pyproject or get(pyproject, "tool.poetry", dict)
    if repository.has("setup.py") or (described and not is_application):
        file = "pyproject.toml" if described else "setup.py"
        yield f'-e ".[{for_tests["extra"]}]"' if "extra" in for_tests else "-e .", file
    else:
        listed = get(pyproject, "project.dependencies", list)
        listed = listed + get(pyproject, f"project.optional-dependencies.{for_tests.get('extra')}", list)
        yield from ((shlex.quote(each), "pyproject.toml") for each in listed if isinstance(each, str))
        if repository.has("requirements.txt"):
            yield "-r requirements.txt", "requirements.txt"
    if "group" in for_tests:
        yield f"--group {for_tests['group']}", "pyproject.toml"
    for name in _FOR_TESTS:
        for each in get(pyproject, f"tool.poetry.group.{name}.dependencies", dict):
            yield shlex.quote(each), "pyproject.toml"
    if not (for_tests or has_requirements):
        files = [form.format(name) for name in _FOR_TESTS for form in _REQUIREMENT_FILES]
        files += ["tests/requirements.txt", "test/requirements.txt"]
        yield from [(f"-r {file}", file) for file in files if repository.has(file)][:1]


def _from_conda(repository: Repository, imports: Sequence[str]) -> dict[str, str]:
    """Returns the packages that the tests import and a conda environment of the project lists, each with that file."""

    def listed_in(file: str) -> dict[str, str]:
        names = re.findall(r"(?m)^\s*- ([\w-]+)", repository.text(file))
        return {name: file for name in names if name in imports and name not in ("torch", "jax")}

    files = (file for file in repository.files if re.fullmatch(r"(ci/)?env[\w-]*\.ya?ml", file))
    return max(map(listed_in, files), key=len, default={})
