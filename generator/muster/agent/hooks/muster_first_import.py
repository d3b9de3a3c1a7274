"""Makes the tests' first import of a preloaded module go as it would have gone, or notices that it cannot.

As it is imported, a module reads and sets variables and raises warnings. A conftest may have changed the variables or
the warnings' filters by then. So each fork replays the fork server's notes when it first imports the module.
"""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from opcode import opmap
from posix import getpid
from types import FrameType
from typing import Any

_notes = importlib.import_module("muster_import_notes")

# Set in a fork that runs pytest, whose plugin it becomes.
guard: Guard | None = None


class _WatchedSpec(ModuleSpec):
    """To import a module that is there already, Python only asks its spec whether it is still being imported."""

    @property
    def _initializing(self) -> bool:
        if guard and _is_importing(sys._getframe(1)):
            guard.on_import(self.name)
        return False


def watch(modules: Iterable[str]) -> None:
    """Has the imports of these modules, which are there already, reach the guard."""
    for namespace in (_notes.namespace_of(sys.modules.get(name)) for name in modules):
        if type(namespace.get("__spec__")) is ModuleSpec and _notes.is_third_party(namespace):
            namespace["__spec__"].__class__ = _WatchedSpec
    _spare_plugins_a_warning(set(sys.modules))


class Guard:
    """Replays each module's import in one fork, and starts pytest afresh if it would have gone otherwise.

    `tell` is given the module, the reason, and whether it is too late for that.
    """

    def __init__(self, notes: Any, tell: Callable[[str, str, bool], None], start_afresh: Callable[[], None]) -> None:
        self._notes, self._tell, self._start_afresh = notes, tell, start_afresh
        self._imported: set[str] = set()
        self._first_env, self._pid = dict(os.environ), getpid()
        self._collecting = True

    def pytest_collection_finish(self) -> None:
        self._collecting = False

    def on_import(self, name: str) -> None:
        modules = self._notes.brought_by(name, self._imported)
        spec = _notes.namespace_of(sys.modules.get(name)).get("__spec__")
        if type(spec) is _WatchedSpec:
            spec.__class__ = ModuleSpec  # type: ignore[assignment]
        shown: dict[Any, Any] = {}
        for deed in self._notes.deeds_of(modules):
            if why := self._changed_by_tests(deed) or _repeat(deed, shown):
                too_late = not self._collecting or getpid() != self._pid or _has_peers()
                self._tell(deed.module, why, too_late)
                if not too_late:
                    self._start_afresh()

    def _changed_by_tests(self, deed: Any) -> str:
        """Describes a read that would now give another value, unless only the order of the imports accounts for it."""
        now = os.environ.get(deed.name)
        if deed.kind != "read" or now in (deed.value, self._first_env.get(deed.name)):
            return ""
        is_imports = (deed.name, now) in self._notes.settings
        return "" if is_imports else f"reads {deed.name} when it is imported, which the tests set before that"


def _repeat(deed: Any, shown: dict[Any, Any]) -> str:
    """Sets a variable or raises a warning as an import did, and says so if the warning is now an error."""
    if deed.kind == "set" and deed.value is None:
        os.environ.pop(deed.name, None)
    elif deed.kind == "set":
        os.environ[deed.name] = deed.value
    elif deed.kind == "warned":
        message, category, file, line = deed.value
        names = (name for name, each in list(sys.modules.items()) if _notes.namespace_of(each).get("__file__") == file)
        try:
            warnings.warn_explicit(message, category, file, line, next(names, None), shown)
        except Warning:
            return f"raises a {deed.name} when it is imported, which the tests treat as an error"
    return ""


def _is_importing(frame: FrameType) -> bool:
    """Tells an import from a look for an attribute that the module lacks, which asks the same of its spec."""
    code = frame.f_code
    by_call = "importlib" in code.co_filename or "__import__" in code.co_names
    return by_call or code.co_code[frame.f_lasti] == opmap["IMPORT_NAME"]


def _has_peers() -> bool:
    """Says whether other ranks have met this very process, so that no other can take its place."""
    return "mpi4py.MPI" in sys.modules or getattr(sys.modules.get("muster_witness"), "joined_torch_group", False)


def _spare_plugins_a_warning(preloaded: set[str]) -> None:
    """Keeps pytest from warning that it cannot rewrite a plugin's asserts, which `-W error` would make fatal."""
    hook = sys.modules["_pytest.assertion.rewrite"].AssertionRewritingHook
    warn = hook._warn_already_imported
    hook._warn_already_imported = lambda self, name: name in preloaded or warn(self, name)
