"""Notices where a preloaded module is not what the tests would have got by importing it themselves.

A module reads variables and raises warnings as it is imported, and a conftest may have changed either by then. So both
are noted in the fork server, and compared in each fork at the moment when it first imports the module.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from opcode import opmap
from posix import getpid
from types import FrameType, ModuleType
from typing import Any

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

# Set in a fork that runs pytest, for muster_pytest.py.
guard: Guard | None = None


def namespace_of(module: object) -> dict[str, Any]:
    """Returns a module's globals. Asking it for an attribute would make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_third_party(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    is_library = isinstance(file, str) and ("-packages/" in file or not file.startswith(_STANDARD_LIBRARY))
    return is_library and namespace.get("__name__", "__main__") != "__main__"


class _Package:
    """What the import of one top-level package has depended on, and has done."""

    def __init__(self) -> None:
        self.reads: Counter[str] = Counter()
        self.warnings: list[tuple[Any, type[Warning], str, int]] = []
        self.specs: list[ModuleSpec] = []
        # The other packages that it imports.
        self.brings: set[str] = set()

    def variables(self, name: str) -> list[str]:
        by_name = [variable for variable, count in self.reads.items() if count > self.reads[_DECOY]]
        return by_name + list(_READ_BY_LIBRARIES.get(name, ()))


class EarlyImports:
    """The fork server's notes on its imports. What happens counts for each package whose import is under way."""

    def __init__(self) -> None:
        self._packages: defaultdict[str, _Package] = defaultdict(_Package)

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Notes what the imports inside the block read, and holds their warnings back."""
        usual = type(os.environ)

        def read(environ: Any, name: str) -> str:
            for each in self._being_imported():
                each.reads[name] += 1
            return usual.__getitem__(environ, name)

        def hold_back(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any) -> None:
            for each in self._being_imported()[:1]:
                each.warnings.append((message, category, filename, lineno))

        os.environ.__class__ = type(usual.__name__, (usual,), {"__getitem__": read})
        sys.meta_path.insert(0, self)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("always")
                warnings.showwarning = hold_back
                yield
        finally:
            sys.meta_path.remove(self)
            os.environ.__class__ = usual

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if path is None:
            for each in self._being_imported():
                each.brings.add(name)

    def variables_read(self, module: str) -> list[str]:
        """Returns the variables on which a module that has been imported depends."""
        top = module.partition(".")[0]
        names = sorted({top, *self._packages[top].brings} & sys.modules.keys())
        return [variable for name in names for variable in self._packages[name].variables(name)]

    def finish(self, watched: Iterable[str]) -> None:
        """Names the modules for whose first import each fork is to wait."""
        for name in watched:
            namespace = namespace_of(sys.modules.get(name))
            if _is_third_party(namespace):
                package = self._packages[name.partition(".")[0]]
                package.specs += [spec for spec in [namespace.get("__spec__")] if type(spec) is ModuleSpec]
                # The finder has not seen those that were there already.
                modules = (each for each in list(namespace.values()) if type(each) is ModuleType)
                package.brings.update(str(vars(each).get("__name__")).partition(".")[0] for each in modules)
        _spare_plugins_a_warning(set(sys.modules))

    def guard(self, refuse: Callable[[str, str], None], start_afresh: Callable[[], None]) -> None:
        global guard
        guard = Guard({name: each for name, each in self._packages.items() if each.specs}, refuse, start_afresh)

    def _being_imported(self) -> list[_Package]:
        """Returns the packages whose import is under way, the innermost first."""
        frame: FrameType | None = sys._getframe(1)
        names: dict[str, None] = {}
        while frame:
            if frame.f_code.co_name == "<module>" and _is_third_party(frame.f_globals):
                names[str(frame.f_globals["__name__"]).partition(".")[0]] = None
            frame = frame.f_back
        return [self._packages[name] for name in names]


class Guard:
    """Waits in a fork for the first import of each package. It starts pytest afresh if that would have gone otherwise.

    Once the tests have begun it is too late for that, and the test fails, which is better than a pass that is void.
    """

    def __init__(
        self, packages: dict[str, _Package], refuse: Callable[[str, str], None], start_afresh: Callable[[], None]
    ) -> None:
        self._waiting, self._refuse, self._start_afresh = packages, refuse, start_afresh
        self._first_env, self._pid = dict(os.environ), getpid()
        self.collecting = True
        self.failure = ""
        for name, package in packages.items():
            # To import a module that is there already, Python only asks its spec whether it is still being imported.
            asked = property(lambda _, name=name: self._on_question(name, sys._getframe(1)))  # type: ignore[misc]
            watched = type("ModuleSpec", (ModuleSpec,), {"_initializing": asked})
            for spec in package.specs:
                spec.__class__ = watched

    def _on_question(self, name: str, asker: FrameType) -> bool:
        code = asker.f_code
        # The same question comes for an attribute that a module lacks.
        by_call = "importlib" in code.co_filename or "__import__" in code.co_names
        if by_call or code.co_code[asker.f_lasti] == opmap["IMPORT_NAME"]:
            self._on_first_import(name)
        return False

    def _on_first_import(self, name: str) -> None:
        if not (package := self._waiting.pop(name, None)):
            return
        for spec in package.specs:
            spec.__class__ = ModuleSpec
        for other in package.brings:
            self._on_first_import(other)
        if why := self._changed_variable(name, package) or _repeat_warnings(package):
            self._refuse(name, why)
            if self.collecting and getpid() == self._pid and not _has_peers():
                self._start_afresh()
            self.failure = f"{name} {why}, but `preload` had imported it already. Remove `preload` from this job"

    def _changed_variable(self, name: str, package: _Package) -> str:
        changed = [each for each in package.variables(name) if os.environ.get(each) != self._first_env.get(each)]
        return f"reads {changed[0]} when it is imported, which the tests set before that" if changed else ""


def _repeat_warnings(package: _Package) -> str:
    """Raises the import's warnings under the tests' own filters, and describes the first that these make an error."""
    if not package.warnings:
        return ""
    names = {namespace_of(each).get("__file__"): name for name, each in list(sys.modules.items())}
    shown: dict[Any, Any] = {}
    for message, category, file, line in package.warnings:
        try:
            warnings.warn_explicit(message, category, file, line, names.get(file), shown)
        except Warning:
            return f"raises a {category.__name__} when it is imported, which the tests treat as an error"
    return ""


def _has_peers() -> bool:
    """Says whether other ranks have met this very process, so that no other can take its place."""
    return "mpi4py.MPI" in sys.modules or getattr(sys.modules.get("muster_witness"), "joined_torch_group", False)


def _spare_plugins_a_warning(preloaded: set[str]) -> None:
    """Keeps pytest from warning that it cannot rewrite a plugin's asserts, which `-W error` would make fatal."""
    hook = sys.modules["_pytest.assertion.rewrite"].AssertionRewritingHook
    warn = hook._warn_already_imported
    hook._warn_already_imported = lambda self, name: name in preloaded or warn(self, name)
