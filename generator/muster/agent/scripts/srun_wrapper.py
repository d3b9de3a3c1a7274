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

_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_AWAITED = {*_STOPS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
# mpirun starts these by srun, ends them as it likes, and has an exit code of its own.
_MPI_DAEMONS = {"orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_proxy", "pmi_proxy"}
_SET_SIGNAL_FOR_PARENTS_DEATH = 1
_OWN_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _environment_for_srun() -> dict[str, str]:
    """Returns the variables that this program was given, less those by which muster notices an srun."""
    with open("/proc/self/environ", "rb") as file:  # Python adds a locale to its own
        env = dict(os.fsdecode(each).partition("=")[::2] for each in file.read().split(b"\0") if each)
    env["PATH"] = ":".join(each for each in env.get("PATH", os.defpath).split(":") if each != _OWN_FOLDER)
    if os.path.dirname(env.get("SLURM_PROLOG", "")) == _OWN_FOLDER:
        del env["SLURM_PROLOG"]
    return env


def _is_under_timeout() -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{os.getppid()}/comm") as file:
        return file.read() == "timeout\n"
    return False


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
    record: dict[str, object] = {"arguments": arguments, "pid": os.getpid(), "under_timeout": _is_under_timeout()}
    record["may_fail"] = env.get("MUSTER_STEP_MAY_FAIL", "") not in ("", "0", "false")
    record["starts_mpi_daemons"] = not _MPI_DAEMONS.isdisjoint(map(os.path.basename, arguments))

    def note(**news: object) -> None:
        record.update(news)
        with open(f"{path}.part", "w") as file:
            json.dump(record, file)
        os.replace(f"{path}.part", f"{path}.json")

    note()
    if not (srun := shutil.which("srun", path=env["PATH"])):
        print("srun: command not found", file=sys.stderr)
        note(exit_code=127, ended=time.time())
        return 127
    step = subprocess.Popen([srun, *arguments], env=env, close_fds=False, preexec_fn=_follow_the_wrapper)
    while step.poll() is None:
        heard = signal.sigwaitinfo(_AWAITED)
        if heard.si_signo in _STOPS and _is_of_the_script(heard.si_pid):
            note(stopped=True)
        if heard.si_signo != signal.SIGCHLD:
            step.send_signal(heard.si_signo)
    code = 128 - step.returncode if step.returncode < 0 else step.returncode
    note(exit_code=code, ended=time.time())
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
