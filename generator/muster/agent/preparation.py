"""Gets a node ready: its Python environment, `setup`, and a first look at its versions and GPUs."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from . import devices, versions
from .downloads import Downloads
from .events import Fault, NodeReady, Notice
from .layout import NODE_MARK, Layout
from .process import Process, shell
from .reasons import Reason
from .recorder import Recorder
from .scripts import script
from .spec import Role, Spec
from .witness import CheckoutIndex

SHELL_STATE = ("_", "PWD", "OLDPWD", "SHLVL")
# A virtual environment is never managed, whatever its base is.
_PRINT_MARKER = (
    "import sys, sysconfig\n"
    "if sys.prefix == sys.base_prefix: print(sysconfig.get_path('stdlib') + '/EXTERNALLY-MANAGED')"
)
_IS_READ_ONLY = "import os, sys, sysconfig; sys.exit(os.access(sysconfig.get_path('purelib'), os.W_OK))"

# Commands that may bring a Python or packages of their own.
_SWITCHES = re.compile(
    r"(?<![\w.-])(uvx?|tox|nox|conda|mamba|micromamba|pixi|poetry|hatch|pdm|pipenv|rye|pyenv|pip[\d.]* +install"
    r"|virtualenv|venv|activate|module +load|spack|docker|podman|apptainer|singularity|bazel|ssh|python3\.\d+t?|pypy3?)"
    r"(?![\w-])|/python[\d.]*(?![\w.-])|/bin/(pytest|torchrun)|\bPATH=|(^|[;&]) *(source|\.) |\$\{?PYTHON\b",
    re.MULTILINE,
)
# Commands that replace PYTHONPATH, and those that make Python ignore it.
_NEW_PATH = re.compile(r"\bPYTHONPATH *:?=(?!\S*\$[{(]?PYTHONPATH)|\bunset +PYTHONPATH")
_ISOLATES = re.compile(r"\benv +(-i|-u +PYTHONPATH)\b|\bpython[\d.]*t? +(-\w+ +)*?-[A-Za-z]*[IES]\b")
# {a task runner: the files that it takes its commands from}
_RECIPES = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile"),
    "task": ("Taskfile.yml",),
}
_MAX_SCRIPT_BYTES = 200_000
_PYTEST_SETTINGS = (
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)


class NotReady(Exception):
    """The node cannot run the job, and `fault` says why."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def python_of(env: Mapping[str, str]) -> str:
    """Returns the Python in the first folder on PATH that has one, whether it is called python or python3."""
    for folder in env.get("PATH", os.defpath).split(os.pathsep):
        if found := shutil.which("python", path=folder) or shutil.which("python3", path=folder):
            return found
    return sys.executable


