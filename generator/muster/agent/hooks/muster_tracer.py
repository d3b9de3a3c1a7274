"""Gives coverage the fastest way to trace that this Python can have, and tells the user if only the slow one is left.

The payload has coverage's compiled tracer for each kind of Python, and a newer coverage for Python 3.14 and later,
as run/tracers.py chose them.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from typing import Any

# Among the payload's libraries: TRACERS/VERSION/KIND.so, or that with PACKED after it, and why there are no more.
TRACERS, PACKED, WHY_MISSING = "muster-tracers", ".zlib", "missing.txt"
# The newer coverage is TRACERS/VERSION/WHEEL, and is unpacked beside that.
WHEEL = "coverage.whl"
_TRACER = "coverage.tracer"
# Under sys.monitoring, an earlier coverage misses branches that ran, or raises KeyError in the program.
_MONITORS_BRANCHES_FROM = (7, 17, 5)
_GREEN_THREADS = {"greenlet", "eventlet", "gevent"}
# No standard tool claims these ids of sys.monitoring.
_FREE_TOOL_IDS = (4, 3)
_INSTALL = "install coverage in that Python, in the image or in `setup`"


def own_kind() -> str:
    """Returns what a compiled module has to fit to load here, such as `cp313t-glibc-x86_64`."""
    name = "cp" if sys.implementation.name == "cpython" else sys.implementation.name
    python = f"{name}{sys.version_info[0]}{sys.version_info[1]}{'t' if 't' in sys.abiflags else ''}"
    system = "macos" if sys.platform == "darwin" else "musl"
    with contextlib.suppress(ValueError, OSError):
        if (os.confstr("CS_GNU_LIBC_VERSION") or "").startswith("glibc"):
            system = "glibc"
    return f"{python}-{system}-{os.uname().machine.replace('arm64', 'aarch64')}"


class Tracers:
    """The compiled tracers among a node's `libraries`."""

    def __init__(self, libraries: str) -> None:
        self._libraries, self._folder = libraries, f"{libraries}/{TRACERS}"
        self._trouble = ""

    def import_coverage(self) -> Any:
        """Imports coverage, and lends it a tracer if it has none."""
        sys.meta_path.insert(0, self)
        # Images often forbid byte code, and each process would then compile muster's copy for half a second.
        forbidden = sys.dont_write_bytecode
        if forbidden and (found := PathFinder.find_spec("coverage")):
            sys.dont_write_bytecode = not self._is_ours(found.origin)
        try:
            return importlib.import_module("coverage")
        finally:
            sys.dont_write_bytecode = forbidden
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "coverage":
            return self._find_newer()
        if name != _TRACER or PathFinder.find_spec(name, path):
            return None
        # Only the very same version will do, since they pack branches in different ways.
        version = importlib.import_module("coverage.version").__version__
        file = f"{self._folder}/{version}/{own_kind()}.so"
        if not os.path.exists(file) and os.path.exists(file + PACKED):
            try:
                _unpack(file)
            except Exception as error:
                self._trouble = f"it could not be unpacked: {getattr(error, 'strerror', error)}"
        if not os.path.exists(file):
            return None
        spec = ModuleSpec(name, ExtensionFileLoader(name, file), origin=file)
        spec.has_location = True
        return spec

    def _find_newer(self) -> ModuleSpec | None:
        """Finds the newer coverage, if this Python needs it and has none of its own."""
        if sys.version_info < (3, 14) or not os.path.isdir(self._folder):
            return None
        others = (each.find_spec("coverage", None) for each in sys.meta_path if each is not self)
        if (usual := next(filter(None, others), None)) and self._is_ours(usual.origin):
            for folder in (f"{self._folder}/{name}" for name in os.listdir(self._folder)):
                if os.path.exists(f"{folder}/{WHEEL}"):
                    try:
                        return PathFinder.find_spec("coverage", [_unpacked_wheel(folder)])
                    except Exception as error:
                        self._trouble = f"it could not be unpacked: {getattr(error, 'strerror', error)}"
        return usual

    def require_for_green_threads(self, coverage: Any, measurement: Any) -> None:
        """Raises an error that names the fix, where coverage's own would not."""
        if _TRACER not in sys.modules and (green := _GREEN_THREADS & {*(measurement.config.concurrency or ())}):
            why, fix = self._cause(coverage)
            raise RuntimeError(f"`concurrency = {min(green)}` needs the compiled tracer: {why}. To measure, {fix}")

    def tell_if_slow(self, coverage: Any, measurement: Any) -> None:
        """Adds a Notice to the node's events, once for each kind of Python, unless the project wants that tracer."""
        if measurement._collector.tracer_name() != "PyTracer" or _chosen_core(measurement) == "pytrace":
            return
        python, system, machine = own_kind().split("-")
        name = "Python" if python.startswith("cp") else sys.implementation.name
        which = f"{name} {sys.version_info[0]}.{sys.version_info[1]}{'t' if 't' in sys.abiflags else ''}"
        why, fix = self._cause(coverage)
        message = (
            f"coverage has only its slow tracer in the node's {which} ({system}, {machine}), so pure Python code may "
            f"take 20 times as long: {why}. To measure at full speed, {fix}"
        )
        root = os.path.dirname(os.path.dirname(self._libraries))
        with contextlib.suppress(OSError):
            open(f"{root}/scratch/slow-tracer-{python}-{system}", "x").close()
            with open(f"{root}/out/events.jsonl", "ab", buffering=0) as events:
                events.write(json.dumps({"event": "Notice", "message": message}).encode() + b"\n")

    def _cause(self, coverage: Any) -> tuple[str, str]:
        """Returns why there is no compiled tracer, and what to do about it."""
        if sys.implementation.name != "cpython":
            return "its compiled tracer is only for CPython", "use CPython, or else set `coverage: false`"
        if not self._is_ours(coverage.__file__):
            why = f"that Python's own coverage {coverage.__version__} has no compiled tracer that loads"
            if sys.version_info >= (3, 14) and not _monitors_branches():
                return why, "upgrade it, or give the job an environment without it, as `python` does"
            return why, "install it from a wheel for that Python, or uninstall it so that muster's copy is used"
        if os.path.exists(f"{self._folder}/{coverage.__version__}/{own_kind()}.so"):
            error = getattr(sys.modules.get("coverage.core"), "IMPORT_ERROR", "").rpartition(".so: ")[2]
            return f"muster's compiled tracer does not load there ({error})", _INSTALL
        if self._trouble:
            return f"muster brought a compiled tracer, but {self._trouble}", _INSTALL
        with contextlib.suppress(OSError), open(f"{self._folder}/{WHY_MISSING}", encoding="utf-8") as file:
            index = "let the runner reach a package index (PIP_INDEX_URL names a mirror)"
            return f"the runner could not fetch the compiled one, since {file.read()}", f"{index}, or {_INSTALL}"
        return "muster brought no compiled tracer for it", _INSTALL

    def _is_ours(self, file: str | None) -> bool:
        return (file or "").startswith(f"{self._libraries}/")


