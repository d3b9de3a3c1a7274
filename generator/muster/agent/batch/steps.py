"""Learns how the steps of a batch script ended, and says which of them keep it from passing."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..process import exists, states_in_session
from ..reasons import how_it_ended
from ..scripts import script
from ..threads import wait_until
from .servers import is_only_a_server

_MAY_FAIL = "If that is as meant, put MUSTER_STEP_MAY_FAIL=1 before the srun, or into the suite's `env`"
_LONGEST_COMMAND = 120
_SECONDS_TO_COME_TO_REST = 10


@dataclass(frozen=True)
class Step:
    """One call of srun, as scripts/srun_wrapper.py recorded it.

    `stopped` says that the script signalled it to end, and `time_limit` names what did so, if that was one. A `nested`
    step was started by a task of another. `pid` is None on another node.
    """

    arguments: Sequence[str]
    pid: int | None
    nested: bool = False
    in_background: bool = False
    time_limit: str = ""
    may_fail: bool = False
    starts_mpi_daemons: bool = False
    stopped: bool = False
    exit_code: int | None = None
    ended: float | None = None

    @property
    def passed(self) -> bool:
        return self.exit_code == 0 and not self.stopped

    def __str__(self) -> str:
        """Returns its command, cut between two arguments, since half a secret would not be masked."""
        shown = ["srun"]
        for each in self.arguments:
            if len(" ".join([*shown, each])) > _LONGEST_COMMAND or "\n" in each:
                shown.append("...")
                break
            shown.append(each)
        return f"the step `{' '.join(shown)}`"


class StepWatch:
    """Puts the wrapper of srun into `programs`, and reads its records."""

    def __init__(self, folder: Path) -> None:
        self.programs, self._records = folder / "bin", folder / "steps"
        self._wrapper, self._start_up = self.programs / "srun", folder / "start-up.sh"
        self.programs.mkdir(parents=True)
        self._records.mkdir()
        # With no shell in between, which would drop the functions that the script has exported.
        self._wrapper.write_text(f"#!{sys.executable} -IS\n{Path(script('srun_wrapper')).read_text()}")
        self._wrapper.chmod(0o755)

    def can_watch(self) -> bool:
        return os.access(self._wrapper, os.X_OK)

    def environment(self, env: Mapping[str, str], text: str) -> dict[str, str]:
        """Returns the variables that put the wrapper first on the PATH of the script with this text.

        bash puts it back there before each command, since a profile or a `module load` may have displaced it. A
        function named srun would not do: `kill $!` would miss the step, and `timeout srun` the function.
        """
        programs, earlier = shlex.quote(str(self.programs)), shlex.quote(env.get("BASH_ENV", ""))
        restore = (
            f'BASH_ENV={earlier}\n[ ! -r "$BASH_ENV" ] || . "$BASH_ENV"' if "BASH_ENV" in env else "unset BASH_ENV"
        )
        is_first = f"[[ ${{PATH-}} = {programs}:* ]]"
        mend = f'{{ {is_first} || export PATH={programs}:"${{PATH-}}" || :; }} 2>/dev/null'
        # This takes the trap into functions and subshells, but would do the same to a script's own trap on RETURN.
        inherit = "" if "RETURN" in text else "set -o functrace"
        self._start_up.write_text(f"{restore}\n{inherit}\ntrap {shlex.quote(mend)} DEBUG\n")
        return {"PATH": f"{self.programs}:{env.get('PATH', os.defpath)}", "BASH_ENV": str(self._start_up)}

    def settled_steps(self, session: int) -> list[Step]:
        """Returns the steps of a script that has just ended, which may have started or stopped one in its last line."""

        def all_at_rest() -> bool:
            return not {"R", "D"} & {*states_in_session(session).values()}

        if not wait_until(lambda: not states_in_session(session), 1):
            wait_until(all_at_rest, _SECONDS_TO_COME_TO_REST)
        return self.steps()

    def for_first_node(self) -> list[dict[str, object]]:
        """Returns this node's records, without what holds only here: the clock's time, and the process."""
        return [{**asdict(each), "pid": None, "ended": 0} for each in self.steps()]

    def steps(self) -> list[Step]:
        return [Step(**json.loads(path.read_bytes())) for path in sorted(self._records.glob("*.json"))]


def judge_steps(steps: Sequence[Step], script_ended: float, script_passed: bool) -> tuple[list[str], list[str]]:
    """Returns a sentence for each step that fails the script, first to last, and one for each that is let off."""
    failures, notes = [], []
    one_was_cut_off = any(not each.nested and (each.stopped or each.exit_code is None) for each in steps)
    for step in sorted(steps, key=lambda each: script_ended if each.ended is None else each.ended):
        was_killed = step.exit_code is None and not (step.pid and exists(step.pid))
        outlived = not was_killed and (step.ended is None or step.ended > script_ended)
        if step.starts_mpi_daemons or (step.passed and not outlived):
            continue
        if step.nested and not step.stopped and (step.exit_code is None or step.exit_code > 128) and one_was_cut_off:
            continue  # it has ended with the step around it, which is judged
        if step.nested and was_killed and not step.stopped:
            what, is_let_off = f"{step} was cut off inside another step", is_only_a_server(step.arguments)
        elif step.stopped or was_killed:
            how = step.time_limit or ("the script" if step.in_background else "the program that ran it")
            what, is_let_off = f"{step} was ended by {how}", step.in_background and not step.time_limit
        elif outlived:
            what = f"the script ended before {step}, which it has to `wait` for or `kill`"
            is_let_off = is_only_a_server(step.arguments)
            if is_let_off or not script_passed:
                notes.append(f"{step} still ran when the script ended, and was stopped")
                continue
        else:
            what, is_let_off = f"{step} {how_it_ended(step.exit_code or 0)}", False
        if is_let_off or step.may_fail:
            notes.append(f"{what}; it is not judged")
        else:
            failures.append(f"{what}. {_MAY_FAIL}" if script_passed else what)
    return failures, notes
