"""Writes the part of a suite that says what its nodes install: the version axes, `packages` and `setup`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from muster.starter.choosing import Choice, Chooser
from muster.starter.drafts import indented, inline_yaml
from muster.starter.reading import needs
from muster.starter.reading.repository import Repository, get
from muster.starter.reading.workflows import WorkflowJob

# The share of a project's files that import a framework that it is built on.
_BUILT_ON = 0.1
# Of more test files than this, a user may well have installed only what some of them import.
_FEW_FILES, _MOST_OF_MANY = 5, 0.75
# {pytest's option: its plugin's module, and what installs that}
_PLUGINS = {"--dist=each": ("xdist", "pytest-xdist"), "--forked": ("pytest_forked", "pytest-forked")}
_PLUGINS |= dict.fromkeys(("--with-mpi", "--only-mpi"), ("pytest_mpi", "pytest-mpi"))


@dataclass
class Installation:
    """Lines of YAML for a suite's `axes` and its `defaults`, the files that they are from, and a reason for doubt."""

    axes: list[str] = field(default_factory=list)
    defaults: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    obstacle: str | None = None


class Installer:
    """Works out the installations of one repository's suites."""

    def __init__(self, repository: Repository, chooser: Chooser) -> None:
        self._repository, self._code, self._calls = repository, chooser.code, chooser.calls
        # Only an environment that has a framework can be the project's.
        installed = needs.installed_versions()
        self._installed = installed if installed.keys() & {*needs.FRAMEWORKS} else {}

    def installation(self, choice: Choice, image: str | None) -> Installation:
        """Returns what the suite installs. An `image` brings its own versions."""
        made, framework = Installation(), None if image else self._framework(choice)
        python = None if image else self._add_axis(made, "python", choice.job)
        in_general = f"python:{'${{ matrix.python }}' if python else '3.12'}  # unused on local"
        made.defaults.append(f"image: {inline_yaml(image) if image else in_general}")
        made.defaults += ["python: ${{ matrix.python }}"] if python else []
        requirement = framework
        if (
            framework
            and self._add_axis(made, framework, choice.job)
            and not needs.pinned_version(self._repository, framework)
        ):
            requirement = f"{framework}==${{{{ matrix.{framework} }}}}.*"
            made.defaults.append(f'packages: ["{requirement}"]')
        self._add_checkout(made, choice.job)
        # Named in `setup` again, it keeps pip from replacing the matrix's version.
        self._add_setup(made, choice, {framework: requirement} if framework and requirement else {})
        if python and not needs.allows_python(self._repository, python):
            made.obstacle = f"pyproject.toml does not allow Python {python}; change the matrix"
        return made

    def _framework(self, choice: Choice) -> str | None:
        """Returns the framework whose version is an axis. An MPI project has one only if it is built on it."""
        of_launcher = {"torchrun": "torch", "plain": "jax"}.get(choice.launcher)
        return of_launcher or next((name for name in ("torch", "jax") if self._is_built_on(name, choice)), None)

    def _is_built_on(self, framework: str, choice: Choice) -> bool:
        code = self._code
        return all(framework in code.imports(file) for file in choice.tests) or code.users_of(framework) > _BUILT_ON

    def _add_axis(self, made: Installation, name: str, job: WorkflowJob | None) -> str | None:
        """Adds the axis for the version of Python or a framework, and returns that version if one is known.

        The active environment's comes first unless `setup` would replace it, since a local run then downloads nothing.
        """
        pinned, version = needs.pinned_version(self._repository, name), self._installed.get(name)
        remarks = ["as in the active Python"] if version else []
        if pinned and (name != "python" or not version):
            version, remarks = pinned[0], [f"from {pinned[1]}"]
        elif pinned and pinned[0] != version:
            remarks.append(f"{pinned[1]} has {pinned[0]}")
        if job and (tested := _tested_versions(job, name)):
            remarks.append(f"{job.name} tests {', '.join(tested)}")
        if remarks:
            made.axes.append(f"{name}: [{version}]  # {'; '.join(remarks)}" if version else f"# {name}: {remarks[0]}")
        return version

    def _add_checkout(self, made: Installation, job: WorkflowJob | None) -> None:
        """Adds the key `checkout`, if the install needs more than the repository's own files."""
        lines = []
        if needs.version_comes_from_git(self._repository):
            lines.append("git: true  # the project takes its version from git")
        if job and self._repository.has(".gitmodules") and "submodules:" in self._repository.text(job.file):
            lines.append(f"submodules: true  # {job.name} checks them out")
        made.defaults += ["checkout:", *indented(lines)] if lines else []

    def _add_setup(self, made: Installation, choice: Choice, tools: dict[str, str]) -> None:
        """Adds the key `setup`. `tools` is {module: the requirement for it}, to be installed in any case."""
        repository, code = self._repository, self._code
        imports = needs.imports_of(repository, code, choice.tests, 0)
        usual = needs.imports_of(repository, code, choice.tests, _MOST_OF_MANY * (len(choice.tests) > _FEW_FILES))
        texts = (repository.text(each) for file in choice.tests for each in [file, *code.conftests_of(file)])
        calls_mpirun = any(re.search(r"""\[\s*["']mpi(run|exec)["']""", text) for text in texts)
        uses_mpi = choice.launcher == "mpi" or calls_mpirun or "mpi4py" in imports
        tools = tools | dict(_PLUGINS[each] for each in choice.options if each in _PLUGINS)
        tools |= {} if choice.scripts else {"pytest": "pytest"}
        if uses_mpi and code.users_of("mpi4py") and "mpi4py" not in needs.own_packages(repository):
            tools["mpi4py"] = "mpi4py"
        beside = [call for call in self._calls if choice.launch and call.is_beside(choice.launch.call)]
        install = needs.find_install(repository, beside, imports, sorted(tools.values()))
        tests = ['[ "$MUSTER_OWN_MACHINE" ]']
        tests += [f"python -c 'import {', '.join(sorted({*usual, *tools}))}' 2>/dev/null"] if usual or tools else []
        # A project that is a plugin of pytest does nothing until it is installed.
        if "pytest11" in get(repository.pyproject, "project.entry-points", dict):
            tests.append(f"pip show -q {get(repository.pyproject, 'project.name', str)}")
        lines = [
            f"if {' && '.join(tests)}; then",
            '  echo "Using your Python as it is. To install all that CI would, run muster with MUSTER_OWN_MACHINE="',
            "  exit",
            "fi",
            *(["command -v mpiexec >/dev/null || pip install mpich"] if uses_mpi else []),
        ]
        made.defaults += ["setup: |", *indented([*lines, *install.commands])]
        made.sources = install.sources
        job = choice.job
        adds_libraries = any(re.search(r"\b(apt|yum|dnf|conda).* install\b", " ".join(call.words)) for call in beside)
        if needs.compiles(repository) and (adds_libraries or not (job and job.is_hosted)):
            made.obstacle = "its `setup` compiles code, and needs the tools and libraries for that"


def _tested_versions(job: WorkflowJob | None, name: str) -> list[str]:
    """Returns the versions of Python or a framework in a job's matrix."""
    axis = re.compile(r"py(thon)?([-_]?ver\w*)?" if name == "python" else rf"(py)?{name}([-_]?ver\w*)?")
    values = [value for each, listed in (job.matrix if job else {}).items() if axis.fullmatch(each) for value in listed]
    return list(dict.fromkeys(found[0] for value in values if (found := re.search(r"\d+\.\d+", value))))
