"""A job that a test has started, supervised in the background by the same steps as in `muster run`."""

from __future__ import annotations

import functools
from concurrent import futures
from dataclasses import dataclass, field
from pathlib import Path

from muster.agent.threads import wait_until
from muster.core.files import remove_tree
from muster.core.retry import with_retries
from muster.core.threads import in_background
from muster.model.result import FILE_NAME, CellResult
from muster.run.deletion.by_tags import delete_job
from muster.run.lane import LaneRun
from muster.run.launches import job_name
from muster.run.steps.launch_job import launch_job
from muster.run.steps.stream_logs import wait_for_jobs

_SECONDS_TO_CANCEL = 180


@dataclass(frozen=True)
class Result:
    """The outcome of a job. `folder` is laid out like a cell's folder in muster-results."""

    verdict: str
    reason: str
    message: str
    culprit_rank: int | None
    exit_codes: dict[int, int | None]
    folder: Path
    # The values of `expect.metrics`, by name. One that could not be read is None.
    metrics: dict[str, float | None] = field(default_factory=dict)

    def log(self, rank: int = 0) -> str:
        """Returns what the rank printed. Raises LookupError if it never started."""
        logs = {each.rank: each.log for each in CellResult.read(self.folder / FILE_NAME).ranks}
        if rank not in logs:
            raise LookupError(f"rank {rank} never started; the job ended with {self.reason}: {self.message}")
        return (self.folder / logs[rank]).read_text(encoding="utf-8", errors="replace")

    def outputs(self, node: int = 0) -> Path:
        """Returns the folder with the files that the node returned."""
        return self.folder / "outputs" / f"node-{node}"


class StartedJob:
    """A job that `Pool.start` has submitted.

    Timeouts are seconds. One that passes raises TimeoutError, and the job goes on.
    """

    def __init__(self, run: LaneRun) -> None:
        self._run, self._cell = run, run.lane.cells[0]
        with_retries(functools.partial(run.backend_for(self._cell).check, run.launch_of(self._cell)))
        launch_job(run)
        self._supervision = in_background(self._supervise)

    def wait_started(self, timeout: float = 900) -> None:
        """Waits until a rank runs. Raises RuntimeError if the job ends before that."""

        def started() -> bool:
            return self._run.state.progress.phase == "run" or self._supervision.done()

        if not wait_until(started, timeout, interval=0.05):
            raise TimeoutError(f"{self._cell.id} did not start within {timeout:g} s")
        if self._supervision.done():
            result = self.wait()
            if not result.exit_codes:
                raise RuntimeError(f"{self._cell.id} ended before it started, with {result.reason}: {result.message}")

    def wait(self, timeout: float | None = None) -> Result:
        """Waits until the job has ended and is gone from its nodes. By default only the job's own deadlines apply."""
        if not futures.wait([self._supervision], timeout).done:
            raise TimeoutError(f"{self._cell.id} did not end within {timeout:g} s")
        self._supervision.result()
        folder = self._run.results_of(self._cell)
        stored = CellResult.read(folder / FILE_NAME)
        codes = {each.rank: each.exit_code for each in stored.ranks}
        metrics = {name: each.value for name, each in stored.metrics.items()}
        verdict, reason = str(stored.verdict), str(stored.reason)
        return Result(verdict, reason, stored.message, stored.culprit_rank, codes, folder, metrics)

    def cancel(self) -> Result:
        """Stops the job, and returns its result. A job that has ended already keeps its verdict."""
        self._stop()
        return self.wait(0)

    def _stop(self) -> None:
        self._run.cancelled.set()
        futures.wait([self._supervision], _SECONDS_TO_CANCEL)

    def _supervise(self) -> None:
        run, progress = self._run, self._run.state.progress
        try:
            wait_for_jobs(run)
        finally:
            delete_job(run.access_for(self._cell), job_name(self._cell, run.owner, progress.submission), wait=True)
            remove_tree(run.state.folder)
