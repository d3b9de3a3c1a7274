"""Takes, lists and releases the lease of an SSH host. A host has at most one, among all its users."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import sys
import time
from pathlib import Path

from ..threads import wait_until
from .exit_codes import RELEASED
from .folders import Machine, PoolFolder, Record, Trouble

# A socket without a file: it is the same for all users, and goes with the process that has it.
_LOCK = "\0muster-lease"
_SECONDS_TO_END = 40
# The agent and its libraries alone take about this much.
_LEAST_FREE_BYTES = 8 << 20


def survey(machine: Machine) -> Record:
    """Returns whether the host is leased, and this user's pools on it."""
    with contextlib.suppress(FileNotFoundError), open("/proc/net/unix", "rb") as sockets:
        busy = b" @%s\n" % _LOCK[1:].encode() in sockets.read()
        pools = {
            pool.name: {
                **record,
                "alive": pool.ring(),
                "jobs": {job.name: job.record().get("tags", {}) for job in pool.jobs()},
            }
            for pool in machine.pools() + (_held_elsewhere(machine) if busy else [])
            if (record := pool.record())  # it may have ended since it was listed
        }
        with open("/proc/sys/kernel/random/boot_id") as boot:
            identity = f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
        return {"busy": busy, "pools": pools, "identity": identity, "flaw": _flaw_of(machine.workdir)}
    raise Trouble(f"muster needs Linux on a host, and this is {sys.platform}")


def _held_elsewhere(machine: Machine) -> list[PoolFolder]:
    """Returns this user's lease if it was taken with another `workdir`, which its keeper's arguments end with."""
    if any(pool.ring() for pool in machine.pools()):
        return []
    found: dict[str, PoolFolder] = {}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{process}/cmdline", "rb") as file:
            arguments = os.fsdecode(file.read()).split("\0")
            if "muster_agent.keeper" in "".join(arguments) and arguments[-3:-2] == [machine.name]:
                pools = Machine(machine.name, Path(arguments[-2]).resolve()).pools()
                found |= {pool.name: pool for pool in pools if pool.ring()}
    return list(found.values())


def pool_named(machine: Machine, name: str) -> PoolFolder:
    """Returns the pool's folder, even if the `workdir` has been changed since that was made."""
    pool = machine.pool(name)
    return pool if pool.record() else next((each for each in _held_elsewhere(machine) if each.name == name), pool)


def take(machine: Machine, name: str, record: Record, seconds: float) -> Record:
    """Leases the host unless another pool has it, and returns the survey. A lease that it has gets the new record."""
    pool = machine.pool(name)
    # Where the login arrived is also the likeliest place for the other hosts to reach it.
    arrived_at = [each for each in os.environ.get("SSH_CONNECTION", "").split()[2:3] if not _is_loopback(each)]
    record = {**record, "machine": machine.name, "address": record["address"] or [*arrived_at, machine.name][0]}
    if pool.ring():
        pool.update({**pool.record(), **record})
        return survey(machine)
    with socket.socket(socket.AF_UNIX) as lock:
        if _binds(lock):
            machine.check_workdir()
            repository = record["tags"]["muster-repo"]
            for earlier in machine.pools():
                # Its keeper is dead, but a job of it could still be on the GPUs.
                if earlier.name == name or earlier.record().get("tags", {}).get("muster-repo") == repository:
                    earlier.remove()
            # By this machine's clock, which may differ from the runner's.
            bell = pool.make({**record, "expires": time.time() + seconds})
            _start_keeper(machine, pool, bell, lock)
            os.close(bell)
    return survey(machine)


def _binds(lock: socket.socket) -> bool:
    try:
        lock.bind(_LOCK)
    except OSError:
        return False
    return True


def _start_keeper(machine: Machine, pool: PoolFolder, bell: int, lock: socket.socket) -> None:
    """Forks a keeper that has nothing of this login but the bell and the lock."""
    from .keeping import Keeper

    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        for number in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
        if not os.fork():
            Keeper(machine, pool, bell).run()
    finally:
        lock.close()
        os._exit(0)


def release(machine: Machine, name: str) -> Record:
    """Ends a pool, and returns the survey once nothing is left of it."""
    pool = pool_named(machine, name)
    if pool.ring():
        with contextlib.suppress(OSError), open(os.open(pool.bell, os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as bell:
            pool.end(RELEASED)
            # The write fails once the keeper has removed the jobs. Its lock goes a moment later.
            wait_until(lambda: bell.write(b".") is False, _SECONDS_TO_END, interval=0.005)
        wait_until(lambda: not survey(machine)["busy"], 1, interval=0.005)
    pool.remove()
    return survey(machine)


def _flaw_of(workdir: Path) -> str:
    """Says why no job's files could go there, or returns nothing. It makes no folder."""
    nearest = next(each for each in (workdir, *workdir.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        why = "is no folder that this user can write in" if nearest == workdir else f"cannot be made in {nearest}"
        return f"{workdir} {why}. Choose another `workdir`"
    return "the `workdir` is full" if shutil.disk_usage(nearest).free < _LEAST_FREE_BYTES else ""


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"
