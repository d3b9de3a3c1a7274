"""Measures one Python process, under the project's own coverage settings."""

from __future__ import annotations

import _thread
import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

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


def start(encoded: str) -> Callable[[bool], None]:
    """Returns the function that saves what has been measured so far."""
    settings = json.loads(encoded)
    sys.path.append(settings["libraries"])  # last, so that the node's own coverage is preferred
    import coverage

    here = os.getcwd()
    os.chdir(settings["root"])  # the project's settings hold relative paths
    try:
        ours = coverage.Coverage(data_file=settings["data_file"], data_suffix=True)
        _configure(ours, settings)
        ours.start()
    finally:
        os.chdir(here)

    lock = _thread.RLock()

    def save(also_others: bool) -> None:
        # pytest-cov or `coverage run` pause this measurement while theirs is on.
        other = coverage.Coverage.current() if also_others else None
        for each in {ours, other or ours}:
            with lock, contextlib.suppress(Exception):
                each.save()

    def unlock_in_child() -> None:
        nonlocal lock
        lock = _thread.RLock()

    real_exit = os._exit

    def save_and_exit(status: int) -> NoReturn:
        save(True)
        real_exit(status)

    def save_last() -> None:
        save(True)
        lock.acquire()  # for good: a save that shutdown cuts short would damage the file

    os._exit = save_and_exit  # how the children of multiprocessing end
    os.register_at_fork(
        before=lambda: lock.acquire(), after_in_parent=lambda: lock.release(), after_in_child=unlock_in_child
    )
    atexit.register(save_last)
    return save


def _configure(measurement: Any, settings: dict[str, Any]) -> None:
    def get(option: str) -> Any:
        with contextlib.suppress(Exception):  # an older coverage does not know it
            return measurement.get_option(f"run:{option}")

    def put(option: str, value: object) -> None:
        with contextlib.suppress(Exception):
            measurement.set_option(f"run:{option}", value)

    has_settings = measurement.config.config_file is not None
    if settings["branch"] is not None or not has_settings:
        put("branch", settings["branch"] is not False)
    if settings["chosen"] or not any(map(get, ("source", "source_pkgs", "source_dirs", "include"))):
        put("source", settings["folders"])
        put("source_pkgs", settings["packages"])
        put("source_dirs", [])
        put("include", [])
    put("omit", [*(get("omit") or []), *settings["omit"]])
    put("disable_warnings", [*(get("disable_warnings") or []), *_WARNINGS])
    put("relative_files", False)
    # The hook already reaches subprocesses, and a SIGTERM handler would keep a blocked rank alive.
    put("concurrency", [each for each in get("concurrency") or [] if each != "multiprocessing"])
    put("patch", [])
    put("sigterm", False)