class Preparation:
    """Prepares one node. After `run`, its `env`, `workdir`, `sources` and `driver_cuda` are what the ranks get."""

    def __init__(self, layout: Layout, spec: Spec, recorder: Recorder) -> None:
        self._layout, self._spec, self._recorder = layout, spec, recorder
        self._node = spec.position.node
        self.workdir = Path(spec.workdir).resolve() if spec.workdir else layout.checkout
        self.env = self._first_environment()
        self.driver_cuda: int | None = None
        layout.began.touch()

    def run(self) -> None:
        """Installs what the job asks for, runs `setup`, and checks the GPUs and versions. Raises NotReady."""
        spec = self._spec
        self.sources = CheckoutIndex(self._layout, spec)
        if spec.borrowed:
            self._hide_outer_pytest_settings()
        self._share_downloads()
        self._start_forward_compatibility()
        layered = (spec.host_checkout is not None or spec.borrowed) and self._has_wanted_python()
        if spec.python and not layered:
            self._make_fresh_environment(spec.python)
        elif spec.packages or self._installs_by_itself(layered):
            self._make_layer()
        if spec.setup:
            self._run_keeping_exports("`setup`", spec.setup)
        if not (self.workdir / spec.working_directory).is_dir():
            what = f"the job's working directory is {spec.working_directory}, and node {self._node} has no such folder"
            raise NotReady(Fault(Reason.SETUP, f"{what}. Commit a file in it, or make it in `setup`", self._node))
        self._save_for_shell()
        if spec.gpus is not None:
            self._check_devices(spec.gpus)
        self._check_versions()

    def _first_environment(self) -> dict[str, str]:
        layout, spec = self._layout, self._spec
        for folder in (layout.checkout, layout.output):
            folder.mkdir(parents=True, exist_ok=True)
        env = {"PYTHONUNBUFFERED": "1", "USER": "muster", **os.environ}
        if not os.access(env.get("HOME", "/nonexistent"), os.W_OK):
            env["HOME"] = str(layout.scratch / "home")
            os.makedirs(env["HOME"], exist_ok=True)
        ours = {
            NODE_MARK: str(layout.root),
            "MUSTER_NODE_RANK": str(self._node),
            "MUSTER_NODES": str(spec.max_nodes),
            "MUSTER_PROCESSES": str(spec.processes),
            "MUSTER_ADDRESS": spec.position.address,
            "MUSTER_CHECKOUT": str(layout.checkout),
            "MUSTER_OUTPUT": str(layout.output),
        }
        return devices.with_mounted_driver({**env, **spec.env, **spec.role().env, **spec.secrets, **ours})

    def _hide_outer_pytest_settings(self) -> None:
        """Ends pytest's search for settings at the node's folder, if it could find a stranger's further up."""
        root = self._layout.root
        if any(os.path.exists(folder / name) for folder in root.parents for name in _PYTEST_SETTINGS):
            (root / "pytest.ini").touch()

    def _share_downloads(self) -> None:
        spec = self._spec
        unshared = Downloads(self._layout, spec, self.env).share()
        installs = " ".join([spec.setup or "", spec.role().script or "", "uv" if spec.python else ""])
        installs += " pip" if spec.packages and not spec.python else ""
        for tool, why in unshared.items():
            if re.search(rf"(?<!uv )\b{tool}", installs):
                self._recorder.emit(Notice(f"the lane's cells do not share the downloads of {tool}: {why}"))

    def _start_forward_compatibility(self) -> None:
        """Runs the check by which NVIDIA's NGC images let a newer CUDA work on an older driver.

        Their entrypoint, which muster does not run, reaches it through the file that ENV names.
        """
        if self._spec.gpus and self.env.get("_CUDA_COMPAT_PATH") and os.path.isfile(self.env.get("ENV", "")):
            self._run_keeping_exports("the image's check of CUDA's compatibility", 'set +eu; . "$ENV"; true')

    def _installs_by_itself(self, layered: bool) -> bool:
        """Says whether the job's own lines may install into a Python that they must not, or cannot, change."""
        setup = self._spec.setup
        if setup and (layered or self._is_read_only() or self._pip_would_refuse(setup)):
            return True
        return self._spec.borrowed and self._command().installs

    def _command(self) -> CommandText:
        return CommandText(self._spec.role(), self.env, self.workdir / self._spec.working_directory)

    def _is_read_only(self) -> bool:
        """Says whether `setup` could install nothing into the node's Python, and does not install for the user."""
        if not self._spec.may_be_read_only or "--user" in (self._spec.setup or "").split():
            return False
        return not subprocess.run([python_of(self.env), "-I", "-c", _IS_READ_ONLY], env=self.env).returncode

    def _pip_would_refuse(self, setup: str) -> bool:
        """Says whether the node's Python is externally managed (PEP 668), and the job does not overrule that."""
        if "--break-system-packages" in setup or "PIP_BREAK_SYSTEM_PACKAGES" in setup + " ".join(self.env):
            return False
        asked = subprocess.run([python_of(self.env), "-I", "-c", _PRINT_MARKER], env=self.env, capture_output=True)
        return os.path.isfile(asked.stdout.strip())

    def _has_wanted_python(self) -> bool:
        wanted = self._spec.python
        return not wanted or f"{self._default_python()['version']}.".startswith(f"{wanted}.")

    def _make_fresh_environment(self, python: str) -> None:
        uv, folder = self._uv(), self._layout.scratch / "venv"
        seed = ["--seed"] if self._spec.setup else []
        self._step(
            f"making a Python {python} environment", [uv, "venv", *seed, "--no-project", "-p", python, str(folder)]
        )
        self._activate(folder)
        self._install([uv, "pip", "install"], pre="--prerelease=allow")

    def _make_layer(self) -> None:
        """Installs `packages` into a throwaway environment that also sees the packages of the node's Python."""
        folder = self._layout.scratch / "venv"
        self._step("making an environment", [python_of(self.env), script("make_layer"), str(folder)])
        self._activate(folder)
        # uv does not see the packages under the layer, and would fetch a second PyTorch.
        self._install([str(folder / "bin" / "pip"), "install", "--disable-pip-version-check"], pre="--pre")

    def _activate(self, folder: Path) -> None:
        self.env["VIRTUAL_ENV"] = str(folder)
        self.env["PATH"] = os.pathsep.join([str(folder / "bin"), self.env.get("PATH", os.defpath)])
        for elsewhere in ("PYTHONHOME", "PIP_USER", "PIP_TARGET", "PIP_PREFIX", "UV_PYTHON", "UV_SYSTEM_PYTHON"):
            self.env.pop(elsewhere, None)

    def _install(self, installer: list[str], pre: str) -> None:
        spec = self._spec
        if spec.packages:
            options = (["--index-url", spec.index_url] if spec.index_url else []) + ([pre] if spec.pre else [])
            self._step("installing `packages`", [*installer, *options, *spec.packages])

    def _uv(self) -> str:
        if found := self.env.get("MUSTER_UV") or shutil.which("uv", path=self.env.get("PATH")):
            return found
        target = self._layout.scratch / "uv"
        command = [python_of(self.env), "-m", "pip", "install", "--quiet", "--target", str(target), "uv"]
        self._step("fetching uv, which `python` needs (put uv or pip in the image)", command)
        return str(target / "bin" / "uv")

    def _run_keeping_exports(self, what: str, commands: str) -> None:
        """Runs shell commands, and keeps the variables that they exported."""
        saved = self._layout.scratch / "exported.json"
        saved.unlink(missing_ok=True)
        save = shlex.join([sys.executable, "-I", "-S", script("save_environment"), str(saved)])
        # The trap covers an early `exit 0`; the last line, a script that sets a trap of its own.
        whole = f'trap {shlex.quote(save)} EXIT; eval {shlex.quote(commands)}\nset -- "$?"; {save}; exit "$1"'
        self._step(what, shell(whole, self.env))
        if saved.exists():
            exported = json.loads(saved.read_text())
            self.env = {name: value for name, value in exported.items() if name not in SHELL_STATE}
            self.env[NODE_MARK] = str(self._layout.root)

    def _check_devices(self, needed: int) -> None:
        seen = devices.ask_driver(self._node, needed, self.env, self._layout.scratch)
        self._recorder.emit(seen)
        if cuda := re.search(r"for CUDA (\d+)", seen.answer):
            self.driver_cuda = int(cuda[1])
        if seen.count < needed:
            self._refuse(Reason.NO_DEVICES, devices.shortage(seen, needed), devices.advice(os.environ))

    def _check_versions(self) -> None:
        """Refuses a job that is sure to run on other versions than the matrix's.

        This only saves time: the Pythons that the ranks really run decide the check.
        """
        role, python = self._spec.role(), self._default_python()
        command = self._command()
        switches = command.switches
        self._recorder.emit(NodeReady(self._node, python, switches, command.hides))
        # A script may yet get a package that is missing now, in a way that cannot be read from it.
        known = [each for each in self._spec.versions if role.pytest or versions.found_in(python, each["package"])]
        if switches:
            return
        mismatches = [versions.mismatch(each, python) for each in known]
        if wrong := "; ".join(filter(None, mismatches)):
            self._refuse(Reason.VERSION_MISMATCH, f"on node {self._node}, {wrong}", versions.VERSION_ADVICE)

    def _refuse(self, reason: Reason, what: str, fix: str) -> None:
        """Raises NotReady, except in a rehearsal, which only gets a notice."""
        if not self._spec.rehearsed:
            raise NotReady(Fault(reason, f"{what}. {fix}", self._node))
        if self._node == 0:
            self._recorder.emit(Notice(f"this rehearsal differs from the cell: {what}"))

    def _default_python(self) -> versions.Installation:
        if not self._spec.versions and os.path.samefile(python_of(self.env), sys.executable):
            from .hooks.muster_witness import interpreter

            return cast(versions.Installation, {**interpreter(), "packages": {}})
        report = self._layout.scratch / "versions.json"
        packages = [f"{each['package']}={','.join(each['distributions'])}" for each in self._spec.versions]
        self._step("reading versions", [python_of(self.env), script("report_versions"), str(report), *packages])
        python: versions.Installation = json.loads(report.read_text())
        return python

    def _save_for_shell(self) -> None:
        lines = [f"export {name}={shlex.quote(value)}" for name, value in self.env.items() if name.isidentifier()]
        text = "\n".join([*lines, f"cd {shlex.quote(str(self.workdir))}", ""])
        self._layout.rank_environment.touch(mode=0o600)
        self._layout.rank_environment.write_bytes(os.fsencode(text))

    def _step(self, what: str, argv: list[str]) -> None:
        """Runs a command into the node's set-up log, and raises NotReady if it fails."""
        log = f"logs/setup-node-{self._node}.log"
        process = Process(argv, self.env, self.workdir, lambda data: self._recorder.log(log, data))
        code = process.wait()
        process.drain(0.5)  # a server that it left running keeps the pipe open
        if code:
            message = f"{what} failed on node {self._node} with exit code {code}"
            raise NotReady(Fault(Reason.SETUP, message, self._node, excerpt=process.tail()))


