"""Starts to measure one Python process, under the project's own coverage settings."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

_WARNINGS = [
    "already-imported",
    "include-ignored",
    "module-not-imported",
    "module-not-measured",
    "module-not-python",
    "no-ctracer",
    "no-data-collected",
    "no-sysmon",
    "trace-changed",
]
# What a plugin may set for the report, which is made where the plugin does not run.
_SET_BY_PLUGINS = ("report:exclude_lines", "report:partial_branches", "report:include", "report:omit", "run:omit")


def start(settings: dict[str, Any], report_gap: Callable[[str], None]) -> tuple[Any, bool]:
    """Starts to measure. Returns the measurement's `Store`, and whether the project wants it saved on SIGTERM."""
    tracing = importlib.import_module("muster_tracer")
    tracers = tracing.Tracers(settings["libraries"])
    coverage = tracers.import_coverage()
    if coverage.version_info < (5,):
        raise RuntimeError(f"the node has coverage {coverage.__version__}. Upgrade it to 5 or later, or uninstall it")
    # The project's `patch = subprocess` starts its measurement before this one, which has to lie beneath it.
    earlier: Any = coverage.Coverage.current()
    saves_itself = earlier and earlier._auto_save
    here = os.getcwd()
    os.chdir(settings["root"])  # the project's settings hold relative paths
    try:
        ours: Any = coverage.Coverage(data_file=settings["data_file"], data_suffix=True)
        on_sigterm = bool(_get(ours, "sigterm"))
        _configure(ours, settings)
        _import_plugins(ours, here, report_gap)
        tracers.require_for_green_threads(coverage, ours)
        tracing.choose_core(ours)
        if earlier:
            earlier.stop()
        try:
            with tracing.own_tool_id(), _without_origin():
                ours.start()
            switch = tracing.Switch(ours._collector)
            store = importlib.import_module("muster_store").Store(coverage, ours, switch, _label(ours, settings))
            tracers.tell_if_slow(coverage, ours)
        finally:
            if earlier:
                earlier._auto_save = saves_itself
                earlier.start()
                atexit.unregister(earlier._atexit)  # they must stop in reverse order
                atexit.register(earlier._atexit)
    finally:
        os.chdir(here)
    return store, on_sigterm


@contextlib.contextmanager
def _without_origin() -> Iterator[None]:
    """Spares a new collector the note of who made it, for which `inspect` would look at every imported module."""
    module = vars(sys.modules["coverage.collector"])
    usual, module["short_stack"] = module.get("short_stack"), lambda *_, **__: "muster"
    try:
        yield
    finally:
        module["short_stack"] = usual


def _get(measurement: Any, option: str) -> Any:
    with contextlib.suppress(Exception):  # an older coverage does not know it
        return measurement.get_option(f"run:{option}")


def _configure(measurement: Any, settings: dict[str, Any]) -> None:
    """Lays muster's settings over the project's."""

    def get(option: str) -> list[str]:
        return _get(measurement, option) or []

    def put(option: str, value: object) -> None:
        with contextlib.suppress(Exception):
            measurement.set_option(f"run:{option}", value)

    has_settings = measurement.config.config_file is not None
    if settings["branch"] is not None or not has_settings:
        put("branch", settings["branch"] is not False)
    if settings["source"] or not any(map(get, ("source", "source_pkgs", "source_dirs", "include"))):
        folders, modules = settings["folders"], settings["packages"]
        put("source_dirs", [])
        put("include", [])
    else:
        folders = list(filter(os.path.isdir, get("source")))
        modules = [name for name in get("source") if name not in folders] + get("source_pkgs")
        modules += [
            os.path.basename(os.path.abspath(name)) for name in folders if os.path.exists(f"{name}/__init__.py")
        ]
    put("source", folders)
    # To find `a.b`, coverage imports `a` and drops it again, which NumPy and PyTorch do not survive. The merge narrows.
    put("source_pkgs", sorted({name.partition(".")[0] for name in modules} - {""}))
    # A pattern such as `*/tmp/*` is not meant for the node's own folder. The report applies it within the checkout.
    too_wide = [each for each in get("omit") if fnmatchcase(f"{settings['root']}/", each)]
    measurement.set_option("report:omit", [*(measurement.get_option("report:omit") or []), *too_wide])
    put("omit", [*(each for each in get("omit") if each not in too_wide), *settings["omit"]])
    put("disable_warnings", [*get("disable_warnings"), *_WARNINGS])
    put("relative_files", False)
    put("dynamic_context", None)
    # The hook already reaches subprocesses, and saves when a process ends.
    put("concurrency", [each for each in get("concurrency") if each != "multiprocessing"])
    put("patch", [])
    put("sigterm", False)


def _import_plugins(measurement: Any, started_in: str, report_gap: Callable[[str], None]) -> None:
    """Finds plugins as `coverage run` would. This early, the program's own folder is not on the path yet."""
    script = "".join(getattr(sys, "argv", [])[:1])
    first = started_in if script[:1] in ("", "-") else os.path.dirname(os.path.join(started_in, script))
    usual, found = list(sys.path), []
    sys.path[:] = [first, *usual, os.getcwd(), os.path.abspath("src")]
    try:
        for name in _get(measurement, "plugins") or []:
            try:
                importlib.import_module(name)
                found.append(name)
            except Exception as error:
                report_gap(f"it was measured without the plugin {name}: {type(error).__name__}: {error}")
    finally:
        sys.path[:] = usual
    measurement.set_option("run:plugins", found)


def _label(measurement: Any, settings: dict[str, Any]) -> str:
    """Returns a label for what was asked for. It travels as the data's context, for report/coverage/data.py to read."""
    asked = {"source": settings["source"], "branch": settings["branch"] is True}
    omitted = [pattern for section in ("run", "report") for pattern in measurement.get_option(f"{section}:omit") or []]
    asked["omit"] = sorted({*omitted} - {*settings["omit"]})
    if _get(measurement, "plugins"):
        options = {name: measurement.get_option(name) or [] for name in _SET_BY_PLUGINS}
        options["report:omit"] = [*options["report:omit"], *options.pop("run:omit")]
        asked["options"] = {**options, "report:omit": sorted({*options["report:omit"]} - {*settings["omit"]})}
        asked["other_languages"] = any(measurement._plugins.file_tracers)
    return "muster:" + json.dumps(asked)
