"""A job's logs on their way to the console."""

from __future__ import annotations

from pathlib import Path

from muster.console.job_output import JobOutput
from muster.plan.model import Cell
from muster.steps.log_names import label


class LiveLogs:
    def __init__(self, cell: Cell, saved_in: Path) -> None:
        self._output = JobOutput(saved_in)

    def __enter__(self) -> LiveLogs:
        self._output.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._output.__exit__()

    def write(self, path: str, data: bytes) -> None:
        self._output.write(label(path), data)
