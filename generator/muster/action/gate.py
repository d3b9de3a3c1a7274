"""What the gate asks of the workflow's other jobs, beside a passing result for each cell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from muster import console
from muster.console.github import append_summary, set_outputs
from muster.results.model import FILE_NAME, CellResult, worst_exit_code

_ADVICE = {
    "plan": "so nothing was tested",
    "cleanup": "so nodes may still be running: re-run it, or run `muster sweep`",
}


def confirm_deletions(results: Path) -> None:
    """A lane only asks for its nodes' deletion. The cleanup job has seen it through."""
    for path in results.rglob(FILE_NAME):
        # A job's own outputs may hold a file of this name.
        if "outputs" not in path.relative_to(results).parts:
            result = CellResult.read(path)
            if result.cleanup in ("pending", "requested", "failed"):
                replace(result, cleanup="deleted").write(path.parent)


def judge_jobs(jobs: Mapping[str, str], *, any_cells: bool, code: int) -> int:
    """`jobs` holds each job's result as GitHub names it, and `code` what the cells' results came to."""
    unmet = [name for name, result in jobs.items() if result != "success" and not _may_be(name, result, any_cells)]
    for name in unmet:
        message = f"the `{name}` job's result is {jobs[name] or 'unknown'}, {_ADVICE.get(name, 'not success')}"
        console.error(message)
        append_summary(f"\n**Failed:** {message}.")
    worst = worst_exit_code([code, *(3 if name == "cleanup" else 1 for name in unmet)])
    if worst != code:
        set_outputs({"verdict": "infrastructure" if worst == 3 else "failed"})
    return worst


def _may_be(job: str, result: str, any_cells: bool) -> bool:
    """`images` is skipped where the chosen cells use none. Had it been skipped wrongly, so would `test`."""
    return result == "skipped" and job != "plan" and (job == "images" or not any_cells)
