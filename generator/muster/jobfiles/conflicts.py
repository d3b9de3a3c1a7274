"""Finds the keys of muster's own job that are each valid, and do not go together."""

from __future__ import annotations

import re
from collections.abc import Iterator

from muster.config.job_schema import COMMAND_KEYS, FOREIGN_KEYS, JOB_KEYS
from muster.core.errors import Problem
from muster.core.suggest import nearest
from muster.model.source import Map, locate, section

_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
_LAUNCHER_COMMAND = re.compile(
    r"^ *(?:\w+=\S* +)*"
    r"(torchrun|python[\d.]* -m torch\.distributed\.(?:run|launch)|accelerate launch|deepspeed|mpirun|mpiexec)\s",
    re.MULTILINE,
)


def conflicting_keys(source: Map, own: Map, *, has_file: bool) -> Iterator[Problem]:
    """Finds the keys that do not go together.

    `source` is the job over the suite's defaults. A default that this job has no use for is no mistake, unlike one of
    its `own` keys.
    """
    commands = [key for key in COMMAND_KEYS if key in source]
    if not commands and not any(nearest(key, COMMAND_KEYS) for key in source if key not in JOB_KEYS):
        advice = "add `run`, `pytest`, `pytest-each` or `runner`" + ("" if has_file else ", or a `job` to the matrix")
        yield Problem(f"has nothing to run; {advice}", own.place)
    foreign = [own[key] for key in FOREIGN_KEYS if key in own]
    foreign += [node for key, node in section(own, "coverage").items() if key == "after-marker"]
    for node in foreign:
        yield Problem("applies only to another system's job file, from a suite's `defaults`", node.place)
    for key in commands[1:]:
        yield Problem(f"cannot stand beside `{commands[0]}`; a job has one command", locate(source, key))
    runs_pytest = "pytest" in source or "pytest-each" in source
    yield from _conflicts_of_services(source, own)
    if isinstance(source.get("nodes"), Map):
        if source.get("launcher") in ("mpi", "plain", "none"):
            yield Problem("an elastic job needs `launcher: torchrun`", locate(source, "launcher"))
        if runs_pytest:
            message = "pytest needs the same ranks from start to end; give a fixed number, or use `run`"
            yield Problem(message, locate(source, "nodes"))
    elif "restarts" in own:
        message = "only an elastic job restarts; write `nodes: {min: 2, max: 4}`, or use `test-retries`"
        yield Problem(message, locate(source, "restarts"))
    for key in ("pytest-args", "test-timeout", "preload", "durations"):
        if key in own and commands and not runs_pytest:
            yield Problem(f"applies to `pytest` and `pytest-each`, not to `{commands[0]}`", locate(source, key))
    if runs_pytest and own.get("junit"):
        message = "applies to `run` and `runner`; pytest's results reach muster without a file"
        yield Problem(message, locate(source, "junit"))
    for key in ("run", "runner", "serve", "ready"):
        if isinstance(script := source.get(key), str) and script and not _COMMENT.sub("", script).strip():
            yield Problem("holds no command, so the job would prove nothing", locate(source, key))
    yield from _conflicts_of_launchers(source, own)
    if str(source.get("checkout")).lower() in ("false", "no", "off"):
        yield Problem("muster's own jobs always run in the checkout; remove this key", locate(source, "checkout"))


def _conflicts_of_launchers(source: Map, own: Map) -> Iterator[Problem]:
    launcher, found = source.get("launcher"), _LAUNCHER_COMMAND.search(str(source.get("run", "")))
    by_default = launcher is None and "serve" not in source
    # Released jobs may have `mpiexec` without a launcher, and only `mpirun` was refused.
    if found and (launcher == "mpi" or (by_default and found[1] != "mpiexec")):
        if found[1].startswith("mpi"):
            advice = "write only its program, with `launcher: mpi`, or start it yourself with `launcher: none`"
        else:
            advice = f"write `python SCRIPT`, or {'add' if by_default else 'set'} `launcher: none`"
        yield Problem(f"each rank would start `{found[1]}` again; {advice}", locate(source, "run"))
    # In `defaults`, they may be meant for those of the suite's jobs or cells that have this launcher.
    if launcher is None or (launcher != "mpi" and own is not source and "launcher" in own):
        for key in (key for key in ("mpirun", "mpi-args") if key in own):
            yield Problem("applies only with `launcher: mpi`", locate(source, key))


def _conflicts_of_services(source: Map, own: Map) -> Iterator[Problem]:
    if "serve" not in source:
        if "ready" in own:
            yield Problem("waits for a service, so it needs `serve`", locate(source, "ready"))
    elif "runner" in source:
        for key in own.keys() & {"serve", "ready"}:
            yield Problem("applies to jobs on nodes, not to `runner`", locate(source, key))
    elif isinstance(source.get("nodes"), Map):
        yield Problem("a service needs the same nodes from start to end; give a fixed number", locate(source, "nodes"))
