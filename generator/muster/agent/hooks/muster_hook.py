"""Lets the agent look into a rank's Python processes, also while they are blocked.

In the rank's folder each process has `stack.PID`, which SIGURG fills, and a FIFO `ask.PID`, which a thread answers
in `answer.PID`. A signal handler would not do for that: none runs while the main thread is in a collective.
"""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import importlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType

_SAVE_EVERY_SECONDS = 10
_COLLECTIVES = ("distributed_c10d.py", "multihost_utils.py", os.path.join("jax", "_src", "distributed.py"))

save_coverage: Callable[[bool], None] = lambda also_others: None  # noqa: E731


def install(folder: str) -> None:
    global save_coverage
    if settings := os.environ.get("MUSTER_COVERAGE"):
        try:
            save_coverage = importlib.import_module("muster_coverage").start(settings)
        except Exception as error:
            with contextlib.suppress(OSError), open(os.path.join(folder, "unmeasured"), "w") as file:
                file.write(f"coverage could not start: {type(error).__name__}: {error}")
    _open_to_questions(folder)
    os.register_at_fork(after_in_child=lambda: _open_to_questions(folder))


def _open_to_questions(folder: str) -> None:
    pid = os.getpid()
    with contextlib.suppress(OSError, RuntimeError):
        stack = os.open(f"{folder}/stack.{pid}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        # SIGURG is ignored by default, so it is harmless to a process that has no handler yet.
        faulthandler.register(signal.SIGURG, file=stack, all_threads=True)
        with contextlib.suppress(FileExistsError):  # after an exec
            os.mkfifo(f"{folder}/ask.{pid}")
        questions = os.open(f"{folder}/ask.{pid}", os.O_RDWR)
        # Not a threading.Thread: tests that count their threads must not see it.
        _thread.start_new_thread(_answer, (questions, f"{folder}/answer.{pid}", _thread.get_ident()))


def _answer(questions: int, answers: str, main_thread: int) -> None:
    call, since = None, 0.0
    with contextlib.suppress(OSError, ValueError):  # the program may close our descriptor
        while True:
            if not select.select([questions], [], [], _SAVE_EVERY_SECONDS)[0]:
                call = None
                save_coverage(False)
                continue
            question = os.read(questions, 1)
            if not question:
                return
            if question == b"s":
                save_coverage(True)
            # The very same frame shows that one call has lasted, where equal stacks could be a busy loop.
            current = _collective_call(sys._current_frames().get(main_thread))
            if current is None or current is not call:
                call, since = current, time.monotonic()
            with open(answers + ".part", "w") as file:
                file.write(f"{time.monotonic() - since:.3f}")
            os.replace(answers + ".part", answers)


def _collective_call(frame: FrameType | None) -> FrameType | None:
    outermost = None
    while frame:
        if frame.f_code.co_filename.endswith(_COLLECTIVES):
            outermost = frame
        frame = frame.f_back
    return outermost
