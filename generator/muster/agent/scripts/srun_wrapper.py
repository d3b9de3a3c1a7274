"""Stands first on a batch script's PATH as `srun`. It runs the real one, and records how that ended.

Slurm keeps only the highest exit code of all steps, and muster's own are among them. The records go into the folder
`steps` beside this program's, where batch/steps.py reads them.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {*_STOPS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
# mpirun starts these by srun, ends them as it likes, and has an exit code of its own.
_MPI_DAEMONS = {"orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy"}
_SET_SIGNAL_FOR_PARENTS_DEATH = 1
_SECONDS_BETWEEN_LOOKS = 0.5
# It names the node and session of the wrapper that started the real srun, which hands it on to the step's tasks.
_CALLER = "MUSTER_SRUN_CALLER"
_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _environment_for_srun() -> dict[str, str]:
    """Returns the variables that this program was given, less the prolog by which muster notices any other srun."""
    with open("/proc/self/environ", "rb") as file:  # Python adds a locale to its own
        env = dict(os.fsdecode(each).partition("=")[::2] for each in file.read().split(b"\0") if each)
    if os.path.dirname(env.get("SLURM_PROLOG", "")) == _OWN_FOLDER:
        del env["SLURM_PROLOG"]
    return env


def _status(pid: int) -> dict[str, str]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as file:
        return dict(line.rstrip("\n").partition(":\t")[::2] for line in file)
    return {}


def _ancestors() -> Iterator[int]:
    """Yields the processes of the script through which this one was started."""
    pid = os.getppid()
    while pid > 1 and _is_of_the_script(pid):
        yield pid
        pid = int(_status(pid).get("PPid", 0))


def _is_in_background(pid: int) -> bool:
    """Tells whether a shell started the process with `&`: that makes it ignore SIGINT, or gives it a group."""
    try:
        ignored, session = int(_status(pid).get("SigIgn", "0"), 16), os.getsid(pid)
        return session == os.getsid(0) and (bool(ignored >> signal.SIGINT - 1 & 1) or os.getpgid(pid) != session)
    except OSError:
        return False


def _look_around(known: dict[int, bool]) -> dict[int, bool]:
    """Returns {pid: whether it is in the script's background}. A watchdog is gone by the time its signal is heard."""
    pids = (int(each) for each in os.listdir("/proc") if each.isdigit())
    return {pid: known[pid] if pid in known else _is_in_background(pid) for pid in pids}


def _is_of_the_script(pid: int) -> bool:
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:  # a `kill` or `pkill` that has ended
        return True


def _follow_the_wrapper() -> None:
    """Makes the real srun hear signals, and die if this program is killed."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
    ctypes.CDLL(None).prctl(_SET_SIGNAL_FOR_PARENTS_DEATH, signal.SIGKILL)


def main(arguments: list[str]) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    env, path = _environment_for_srun(), f"{os.path.dirname(_OWN_FOLDER)}/steps/{time.time_ns()}.{os.getpid()}"
    others = ":".join(each for each in env.get("PATH", os.defpath).split(":") if each != _OWN_FOLDER)
    srun, caller = shutil.which("srun", path=others), f"{os.uname().nodename}:{os.getsid(0)}"
    if srun and env.get(_CALLER) == caller:  # a site's own wrapper, which has taken this one for the real srun
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        os.execve(srun, [srun, *arguments], {**env, "PATH": others})
    ancestors = [*_ancestors()]
    timers = [pid for pid in ancestors if _status(pid).get("Name") == "timeout"]
    record: dict[str, object] = {"arguments": arguments, "pid": os.getpid(), "nested": _CALLER in env}
    record["in_background"], record["time_limit"] = _is_in_background(os.getpid()), "`timeout`" if timers else ""
    env[_CALLER] = caller
    record["may_fail"] = env.get("MUSTER_STEP_MAY_FAIL", "") not in ("", "0", "false")
    record["starts_mpi_daemons"] = not _MPI_DAEMONS.isdisjoint(map(os.path.basename, arguments))

    def note(**news: object) -> None:
        record.update(news)
        with open(f"{path}.part", "w") as file:
            json.dump(record, file)
        os.replace(f"{path}.part", f"{path}.json")

    note()
    if not srun:
        print("srun: command not found", file=sys.stderr)
        note(exit_code=127, ended=time.time())
        return 127
    step = subprocess.Popen([srun, *arguments], env=env, close_fds=False, preexec_fn=_follow_the_wrapper)
    background: dict[int, bool] = {}
    while step.poll() is None:
        if not (heard := signal.sigtimedwait(_AWAITED, _SECONDS_BETWEEN_LOOKS)):
            background = _look_around(background) if record["in_background"] else {}
            continue
        if heard.si_signo in _STOPS and _is_of_the_script(heard.si_pid) and "stopped" not in record:
            watchdog = "a watchdog" if background.get(heard.si_pid) and heard.si_pid not in ancestors else ""
            note(stopped=True, time_limit="`timeout`" if heard.si_pid in timers else watchdog)
        if heard.si_signo != signal.SIGCHLD:
            step.send_signal(heard.si_signo)
    code = 128 - step.returncode if step.returncode < 0 else step.returncode
    note(exit_code=code, ended=time.time())
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
