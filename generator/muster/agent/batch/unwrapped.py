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
from .complaints import Complaints

# Prints the highest wait status of the job's steps so far, and then those of muster's own steps that run.
_ASK_SLURM = """\
unset "${!SQUEUE_@}"
squeue --noheader --jobs="$SLURM_JOB_ID" --Format=DerivedEC: &&
  squeue --noheader --jobs="$SLURM_JOB_ID" --steps --format=%i=%j | sed -n 's/=muster$//p' | sort
"""
_WHICH = "a step whose srun was not the first on the PATH"
_FIX = "Call `srun` by its bare name, with the script's own PATH"
# That is how one of muster's own steps ends when it is cut off. Any exit code would be higher.
_CUT_OFF = (str(signal.SIGKILL.value), str(signal.SIGTERM.value))


class UnwrappedSteps:
    """Notices such steps through srun's prolog, which the wrapper turns off, or else by the traces of their failure."""

    def __init__(self, programs: Path, env: Mapping[str, str]) -> None:
        self._env, self._prolog = env, programs / "srun-prolog"
        self._pids, self._before = programs.parent / "unwrapped", programs.parent / "before-unwrapped"
        pids, before, path = (shlex.quote(str(each)) for each in (self._pids, self._before, env.get("PATH", "")))
        first_look = f"(set -C; PATH={path}; {{\n{_ASK_SLURM}}} >{before}) 2>/dev/null"
        self._prolog.write_text(f"#!/bin/bash -p\necho $PPID >>{pids}\n{first_look}\nexit 0\n")
        self._prolog.chmod(0o755)
        self.complaints, self._at_start = Complaints(), self.ask_slurm()

    def environment(self) -> dict[str, str]:
        return {"SLURM_PROLOG": str(self._prolog)}

    def ask_slurm(self) -> list[str]:
        return subprocess.run(["bash", "-c", _ASK_SLURM], env=self._env, capture_output=True, text=True).stdout.split()

    def one_runs(self) -> bool:
        return self._pids.exists() and any(exists(int(pid)) for pid in self._pids.read_text().split())

    def complaint(self, known_failures: int) -> str | None:
        """Returns the failure that the script's whole output shows, beyond those of the wrapper's steps."""
        line = self.complaints.unexplained(known_failures)
        return line and f"its output shows that {_WHICH} failed: {line}"

    def objection(self, now: list[str], one_ran: bool, known_failures: int) -> Fault | Notice | None:
        """Returns what keeps a script that has exited with 0 from passing, or else what is in doubt.

        `now` and `one_ran` are what `ask_slurm` and `one_runs` said at its end.
        """
        if one_ran:
            return Fault(Reason.EXIT_CODE, f"the script ended before {_WHICH}. Add a `wait`")
        before = self._before.read_text().split() if self._before.exists() else self._at_start
        if not self._pids.exists():
            # A script that drops Slurm's variables drops the prolog too. Only a code that nothing explains shows it.
            is_new = before and now and now[0].isdigit() and now[0] not in (before[0], *_CUT_OFF)
            if known_failures or not is_new or not set(before[1:]) <= set(now[1:]):
                return None
        if now[:1] == ["0"]:
            return None
        if not (before and now and now[0].isdigit()):
            doubt = "Slurm did not answer"
        elif now[0] == before[0]:
            what = "been stopped" if now[0] in _CUT_OFF else "failed"
            doubt = f"Slurm keeps only the highest exit code, and an earlier step in this allocation had {what}"
        elif not set(before[1:]) <= set(now[1:]):
            doubt = "Slurm does not tell it from one of muster's own, which was cut off meanwhile"
        else:
            status = int(now[0])
            return Fault(Reason.EXIT_CODE, f"Slurm says that {_WHICH} {how_it_ended(status >> 8 or -(status & 127))}")
        if now and now[0] in _CUT_OFF:
            return Notice(f"muster cannot rule out that a signal killed {_WHICH}: {doubt}. {_FIX}")
        return Fault(Reason.UNPROVEN, f"muster cannot tell how {_WHICH} ended: {doubt}. {_FIX}")
