"""Keeps what the steps of one lane hand on to each other, under a lock. Deleting never depends on it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import secrets
import signal
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from muster.agent.threads import wait_until
from muster.core import console
from muster.core.context import RunContext, known_run, on_github
from muster.core.errors import BadInput, Busy
from muster.core.files import private_folder, write_atomically
from muster.core.ownership import digest, tag_value
from muster.model.plan import Selection

_FILE = "lane.json"
SUPERVISOR = "supervisor"


@dataclass
class LaneProgress:
    """How far the cell whose turn it is has come."""

    # Counts the submissions, each of which has a name of its own.
    submission: int = 0
    submitted: bool = False
    # The pool that the submission is pinned to.
    pool: str = ""
    earlier_tries: list[str] = field(default_factory=list)
    # The tests that failed in the cell's earlier jobs, each as a TestResult's fields.
    failed_tests: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    phase: str = "pool"
    phase_began: float = field(default_factory=time.time)

    def enter(self, phase: str) -> None:
        """Moves on to another phase, and books the time of the last."""
        now = time.time()
        self.seconds[self.phase] = self.seconds.get(self.phase, 0.0) + now - self.phase_began
        self.phase, self.phase_began = phase, now


@dataclass
class LaneState:
    """All that a later step needs to go on with a lane. It is stored in `folder`."""

    folder: Path
    root: Path
    out: Path
    selection: Selection
    context: RunContext
    # The cells that have no result yet.
    remaining: list[str]
    # The digest of the tracked files.
    source: str = ""
    progress: LaneProgress = field(default_factory=LaneProgress)
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    # {the key of what a cell needs: [path, size, sha256] of its payload}
    payloads: dict[str, tuple[str, int, str]] = field(default_factory=dict)
    # The cells that run their job's `fallback`.
    fallbacks: list[str] = field(default_factory=list)
    # {cell: {metric: its baseline, or why it has none}}, as they were before the lane's first job.
    baselines: dict[str, dict[str, float | str]] | None = None

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        stored = {key: value for key, value in asdict(self).items() if key != "folder"}
        write_atomically(self.folder / _FILE, json.dumps(stored, default=str))

    def is_outdated(self) -> bool:
        """Returns whether another muster has taken the lane over, or on, since this was read."""
        stored = self.load(self.folder)
        return (stored.context.began, stored.remaining) != (self.context.began, self.remaining)

    @classmethod
    def load(cls, folder: Path) -> LaneState:
        stored = json.loads((folder / _FILE).read_bytes())
        chosen = stored.pop("selection")
        selection = Selection(**chosen | {"only": tuple(map(tuple, chosen["only"])), "cells": tuple(chosen["cells"])})
        return cls(
            folder,
            Path(stored.pop("root")),
            Path(stored.pop("out")),
            selection,
            RunContext(**stored.pop("context")),
            progress=LaneProgress(**stored.pop("progress")),
            **stored,
        )


def state_root(root: Path, given: Path | None) -> Path:
    """Returns the private folder that holds the states of this repository's lanes."""
    if given:
        return given
    on_runner = os.environ.get("RUNNER_TEMP") if on_github() else None
    return (Path(on_runner, "muster-state") if on_runner else private_folder() / "state") / digest(str(root))


def lane_folder(states: Path, context: RunContext, lane: str) -> Path:
    return states / tag_value(f"{context.run}-{context.attempt}-{lane}")


def check_lane_folder(folder: Path) -> None:
    """Raises BadInput if the lane's state would take the place of something that muster did not make."""
    if not os.path.lexists(folder):
        return
    names = set(os.listdir(folder)) if folder.is_dir() and not folder.is_symlink() else None
    if names is None or (names and not names & {_FILE, SUPERVISOR}):
        raise BadInput(f"muster did not make {folder}, and would keep a lane's state there. Choose another --state")


def stored_lanes(states: Path, run: str | None = None) -> list[LaneState]:
    """Returns the states of one run's lanes, or of all runs' if none is named here or in the environment."""
    wanted = run or known_run()
    return [state for state in all_lanes(states) if wanted in (None, state.context.run)]


def all_lanes(states: Path) -> list[LaneState]:
    """Returns every stored state, newest first.

    One that cannot be read is passed over, so that it blocks no deletion.
    """
    found = []
    for file in states.glob(f"*/{_FILE}"):
        try:
            found.append((file.stat().st_mtime, LaneState.load(file.parent)))
        except (OSError, ValueError, KeyError, TypeError):
            continue
    return [state for _, state in sorted(found, key=lambda each: -each[0])]


def current_lane(states: Path, run: str | None = None) -> LaneState:
    """Returns the newest of the run's states, or raises BadInput."""
    if not (lanes := stored_lanes(states, run)):
        raise BadInput(
            "no run is under way here. Start one with `muster pool create`, and give each step the same --state"
        )
    return lanes[0]


class LaneIsBusy(Busy):
    """Raised when another process holds the lane's lock."""

    def __init__(self) -> None:
        super().__init__("another muster is at work on this lane. `muster job logs --follow` shows its output")


@contextlib.contextmanager
def lane_lock(folder: Path, *, interruptible: bool = True) -> Iterator[None]:
    """Holds a lock, which ends with this process, on a file that names it. Raises LaneIsBusy."""
    with contextlib.ExitStack() as held:
        with _one_at_a_time(folder):
            file = held.enter_context((folder / SUPERVISOR).open("a+"))
            if not _try_lock(file):
                raise LaneIsBusy
            file.truncate(0)
            print(os.getpid() if interruptible else "", file=file, flush=True)
        yield


def supervisor_of(folder: Path) -> str | None:
    """Returns the process id of the lock's holder, "" if that is not to be interrupted, or None if there is none."""
    with contextlib.suppress(FileNotFoundError), _one_at_a_time(folder), (folder / SUPERVISOR).open("r+") as file:
        return None if _try_lock(file) else file.read().strip()
    return None


def interrupt_supervisor(folder: Path, seconds: float) -> bool:
    """Cancels the muster that works on the lane, and waits for it. Returns whether there was one."""
    if (pid := supervisor_of(folder)) is None:
        return False
    console.info("waiting for the muster that is at work on this lane")
    if pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGTERM)
    wait_until(lambda: supervisor_of(folder) is None, seconds, interval=0.05)
    return True


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Makes taking the lock and signing it one step, so that nobody reads an empty file or a dead holder's id."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
