"""Carries out the runner's orders on this machine."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from .exit_codes import FAILED, UNFIT
from .folders import Machine, Record, Trouble
from .leases import pool_named, survey

# {verb: its module}. Each command imports only what it needs, since a node may have to compile it.
_ELSEWHERE = {"take": ".leases", "release": ".leases", "attach": ".attaching"}


def main(verb: str, arguments: Record, name: str, workdir: str) -> NoReturn:
    code = _exit_code_of(verb, arguments, name, workdir)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    # Python's own exit is slow, and Slurm looks ever less often whether a job's steps have ended.
    os._exit(code)


def _exit_code_of(verb: str, arguments: Record, name: str, workdir: str) -> int:
    """Carries out the verb, and prints why if that fails."""
    os.chdir("/")
    try:
        _carry_out(verb, Machine(name, Path(workdir).resolve()), arguments)
    except Trouble as error:
        print(error, file=sys.stderr)
        return UNFIT
    except SystemExit as error:
        if not isinstance(error.code, str):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return FAILED
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return FAILED
    return 0


def _carry_out(verb: str, machine: Machine, arguments: Record) -> object:
    return getattr(importlib.import_module(_ELSEWHERE.get(verb, __name__), __package__), verb)(machine, **arguments)


def serve(machine: Machine) -> None:
    """Answers each line of input, which is a verb with its arguments, with a line of JSON."""
    for line in sys.stdin.buffer:
        verb, arguments = json.loads(line)
        try:
            answer = _carry_out(verb, machine, arguments)
        except (Trouble, OSError) as error:
            answer = {"trouble": str(error)}
        print(json.dumps(answer), flush=True)


def keep(machine: Machine, name: str, tags: Record, seconds: float) -> None:
    """Is the keeper of a pool that a scheduler has reserved this machine for."""
    from .keeping import Keeper, stand_by

    machine.check_workdir()
    for earlier in machine.pools():
        # Left by a node's failure or a SIGKILL, after which no sweep could reach it.
        if earlier.record().get("tags", {}).get("muster-repo") == tags["muster-repo"] and not earlier.ring():
            with contextlib.suppress(Trouble, OSError):
                earlier.remove()
    pool = machine.pool(name)
    if keeper := os.fork():
        sys.exit(stand_by(keeper, pool))
    Keeper(machine, pool, pool.make({"tags": tags, "expires": time.time() + seconds})).run()


def hold(machine: Machine, name: str, job_name: str, tags: Record, seconds: float) -> Record:
    """Gives a job these tags, and has its pool end after so many seconds."""
    job = machine.pool(name).job(job_name)
    if record := job.record():
        job.update({**record, "tags": record["tags"] | tags, "kept_until": time.time() + seconds})
    return survey(machine)


def remove_job(machine: Machine, name: str, job_name: str) -> Record:
    pool = pool_named(machine, name)
    if pool.record():
        pool.job(job_name).remove()
    return survey(machine)


def find_engine(machine: Machine, names: list[str], gpus: bool) -> Record:
    """Returns the engine that containers would get here, and how many GPUs it could give them."""
    from ..containers.choice import choose_engine
    from ..containers.engine import EngineError

    try:
        engine = choose_engine(names)
    except EngineError as error:
        raise Trouble(str(error)) from error
    return {"name": engine.name, "gpus": len(engine.gpus()) if gpus else 0}


def examine(machine: Machine) -> Record:
    """Returns what `muster doctor` shows of a machine that can run jobs."""
    machine.check_workdir()
    return {"python": "{}.{}".format(*sys.version_info), "workdir": str(machine.workdir)}