def _unpack(file: str) -> None:
    draft = f"{file}.{os.getpid()}"
    with open(file + PACKED, "rb") as packed, open(draft, "wb") as unpacked:
        unpacked.write(importlib.import_module("zlib").decompress(packed.read()))
    os.replace(draft, file)


def _unpacked_wheel(folder: str) -> str:
    """Returns a folder with the wheel's content. From the wheel itself, each process would have to compile it anew."""
    target, draft = f"{folder}/unpacked", f"{folder}/unpacked.{os.urandom(6).hex()}"
    if not os.path.isdir(target):
        with importlib.import_module("zipfile").ZipFile(f"{folder}/{WHEEL}") as wheel:
            wheel.extractall(draft)
        try:
            os.rename(draft, target)
        except OSError:
            if not os.path.isdir(target):  # else another process was faster
                raise
    return target


def _monitors_branches() -> bool:
    return bool(sys.modules["coverage.version"].version_info[:3] >= _MONITORS_BRANCHES_FROM)


def _chosen_core(measurement: Any) -> str | None:
    config = measurement.config
    return "pytrace" if config.timid else getattr(config, "core", None) or os.environ.get("COVERAGE_CORE")


def choose_core(measurement: Any) -> None:
    """Chooses between the compiled tracer and sys.monitoring, where the project has not, or would get wrong results."""
    config = measurement.config
    if sys.version_info < (3, 12) or not hasattr(config, "core"):
        return
    chosen = _chosen_core(measurement)
    if chosen in (None, "sysmon") and config.branch and not _monitors_branches():
        config.core = "ctrace"  # without it, coverage takes the one in Python
    elif chosen:
        return
    elif _GREEN_THREADS & {*config.concurrency}:
        config.core = "ctrace"  # the default of Python 3.14 would refuse to start
    elif _TRACER not in sys.modules and not config.branch:
        config.core = "sysmon"


