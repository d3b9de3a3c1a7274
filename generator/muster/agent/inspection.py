"""Reads stacks, coverage and blocked calls from one rank's processes. hooks/muster_hook.py is the other side."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shlex
import shutil
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

from .layout import Layout
from .process import Process, exists, kill_marked, marked, remove_mpi_segments, signal_each
from .spec import Spec
from .stacks import readable_stack
from .threads import wait_until

RANK_MARK = "MUSTER_HOOK"
_HOOKS = str(Path(__file__).with_name("hooks"))
_SKIPPED_FOLDERS = ("site-packages", "node_modules", "__pycache__")


def with_hooks_on_path(env: Mapping[str, str], layout: Layout) -> dict[str, str]:
    """Adds the variables that are the same for all of a node's ranks and launches. They start no hook yet."""
    dumps = str(layout.out / "diagnostics" / "nccl-trace-rank-")
    hooked = {"PYTHONFAULTHANDLER": "1", "TORCH_FR_DUMP_TEMP_FILE": dumps, **env}
    hooked["PYTHONPATH"] = os.pathsep.join(filter(None, [_HOOKS, env.get("PYTHONPATH")]))
    hooked["MUSTER_NAMESAKES"] = " ".join(_namesakes(layout.checkout))
    return hooked


class Inspector:
    """Looks into the Python processes of one rank, through the files that their hooks keep in `folder`."""

    def __init__(self, layout: Layout, spec: Spec, name: str) -> None:
        self._layout, self._spec = layout, spec
        self.folder = layout.scratch / "ranks" / name
        self._data = layout.out / "raw-coverage" / name
        self.folder.mkdir(parents=True)

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """Returns a rank's variables with those added that load the hooks and start coverage."""
        hooked = {**with_hooks_on_path(env, self._layout), RANK_MARK: str(self.folder)}
        if "PYTHONPATH" in (self._spec.role().script or ""):
            hooked["PATH"] = os.pathsep.join([self._wrap_commands(env), env.get("PATH", os.defpath)])
        if self._spec.coverage:
            (self._data / "own").mkdir(parents=True)
            hooked["MUSTER_COVERAGE"] = json.dumps(self._coverage_settings())
            hooked["COVERAGE_FILE"] = str(self._data / "own" / ".coverage")  # for pytest-cov and `coverage run`
        return hooked

    def processes(self) -> list[int]:
        return marked(RANK_MARK, str(self.folder))

    def all_gone(self) -> bool:
        return not self.processes()

    def saw_python(self) -> bool:
        return any(self.folder.glob("stack.*"))

    def leaving(self) -> str:
        """Returns "leaving" while a process waits in MPI_Finalize, "raised" if an exception led there, or nothing."""
        for path in self.folder.glob("leaving.*"):
            with contextlib.suppress(OSError):
                if exists(int(path.suffix[1:])):
                    return path.read_text()
        return ""

    def terminate_all(self, first: Process, gone: Callable[[], bool], seconds: float) -> None:
        """Sends SIGTERM to `first` and all that it started, waits this long at most for `gone`, and kills them."""
        pids = self.processes()
        remove_mpi_segments(pids)
        signal_each(first.outside_group(pids), signal.SIGTERM)
        first.signal(signal.SIGTERM)
        wait_until(gone, seconds, interval=0.03)
        first.signal(signal.SIGKILL)
        kill_marked(RANK_MARK, str(self.folder))

    def stacks(self) -> str:
        """Has each of the rank's Python processes dump its stacks, and returns them."""
        files = {int(path.suffix[1:]): path for path in self.folder.glob("stack.*")}
        answering = (pid for pid in sorted(self.processes()) if (self.folder / f"ask.{pid}").exists())
        live = {pid: files[pid] for pid in answering if pid in files}
        signal_each(list(live), signal.SIGURG)
        sizes: list[int] = []

        def written() -> bool:
            before = list(sizes)
            sizes[:] = [path.stat().st_size for path in live.values()]
            return all(sizes) and sizes == before

        wait_until(written, 3, interval=0.05)
        stacks = {pid: readable_stack(path.read_text(errors="replace")) for pid, path in live.items()}
        return "\n".join(f"Process {pid}:\n{text}" if len(stacks) > 1 else text for pid, text in stacks.items())

    def save_coverage(self) -> None:
        if self._spec.coverage:
            self._ask(b"s", 5)

    def seconds_in_collective(self) -> float:
        """Returns how long one and the same collective call has been seen to last, over repeated questions."""
        return max(self._ask(b"c", 1), default=0.0)

    def unmeasured(self, still_running: bool = False) -> str:
        """Says why some or all of the rank's coverage is missing, or nothing if none is."""
        if not self._spec.coverage:
            return ""
        gaps = [path.read_text(errors="replace") for path in self.folder.glob("unmeasured")]
        unsaved = [int(path.suffix[1:]) for path in self.folder.glob("unsaved.*")]
        if killed := sum(not (still_running and exists(pid)) for pid in unsaved):
            whose = "a process was killed before it" if killed == 1 else f"{killed} processes were killed before they"
            gaps.append(f"{whose} could save the last lines")
        if not gaps and not any(path.is_file() for path in self._data.rglob("*")):
            if self.saw_python():
                return "it was killed before it could save its data"
            return "it ran no Python, or only one that ignores or replaces PYTHONPATH"
        return "; ".join(gaps)

    def _ask(self, question: bytes, seconds: float) -> list[float]:
        """Puts a question to each live process (`s`: save coverage, `c`: only answer), and returns the answers."""
        answers = []
        for fifo in self.folder.glob("ask.*"):
            answer = fifo.with_name("answer" + fifo.suffix)
            answer.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # no reader: that process has ended
                descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
                with open(descriptor, "wb", buffering=0) as pipe:
                    os.kill(int(fifo.suffix[1:]), 0)  # a fork keeps its ended parent's FIFO open
                    pipe.write(question)
                answers.append(answer)
        wait_until(lambda: all(path.exists() for path in answers), seconds)
        return [float(path.read_text()) for path in answers if path.exists()]

    def _wrap_commands(self, env: Mapping[str, str]) -> str:
        """Returns a folder of wrappers that restore the hooks, which `PYTHONPATH=src python ...` would drop."""
        folder = self.folder / "bin"
        folder.mkdir()
        restore = f"PYTHONPATH={shlex.quote(_HOOKS)}${{PYTHONPATH:+:$PYTHONPATH}}"
        for name in ("python", "python3", "pytest", "torchrun"):
            if real := shutil.which(name, path=env.get("PATH")):
                (folder / name).write_text(f'#!/bin/sh\n{restore} exec {shlex.quote(real)} "$@"\n')
                (folder / name).chmod(0o755)
        return str(folder)

    def _coverage_settings(self) -> dict[str, object]:
        spec, checkout = self._spec, self._layout.checkout
        workdir = Path(spec.workdir).resolve() if spec.workdir else checkout
        # The caller's environment may hold an editable install of the checkout that was copied.
        original = [Path(spec.host_checkout)] if spec.host_checkout else []
        roots = list(dict.fromkeys([workdir, checkout, *original]))
        if spec.coverage_source:
            paths = {path for name in spec.coverage_source for path in (name, name.replace(".", "/").strip("/"))}
            places = [root / top / path for root in roots for top in ("", "src") for path in sorted(paths - {""})]
            folders = [place for place in places if place.is_dir()]
            packages = [name for name in spec.coverage_source if all(map(str.isidentifier, name.split(".")))]
            # An installed copy is known by its package's name.
            packages += [folder.name for folder in folders if (folder / "__init__.py").exists()]
            non_packages = [folder for folder in folders if not (folder / "__init__.py").exists()]
            packages += [path.parent.name for folder in non_packages for path in folder.glob("*/__init__.py")]
            folders += [place.parent for place in places if place.is_file()]
        else:
            folders = [root for root in roots if root != root.parent]
            folders += [root / "src" for root in folders if any(root.glob("src/*/__init__.py"))]
            found = [*checkout.glob("*/__init__.py"), *checkout.glob("src/*/__init__.py")]
            packages = [path.parent.name for path in found]  # `pip install .` runs them from site-packages
        return {
            "root": str(workdir),
            "libraries": str(self._layout.libraries),
            "data_file": str(self._data / ".coverage"),
            "branch": spec.coverage_branch,
            "source": spec.coverage_source,
            "folders": [str(folder) for folder in folders],
            "packages": sorted(set(packages)),
            "omit": [f"{_HOOKS}/*"],
        }


@functools.cache
def _namesakes(checkout: Path) -> list[str]:
    """Lists the checkout's modules that have the name of one that the hooks may import."""
    names: set[str] = set()
    for folder, subfolders, files in os.walk(checkout):
        subfolders[:] = [name for name in subfolders if not name.startswith(".") and name not in _SKIPPED_FOLDERS]
        if modules := [name[:-3] for name in files if name.endswith(".py")]:
            names.update(modules, [os.path.basename(folder)])
    standard = Path(os.__file__).parent
    libraries = {path.name.partition(".")[0] for path in (*standard.glob("*"), *standard.glob("lib-dynload/*"))}
    return sorted(names & {*libraries, "coverage", "tomli", "tomllib"})
