"""Finds srun's own reports of a failure in a script's output. Slurm has no record of a step that never started."""

from __future__ import annotations

import re

_NEVER_STARTED = re.compile(
    rb"^(?:\S*/)?srun: (?:error: Unable to (?:create step|allocate resources|confirm allocation)|error: Invalid "
    rb"|fatal: |(?:unrecognized|invalid) option|option \S+ (?:requires|is ambiguous|doesn't allow)).*"
    rb"|^\S+: line \d+: (?:\S*/)?srun: (?:command not found|No such file).*",
    re.MULTILINE,
)
_TASK_FAILED = re.compile(rb"^srun: error: \S+: tasks? [\d,-]+: .*", re.MULTILINE)
_LONGEST_LINE = 4096
_MOST_LINES = 1000


class Complaints:
    """Listens to the output of a script."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._never_started: list[bytes] = []
        self._task_failed: list[bytes] = []

    def hear(self, data: bytes) -> None:
        lines, _, rest = (self._unfinished + data).rpartition(b"\n")
        # What is too long for a line of srun's is dropped, and the rest of it is no line's start.
        self._unfinished = rest if len(rest) < _LONGEST_LINE else b" "
        if b"srun: " in lines and len(self._never_started) < _MOST_LINES:
            self._never_started += _NEVER_STARTED.findall(lines)
            self._task_failed = self._task_failed[:1] or _TASK_FAILED.findall(lines)

    def unexplained(self, known_failures: int) -> str | None:
        """Returns a line that cannot come from the steps that are known not to have passed, if there is one."""
        lines = self._never_started[known_failures:] or ([] if known_failures else self._task_failed)
        return lines[0].decode(errors="replace") if lines else None
