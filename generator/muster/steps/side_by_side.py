"""Runs lanes in a sliding window, each in a process of its own, which a signal interrupts whatever it waits for."""

from __future__ import annotations

import queue
import signal
import subprocess
import sys
from collections.abc import Iterable
from typing import IO, TextIO

from muster.agent.threads import background
from muster.console.screen import SCREEN
from muster.context import on_github
from muster.errors import BadInput, Cancelled, CancelledWithLeftovers, MusterError
from muster.steps.lane import LaneRun

# Not `-m`, which would let a module in the user's checkout take a library's place.
_ENTRY = "import sys; sys.path[:] = {!r}; from muster.cli import main; main()"


def run_side_by_side(runs: Iterable[LaneRun], window: int) -> list[int]:
    """Returns the exit codes. A lane is taken from `runs` only when there is room for it."""
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    children: list[subprocess.Popen[bytes]] = []
    codes: list[int] = []
    watchers, waiting = [], iter(runs)
    try:
        while True:
            if len(children) - len(codes) < window and (run := next(waiting, None)):
                children.append(_start(run))
                watchers.append(background(_watch, children[-1], run.lane.id, ended))
            elif len(codes) < len(children):
                codes.append(ended.get())
            else:
                return codes
    except BaseException as error:
        for child in children:
            child.send_signal(signal.SIGTERM)
        for watcher in watchers:
            watcher.join()
        if isinstance(error, Cancelled) and any(child.wait() == MusterError.exit_code for child in children):
            raise CancelledWithLeftovers from None
        raise


def _start(run: LaneRun) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-c", _ENTRY.format(sys.path), "job", "finish", str(run.state.folder)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def _watch(child: subprocess.Popen[bytes], lane: str, ended: queue.SimpleQueue[int]) -> None:
    for relay in [
        background(_relay, child.stdout, sys.stdout, lane),
        background(_relay, child.stderr, sys.stderr, lane),
    ]:
        relay.join()
    code = child.wait()
    ended.put(code if code in (0, BadInput.exit_code, Cancelled.exit_code) else MusterError.exit_code)


def _relay(source: IO[bytes], target: TextIO, lane: str) -> None:
    """The child has masked and defused its text, so a line that looks like a workflow command is its own."""
    with source:
        for raw in source:
            line = raw.decode(target.encoding or "utf-8", "replace").removesuffix("\n")
            if not (on_github() and line.startswith("::")):
                SCREEN.write(target, f"{lane} | {line}")
            elif not line.startswith(("::group::", "::endgroup::")):  # groups cannot overlap
                SCREEN.write(target, line)
