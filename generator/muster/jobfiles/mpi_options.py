"""Knows which of mpirun's options are muster's to give."""

from __future__ import annotations

from collections.abc import Sequence

_SHAPE = "muster starts `nodes` times `processes` ranks"
_OURS = {
    **dict.fromkeys(("n", "np", "c", "N", "ppn", "npernode", "pernode", "npersocket"), _SHAPE),
    **dict.fromkeys(("H", "host", "hosts", "hostfile", "machinefile", "f"), "muster gives mpirun the job's nodes"),
    **dict.fromkeys(("wdir", "wd"), "set `working-directory`"),
    **dict.fromkeys(("launcher", "launcher-exec", "rmk", "pmi-port"), "muster starts mpirun's daemons itself"),
    **dict.fromkeys(("genvall", "envall"), "every node has the job's `env` already"),
}


def mistake_in_options(arguments: Sequence[str]) -> str:
    """Returns why these arguments cannot be added to muster's own for mpirun, or nothing if they can."""
    if arguments and not arguments[0].startswith("-"):
        return f"holds only mpirun's options, and `{arguments[0]}` is none; the program goes into `run`"
    for argument in arguments:
        if argument == ":":
            return "cannot start several programs; let the `run` script choose by its rank"
        if argument.startswith("-") and (why := _OURS.get(argument.lstrip("-").partition("=")[0])):
            return f"cannot hold `{argument}`; {why}"
    return ""
