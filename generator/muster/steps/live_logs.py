"""A job's logs on their way to the console."""

from __future__ import annotations

from pathlib import Path

from muster.console.job_output import JobOutput
from muster.plan.model import Cell
from muster.steps.log_names import label
from muster.steps.marker import BlockFilter


class LiveLogs:
    def __init__(self, cell: Cell, saved_in: Path) -> None:
        self._output = JobOutput(saved_in)
        coverage = cell.job.settings.coverage
        self._marker = coverage.after_marker if coverage else None
        self._filters: dict[str, BlockFilter] = {}

    def __enter__(self) -> LiveLogs:
        self._output.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        for path, each in self._filters.items():
            self._output.write(label(path), each.flush())
        self._output.__exit__()

    def write(self, path: str, data: bytes) -> None:
        if self._marker:
            data = self._filters.setdefault(path, BlockFilter(self._marker)).feed(data)
        self._output.write(label(path), data)