@contextlib.contextmanager
def own_tool_id() -> Iterator[None]:
    """Has a measurement that starts in this block leave coverage's id in sys.monitoring to the job's own tools."""
    monitoring: Any = getattr(sys, "monitoring", None)
    tracer_class = getattr(sys.modules.get("coverage.sysmon"), "SysMonitor", None)
    if not (monitoring and tracer_class):
        yield
        return
    start = tracer_class.start

    def start_apart(tracer: Any) -> Any:
        tracer.myid = next((each for each in _FREE_TOOL_IDS if monitoring.get_tool(each) is None), tracer.myid)
        return start(tracer)

    tracer_class.start = start_apart
    try:
        yield
    finally:
        tracer_class.start = start


class Switch:
    """Turns a started collector off and on, for a test that is not to be measured.

    One that has its own id in sys.monitoring goes on beside other collectors. If those paused it, as they do any other,
    it would never again see the functions that it had already met.
    """

    def __init__(self, collector: Any) -> None:
        self._collector = collector
        self._tool = getattr(collector.tracers[0], "myid", None)
        self._callbacks: dict[int, Any] = {}
        self.runs_beside_others = self._tool in _FREE_TOOL_IDS
        if self.runs_beside_others:
            collector.pause = collector.resume = collector.post_fork = lambda: None
            collector.stop = self._stop

    def goes_on_beside(self, other: Any) -> bool:
        """Says whether this one goes on while another collector runs, and arranges for that before the other starts."""
        uses_monitoring = not getattr(getattr(other, "core", None), "systrace", True)
        if self.runs_beside_others or not uses_monitoring or self._tool is not None or sys.version_info < (3, 14):
            return self.runs_beside_others
        # The other's branches may be wrong, and it does not need the trace function.
        other.stop = self._undisturbed(other.stop)
        other.start = self._undisturbed(other.start)
        return True

    def _undisturbed(self, action: Callable[[], None]) -> Callable[[], None]:
        def act() -> None:
            self._collector.pause = self._collector.resume = lambda: None
            try:
                action()
            finally:
                del self._collector.pause, self._collector.resume

        return act

    def off(self) -> None:
        if self.runs_beside_others:
            monitoring = vars(sys)["monitoring"]
            for name in ("LINE", "PY_RETURN", "BRANCH_LEFT", "BRANCH_RIGHT"):
                if (event := getattr(monitoring.events, name, None)) and event not in self._callbacks:
                    self._callbacks[event] = monitoring.register_callback(self._tool, event, None)
        elif self._collector._collectors[-1] is self._collector:
            self._collector.pause()

    def on(self) -> None:
        if self.runs_beside_others:
            while self._callbacks:
                vars(sys)["monitoring"].register_callback(self._tool, *self._callbacks.popitem())
        elif self._collector._collectors[-1] is self._collector:
            self._collector.resume()

    def _stop(self) -> None:
        type(self._collector).pause(self._collector)
        with contextlib.suppress(ValueError):  # a collector that starts in a fork drops its parent's
            self._collector._collectors.remove(self._collector)
