"""Lets the agent look into a rank's Python processes, also while they are blocked.

In the rank's folder each process has `stack.PID`, which SIGURG fills, and a FIFO `ask.PID`, which a thread answers
in `answer.PID`. A signal handler would not do for that: none runs while the main thread is in a collective.
"""

from __future__ import annotations

import _thread
import importlib
import os
import posix  # tests mock the functions of `os`, and leave these alone
import sys
import time

_imports = importlib.import_module("muster_imports")
with _imports.ImportIsolation():
    import contextlib
    import faulthandler
    import select
    import signal
    from collections.abc import Callable
    from types import FrameType, SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SAVE_EVERY_SECONDS = 10
_COLLECTIVES = ("distributed_c10d.py", "multihost_utils.py", os.path.join("jax", "_src", "distributed.py"))
_PROGRAMS_SIGNALS = signal.valid_signals() - {signal.SIGURG}
# Not as globals of their own, which freezegun would find and replace.
_unmocked = SimpleNamespace(
    now=time.monotonic, select=select.select, start_thread=_thread.start_new_thread, mask=signal.pthread_sigmask
)

save_coverage: Callable[[bool], object] = lambda also_others: None  # noqa: E731
_endings = SimpleNamespace(save_meanwhile=lambda: None, save_last=lambda: None)
# Set once a rank of `launcher: mpi` has imported mpi4py.
mpi_watch: Any = None


def install(folder: str) -> None:
    """Makes this process and its forks answer the agent, and starts coverage if the job asks for it."""
    _open_to_questions(folder)
    os.register_at_fork(after_in_child=lambda: _open_to_questions(folder))
    if settings := os.environ.get("MUSTER_COVERAGE"):
        _measure(folder, settings)


def import_ahead(libraries: str) -> None:
    """Imports what measuring needs, in a process whose forks are to start it."""
    sys.path.append(libraries)
    with contextlib.suppress(Exception), _imports.ImportIsolation(libraries):  # each fork then says what is wrong
        importlib.import_module("muster_tracer").Tracers(libraries).import_coverage()
        for name in ("muster_coverage", "muster_store", "muster_endings"):
            importlib.import_module(name)
    sys.path.remove(libraries)


def watch_mpi(mpi: object) -> None:
    """Is called by muster_witness.py with the module mpi4py.MPI."""
    global mpi_watch
    if "MUSTER_MPI" in os.environ:
        with _imports.ImportIsolation():
            mpi_watch = importlib.import_module("muster_mpi").MpiWatch(mpi, os.environ["MUSTER_HOOK"], _write)


def _measure(folder: str, encoded: str) -> None:
    global save_coverage, _endings

    def report_gap(text: str) -> None:
        with contextlib.suppress(OSError):
            _write(f"{folder}/unmeasured", text)

    with _imports.ImportIsolation():
        settings = importlib.import_module("json").loads(encoded)
    libraries = settings["libraries"]
    sys.path.append(libraries)  # last, so that the node's own coverage is preferred
    try:
        with _imports.ImportIsolation(libraries):
            store, on_sigterm = importlib.import_module("muster_coverage").start(settings, report_gap)
            endings = importlib.import_module("muster_endings").Endings(folder, store, report_gap)
        save_coverage, _endings = store.save, endings
        endings.watch(on_sigterm)
    except Exception as error:
        report_gap(f"coverage could not start: {type(error).__name__}: {error}")
    if "coverage" in _imports.NAMESAKES:
        sys.path.remove(libraries)  # it would hide a package that has no __init__.py


def _open_to_questions(folder: str) -> None:
    pid = posix.getpid()
    with contextlib.suppress(OSError, RuntimeError):
        stack = posix.open(f"{folder}/stack.{pid}", posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND, 0o600)
        # SIGURG is ignored by default, so it is harmless to a process that has no handler yet.
        faulthandler.register(signal.SIGURG, file=stack, all_threads=True)
        with contextlib.suppress(FileExistsError):  # after an exec
            posix.mkfifo(f"{folder}/ask.{pid}")
        questions = posix.open(f"{folder}/ask.{pid}", posix.O_RDWR)
        # The thread inherits this mask. A signal that it took would not wake the program, or would end it.
        usual = _unmocked.mask(signal.SIG_BLOCK, _PROGRAMS_SIGNALS)
        try:
            # Not a threading.Thread: tests that count their threads must not see it.
            _unmocked.start_thread(_answer, (questions, f"{folder}/answer.{pid}", _thread.get_ident()))
        finally:
            _unmocked.mask(signal.SIG_SETMASK, usual)


def _answer(questions: int, answers: str, main_thread: int) -> None:
    """Answers each question with how long the main thread has been in one collective. Saves coverage in between."""
    call, since = None, 0.0
    with contextlib.suppress(OSError, ValueError):  # the program may close our descriptor
        while True:
            if not _unmocked.select([questions], [], [], _SAVE_EVERY_SECONDS)[0]:
                call = None
                _endings.save_meanwhile()
                continue
            question = posix.read(questions, 1)
            if not question:
                return
            if question == b"s":
                _endings.save_last()
            # The very same frame shows that one call has lasted, where equal stacks could be a busy loop.
            current = _lasting_call(sys._current_frames().get(main_thread))
            if current is None or current is not call:
                call, since = current, _unmocked.now()
            _write(answers + ".part", f"{_unmocked.now() - since:.3f}")
            posix.replace(answers + ".part", answers)


def _write(path: str, text: str) -> None:
    file = posix.open(path, posix.O_WRONLY | posix.O_CREAT | posix.O_TRUNC, 0o600)
    try:
        posix.write(file, text.encode(errors="replace"))
    finally:
        posix.close(file)


def _lasting_call(frame: FrameType | None) -> object:
    found: object = _collective_call(frame)
    with contextlib.suppress(Exception):
        found = found or (mpi_watch and mpi_watch.lasting_call(frame))
    return found


def _collective_call(frame: FrameType | None) -> FrameType | None:
    """Returns the outermost frame of a stack that is in a library for collectives, if there is one."""
    outermost = None
    while frame:
        if frame.f_code.co_filename.endswith(_COLLECTIVES):
            outermost = frame
        frame = frame.f_back
    return outermost
