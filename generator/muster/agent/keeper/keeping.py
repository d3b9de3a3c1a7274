"""The keeper, which stays on a machine for as long as its pool lasts."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time

from ..reasons import how_it_ended
from ..threads import wait_until
from .agents import seal_for_dead_agent, start_agent
from .exit_codes import EXPIRED, FAILED, STOPPED
from .folders import JobFolder, Machine, PoolFolder, Trouble

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_SECONDS_TO_BE_FOUND_DEAD = 30


def stand_by(keeper: int, pool: PoolFolder) -> int:
    """Waits for the keeper, which is this process's child, removes what it has left, and returns the exit code.

    Once a scheduler has taken the machine back, nobody else can.
    """
    stopped: list[int] = []

    def pass_on(number: int, _: object) -> None:
        stopped.append(number)
        pool.end(STOPPED)

    for number in _STOP_SIGNALS:
        signal.signal(number, pass_on)
    if os.WIFSIGNALED(status := os.waitpid(keeper, 0)[1]):
        # Without the folder, a runner that has yet to attach would take the keeper for late.
        wait_until(lambda: stopped or not pool.path.exists(), _SECONDS_TO_BE_FOUND_DEAD)
    pool.remove()
    return FAILED if status else 0


class Keeper:
    """Starts each job that arrives in the pool's folder, and removes everything when the pool ends.

    It needs no runner for that: a pool also ends when it expires, when its `keep` is over, and when nobody has come
    for the files of its last job.
    """

    def __init__(self, machine: Machine, pool: PoolFolder, bell: int) -> None:
        self._machine, self._pool, self._bell = machine, pool, bell
        self._expires: float = pool.record()["expires"]
        # Both by the job's name. An agent that has ended is None.
        self._agents: dict[str, subprocess.Popen[bytes] | None] = {}
        self._unwanted_at: dict[str, float] = {}
        self._stopped = False

    def run(self) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._bell)
        try:
            while not (why := self._why_to_end()):
                for job in self._pool.jobs():
                    # Its folder may be going, or the disk be full. Its follower then reports that.
                    with contextlib.suppress(OSError, KeyError, Trouble):
                        self._tend(job)
                if select.select([self._bell], [], [], 1)[0]:
                    os.read(self._bell, 1 << 16)
            self._pool.end(why)
        finally:
            signal.set_wakeup_fd(-1)
            self._pool.remove(last=lambda: os.close(self._bell))

    def _on_signal(self, *_: object) -> None:
        self._stopped = True

    def _tend(self, job: JobFolder) -> None:
        if not job.is_wanted():
            return
        if job.name not in self._agents:
            self._agents[job.name] = None
            try:
                self._agents[job.name] = start_agent(job)
            except (OSError, Trouble) as error:
                seal_for_dead_agent(job, self._machine.name, f"could not be started: {error}")
        agent = self._agents[job.name]
        if agent and agent.poll() is not None and not self._stopped:
            self._agents[job.name] = None
            if not job.layout.sealed.exists():
                seal_for_dead_agent(job, self._machine.name, how_it_ended(agent.returncode))
        if job.layout.sealed.exists():
            self._unwanted_at.setdefault(job.name, time.time() + job.record()["linger"])

    def _why_to_end(self) -> str | None:
        try:
            asked = self._pool.ending.read_text()
        except OSError:
            return STOPPED
        if asked or self._stopped:
            return asked or STOPPED
        for agent in filter(None, self._agents.values()):
            agent.poll()  # so that a removed job's agent leaves no zombie
        ends = [
            job.record().get("kept_until") or self._unwanted_at.get(job.name, self._expires)
            for job in self._pool.jobs()
        ]
        return EXPIRED if time.time() > min(self._expires, max(ends, default=self._expires)) else None
