"""Tells when a Ray worker begins and ends a task, so that its coverage can be saved in between."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class RayTasks:
    """An import finder that has a Ray worker call `begin` and `end` around each task.

    Ray ends an actor from C++, where no exit handler runs, and may do so as soon as the caller has its last result.
    So a worker saves before it answers. Where Ray lacks these methods, the mark stays and names the gap.
    """

    def __init__(self, begin: Callable[[], None], end: Callable[[], None]) -> None:
        self._begin, self._end = begin, end

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "ray._private.worker" else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                with contextlib.suppress(AttributeError):
                    self._surround_tasks(module.Worker)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]

    def _surround_tasks(self, worker: Any) -> None:
        log_start, log_end = worker.record_task_log_start, worker.record_task_log_end

        def start(*arguments: Any) -> None:
            # With `max_concurrency` a task runs in a thread that C++ has made, which coverage knows nothing of.
            if sys.gettrace() is None:
                sys.settrace(getattr(sys.modules.get("threading"), "_trace_hook", None))
            self._begin()
            log_start(*arguments)

        def end(*arguments: Any) -> None:
            self._end()
            log_end(*arguments)

        worker.record_task_log_start, worker.record_task_log_end = start, end
