"""Notes, in a fork server, what each module's import does with variables and warnings, and which modules it imports.

muster_first_import.py replays these notes in each fork.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib.util
import itertools
import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

# Compiled libraries read these as they are loaded, where Python cannot see it.
_READ_BY_LIBRARIES = {
    "numpy": ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    "torch": (
        *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY"),
        *("TORCH_CPP_LOG_LEVEL", "TORCH_DISTRIBUTED_DEBUG", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
    ),
    "tensorflow": ("TF_CPP_MIN_LOG_LEVEL",),
}
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
# Nobody asks for this variable by name, so its count is that of the copies that were made of all of them.
_DECOY = "MUSTER_NODE_FOLDER"


class Deed(NamedTuple):
    """One thing that an import did: it `read` or `set` the variable `name`, or it `warned` with `value`."""

    serial: int
    kind: str
    name: str
    value: Any
    module: str


def namespace_of(module: object) -> dict[str, Any]:
    """Returns a module's globals. Asking it for an attribute would make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def is_third_party(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    is_library = isinstance(file, str) and ("-packages/" in file or not file.startswith(_STANDARD_LIBRARY))
    return is_library and namespace.get("__name__", "__main__") != "__main__"


class ImportNotes:
    """What has happened counts for the innermost third-party module whose import was under way."""

    def __init__(self) -> None:
        self._deeds: defaultdict[str, list[Deed]] = defaultdict(list)
        self._imports: defaultdict[str, set[str]] = defaultdict(set)
        # The variables that imports have set, each with its value.
        self.settings: set[tuple[str, str | None]] = set()
        self._serials = itertools.count()
        self._observing = False
        self._environ = {kind: getattr(type(os.environ), f"__{kind}item__") for kind in ("get", "set", "del")}

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Takes notes on the imports inside the block, and holds their warnings back."""
        usual: Any = type(os.environ)
        usual_import = builtins.__import__
        methods = {"__getitem__": self._get, "__setitem__": self._set, "__delitem__": self._delete}
        # As functions, so that they are given the mapping.
        noting = type(usual.__name__, (usual,), {name: _as_function(each) for name, each in methods.items()})

        def noting_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if self._observing:
                self._note_import(name, globals, fromlist, level)
            return usual_import(name, globals, locals, fromlist, level)

        os.environ.__class__ = os.environb.__class__ = noting
        builtins.__import__, self._observing = noting_import, True
        sys.meta_path.insert(0, self)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always")
                warnings.showwarning = self._hold_back
                yield
        finally:
            sys.meta_path.remove(self)
            self._observing, os.environ.__class__, os.environb.__class__ = False, usual, usual
            if builtins.__import__ is noting_import:
                builtins.__import__ = usual_import

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self._imports[_being_imported()].add(name)
        for variable in _READ_BY_LIBRARIES.get(name, ()):
            self._note("read", variable, os.environb.get(os.fsencode(variable)), name)

    def brought_by(self, module: str, known: set[str]) -> list[str]:
        """Returns the modules that an import of this one runs, but for those in `known`, and adds them to that."""
        found, waiting = [], [module]
        while waiting:
            if (name := waiting.pop()) and name not in known:
                known.add(name)
                found.append(name)
                waiting += [name.rpartition(".")[0], *self._imports.get(name, set()) - known]
        return found

    def deeds_of(self, modules: Iterable[str]) -> list[Deed]:
        """Returns what these modules did, in order. A variable that was only copied with all others is left out."""
        found = []
        for deeds in filter(None, map(self._deeds.get, modules)):
            reads = Counter(each.name for each in deeds if each.kind == "read" and each.value is not None)
            copied = {name for name, count in reads.items() if count <= reads[_DECOY]}
            found += [each for each in deeds if each.kind != "read" or each.name not in copied]
        return sorted(found, key=lambda each: each.serial)

    def _note(self, kind: str, name: Any, value: Any, module: str = "") -> None:
        if module := module or _being_imported():
            value = os.fsdecode(value) if isinstance(value, bytes) else value
            self._deeds[module].append(Deed(next(self._serials), kind, os.fsdecode(name), value, module))
            if kind == "set":
                self.settings.add((os.fsdecode(name), value))

    def _note_import(self, name: str, importer: Any, fromlist: Any, level: int) -> None:
        with contextlib.suppress(Exception):  # the import itself will say what is wrong
            full = importlib.util.resolve_name("." * level + name, importer["__package__"]) if level else name
            self._imports[_being_imported()].update([full, *(f"{full}.{each}" for each in fromlist or ())])

    def _get(self, environ: Any, name: Any) -> Any:
        try:
            value = self._environ["get"](environ, name)
        except KeyError:
            self._note("read", name, None)
            raise
        self._note("read", name, value)
        return value

    def _set(self, environ: Any, name: Any, value: Any) -> None:
        self._environ["set"](environ, name, value)
        self._note("set", name, value)

    def _delete(self, environ: Any, name: Any) -> None:
        self._environ["del"](environ, name)
        self._note("set", name, None)

    def _hold_back(self, message: Any, category: Any, filename: str, lineno: int, *_: Any, **__: Any) -> None:
        self._note("warned", category.__name__, (message, category, filename, lineno))


def _as_function(method: Any) -> Any:
    return lambda *arguments: method(*arguments)


def _being_imported() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and not (frame.f_code.co_name == "<module>" and is_third_party(frame.f_globals)):
        frame = frame.f_back
    return str(frame.f_globals["__name__"]) if frame else ""
