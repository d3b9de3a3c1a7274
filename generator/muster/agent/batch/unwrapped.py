"""Asks Slurm about steps that a batch script started past muster's wrapper, as by srun's full path."""

from __future__ import annotations

import shlex
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ..events import Fault, Notice
from ..process import exists
from ..reasons import Reason, how_it_ended

# Prints the highest wait status of the job's steps so far, and then those of muster's own steps that run.
_ASK_SLURM = """\
unset "${!SQUEUE_@}"
squeue --noheader --jobs="$SLURM_JOB_ID" --Format=DerivedEC: &&
  squeue --noheader --jobs="$SLURM_JOB_ID" --steps --format=%i=%j | sed -n 's/=muster$//p' | sort
"""
_WHICH = "a step whose srun was not the first on the PATH"
_FIX = "Call `srun` by its bare name, and put no folder of Slurm's at the front of the PATH"


class UnwrappedSteps:
    """Notices such steps through srun's prolog, which the wrapper turns off. Without any, Slurm is never asked."""

    def __init__(self, programs: Path, env: Mapping[str, str]) -> None:
        self._env, self._prolog = env, programs / "srun-prolog"
        self._pids, self._before = programs.parent / "unwrapped", programs.parent / "before-unwrapped"
        pids, before, path = (shlex.quote(str(each)) for each in (self._pids, self._before, env.get("PATH", "")))
        first_look = f"(set -C; PATH={path}; {{\n{_ASK_SLURM}}} >{before}) 2>/dev/null"
        self._prolog.write_text(f"#!/bin/bash -p\necho $PPID >>{pids}\n{first_look}\nexit 0\n")
        self._prolog.chmod(0o755)

    def environment(self) -> dict[str, str]:
        return {"SLURM_PROLOG": str(self._prolog)}

    def objection(self) -> Fault | Notice | None:
        """Returns what keeps a script that has just exited with 0 from passing, or else what is in doubt."""
        if not self._pids.exists():
            return None
        if any(exists(int(pid)) for pid in self._pids.read_text().split()):
            return Fault(Reason.EXIT_CODE, f"the script ended before {_WHICH}. Add a `wait`")
        asked = subprocess.run(["bash", "-c", _ASK_SLURM], env=self._env, capture_output=True, text=True)
        before, now = self._before.read_text().split() if self._before.exists() else [], asked.stdout.split()
        if now[:1] == ["0"]:
            return None
        if not (before and now and now[0].isdigit()):
            doubt = "Slurm did not answer"
        elif now[0] == before[0]:
            doubt = "Slurm keeps only the highest exit code, and an earlier step in this allocation had failed"
        elif not set(before[1:]) <= set(now[1:]):
            doubt = "Slurm does not tell it from one of muster's own, which was cut off meanwhile"
        else:
            status = int(now[0])
            return Fault(Reason.EXIT_CODE, f"Slurm says that {_WHICH} {how_it_ended(status >> 8 or -(status & 127))}")
        # That is how one of muster's own ends when it is cut off. Any exit code would have been higher.
        if now and now[0] in (str(signal.SIGKILL.value), str(signal.SIGTERM.value)):
            return Notice(f"muster cannot rule out that a signal killed {_WHICH}: {doubt}. {_FIX}")
        return Fault(Reason.UNPROVEN, f"muster cannot tell how {_WHICH} ended: {doubt}. {_FIX}")
