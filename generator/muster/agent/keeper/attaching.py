"""Brings a job to this machine, and streams its files back for as long as the runner listens."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Callable
from typing import IO, NoReturn

from ..follow import Manifest, encode, follow
from ..process import mark_descendants
from ..receiver import receive, say
from ..threads import background, wait_until
from .exit_codes import ENDINGS, NO_KEEPER, NO_KEEPER_YET, RELEASED
from .folders import POOL_MARK, JobFolder, Machine, PoolFolder, Record, Trouble

_HEARTBEAT_SECONDS = 1


def attach(
    machine: Machine, name: str, job_name: str, record: Record, patience: float, sharer: str | None, age: float | None
) -> None:
    """Receives the job unless it is here, and follows it. It speaks as the receiver and the agent's `follow` do.

    It waits `patience` seconds for the pool's keeper. `sharer` is the machine in whose folder all nodes share one.
    `age` is given for a pool that has been here and cannot have ended by itself, and is at least its age in seconds.
    """
    pool = machine.pool(name)
    ran_throughout = age is not None and _seconds_since_restart() > age
    machine.check_workdir()
    if patience and not _wait_aloud(pool.bell.exists, patience):
        sys.exit(NO_KEEPER_YET)
    # A keeper opens its bell as soon as it has made it.
    if not wait_until(pool.ring, 0.5):
        # A killed keeper leaves its folder, which only a restart or a deletion takes away.
        was_deleted = ran_throughout and not pool.path.exists()
        _remove_if_orphaned(pool)
        sys.exit(ENDINGS[RELEASED] if was_deleted else NO_KEEPER)
    job = pool.job(job_name)
    # Opened now, it can still be read once the folder has been removed.
    with pool.ending.open() as ending:
        try:
            if sharer:
                record["env"]["MUSTER_SHARED"] = _shared_folder(machine, pool, job, sharer, record["start_timeout"])
            _feed(pool, job, record)
            offsets = json.loads(sys.stdin.buffer.readline())
            background(_leave_with_the_runner)
            rung = time.monotonic()
            for frame in follow(job.layout, offsets, _HEARTBEAT_SECONDS):
                # By the clock, since a job that keeps printing has no heartbeats.
                if time.monotonic() - rung >= _HEARTBEAT_SECONDS and not isinstance(frame, Manifest):
                    rung = time.monotonic()
                    if not pool.ring():
                        _exit_for(pool, ending)
                sys.stdout.buffer.write(encode(frame))
                sys.stdout.buffer.flush()
        except FileNotFoundError:
            if not pool.ring() or os.fstat(ending.fileno()).st_size:
                _exit_for(pool, ending)
            raise
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Trouble(f"the checkout does not fit into {machine.workdir}: {error.strerror}") from error
            raise


def _feed(pool: PoolFolder, job: JobFolder, record: Record) -> None:
    word = b"fed"
    if not job.layout.spec.exists():
        job.update(record)
        mark_descendants(POOL_MARK, str(pool.path))
        word = receive(str(job.path))
        # Only what it has forked is to be killed with the pool. This process has yet to say why that ended.
        mark_descendants(POOL_MARK, "")
    pool.ring()
    say(word)


def _shared_folder(machine: Machine, pool: PoolFolder, job: JobFolder, sharer: str, start_timeout: float) -> str:
    shared = machine.pool(pool.name, sharer).job(job.name).path / "shared"
    if sharer == machine.name:
        shared.mkdir(parents=True, exist_ok=True)
    # NFS may take a minute to show it.
    elif not _wait_aloud(shared.exists, min(90, start_timeout / 2)):
        raise Trouble(f"`shared` needs a `workdir` that all nodes share, and {sharer} has another {machine.workdir}")
    return str(shared)


def _wait_aloud(condition: Callable[[], object], seconds: float) -> bool:
    """Waits for the condition, with a dot every second as a sign of life."""
    deadline = time.monotonic() + seconds
    while not wait_until(condition, min(1, seconds)):
        if time.monotonic() >= deadline:
            return False
        os.write(1, b".")
    return True


def _leave_with_the_runner() -> None:
    """Ends this process when its input ends. Under srun it would never notice that nobody reads its output."""
    with contextlib.suppress(OSError):
        while os.read(0, 1 << 12):
            pass
    os._exit(0)


def _seconds_since_restart() -> float:
    """Returns the age of the first process, which is right for a container too, or 0 if it is hidden."""
    with contextlib.suppress(OSError), open("/proc/1/stat", "rb") as file:
        started = int(file.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.clock_gettime(time.CLOCK_BOOTTIME) - started
    return 0


def _remove_if_orphaned(pool: PoolFolder) -> None:
    """Does what a killed keeper could not. The machine is no longer reserved, and may soon be out of reach."""
    if not pool.ring():
        with contextlib.suppress(Trouble):  # the pool's deletion tries again, and tells
            pool.remove()


def _exit_for(pool: PoolFolder, ending: IO[str]) -> NoReturn:
    with ending:
        why = ending.read()
    _remove_if_orphaned(pool)
    sys.exit(ENDINGS.get(why, NO_KEEPER))