class CommandText:
    """The text of a job's command, with that of the shell scripts and makefiles that it names."""

    def __init__(self, role: Role, env: Mapping[str, str], workdir: Path) -> None:
        # A wrapped container's command reaches the agent in variables.
        words = [value for name, value in env.items() if name.startswith("MUSTER_WORD_")]
        self._script = role.script or ""
        texts = [] if role.pytest is not None else [" ".join([self._script, *(role.argv or []), *words])]
        read: set[str] = set()
        for text in texts:  # grows as further scripts are found
            for word in set(re.findall(r"[\w./-]+", text)) - read:
                read.add(word)
                for name in _RECIPES.get(word, (word,)):
                    if content := _read_script(workdir / name):
                        texts.append(content)
        self._text = re.sub(r"^\s*#(?!!).*", "", "\n".join(texts), flags=re.MULTILINE)

    @property
    def switches(self) -> bool:
        """Says whether its Python or packages may differ from the node's. A false alarm only puts the check off."""
        return bool(_SWITCHES.search(self._text)) or "PYTHONPATH=" in self._text

    @property
    def may_change_python(self) -> bool:
        """Says whether it may run another interpreter than the node's, and not only add packages to that one."""
        return bool(_SWITCHES.search(re.sub(r"\b(uv +)?pip[\d.]* +install\b", "", self._text)))

    @property
    def installs(self) -> bool:
        return bool(re.search(r"\bpip[\d.]* +install\b", self._text))

    @property
    def hides(self) -> bool:
        """Says whether it may start a Python that does not load muster's hooks."""
        # Where the job's own script names PYTHONPATH, the commands on the node's PATH are wrapped to restore it.
        restored = "PYTHONPATH" in self._script and not _SWITCHES.search(self._text)
        return bool(_ISOLATES.search(self._text) or (_NEW_PATH.search(self._text) and not restored))


def _read_script(path: Path) -> str:
    """Returns the text of a shell script or a makefile, the #! line of any other script, or else nothing."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size < _MAX_SCRIPT_BYTES:
            text = path.read_text(errors="replace")
            is_recipe = any(path.name in names for names in _RECIPES.values())
            if is_recipe or path.suffix in (".sh", ".bash", ".mk") or re.match(r"#!.*sh\b", text):
                return text
            return text.partition("\n")[0] if text.startswith("#!") else ""
    return ""
