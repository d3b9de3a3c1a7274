"""Imports a rank's `preload` modules, and then forks a process for each launch. agent/preloading.py is the other side.

usage: python -m muster_fork_server DESCRIPTOR OUTPUT_FILE LIBRARIES MODULE...

Each launch gets two forks. The second becomes the rank, and the first waits for it and tells the agent its exit code.
"""

from __future__ import annotations

import importlib
import os
import sys

with importlib.import_module("muster_imports").ImportIsolation():
    import atexit
    import gc
    import json
    import runpy
    import signal
    import socket
    import weakref
    from typing import Any

    _hazards = importlib.import_module("muster_fork_hazards")
    _first_import = importlib.import_module("muster_first_import")
    _import_notes = importlib.import_module("muster_import_notes")
    _ctypes = importlib.import_module("ctypes")

_ROOM = "MUSTER_ROOM_FOR_MARK"
# These hold the numbers of descriptors, which change on the way here.
_DESCRIPTOR_VARIABLES = ("PMI_FD", "MUSTER_PYTEST_CHANNEL", "MUSTER_PYTEST_LINE")
_MAX_DESCRIPTORS = 16


class ForkServer:
    """The process from which all of one rank's launches are forked."""

    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        getenv = _ctypes.CDLL(None).getenv
        getenv.restype = _ctypes.c_void_p
        self._room = getenv(_ROOM.encode()) - len(_ROOM) - 1, len(os.environ.pop(_ROOM))
        self._notes, self._hazards = _import_notes.ImportNotes(), _hazards.Hazards()
        self._exit_handlers: list[tuple[Any, Any, Any]] = []
        self._preloading = True

    def preload(self, modules: list[str]) -> bool:
        """Imports the modules, and tells the agent about each. Returns whether all of them can be forked."""
        self._note_exit_handlers()
        watched: list[str] = []
        for module in modules:
            _send(self._agent, importing=module)
            before = set(sys.modules)
            try:
                with self._hazards.observing(), self._notes.observing():
                    importlib.import_module(module)
                hazard = self._hazards.find()
            except _hazards.StartsMpi:
                hazard = _hazards.STARTS_MPI
            except Exception as error:
                hazard = f"cannot be imported ({type(error).__name__}: {error})"
            if hazard:
                _send(self._agent, refused=module, why=hazard)
                return False
            loaded = {name: _import_notes.namespace_of(sys.modules[name]) for name in set(sys.modules) - before}
            files = {name: each["__file__"] for name, each in loaded.items() if isinstance(each.get("__file__"), str)}
            deeds = self._notes.deeds_of(self._notes.brought_by(module, set()))
            _send(self._agent, files=files, reads=[each.name for each in deeds if each.kind == "read"])
            watched += loaded if module != "pytest" else []
        _first_import.watch(watched)
        self._preloading = False
        _send(self._agent, ready=True)
        return True

    def serve(self) -> tuple[dict[str, Any], socket.socket, list[int]] | None:
        """Returns None when the agent has hung up. In a fork that is to be a launch, it returns what was asked for."""
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # else each fork would copy every object to collect it
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while descriptors := socket.recv_fds(self._agent, 1, _MAX_DESCRIPTORS)[1]:
            if not os.fork():
                self._agent.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                line = socket.socket(fileno=descriptors[0])
                with line.makefile("rb") as lines:
                    request = json.loads(lines.readline())
                if lost := self._hazards.lost_folder():
                    _send(line, unfit="an import", why=f"has made {lost}, and an earlier launch removed it")
                    os._exit(0)
                if pid := os.fork():
                    _await_launch(pid, line, descriptors[1:])
                signal.signal(signal.SIGCHLD, on_child)
                return request, line, descriptors[1:]
            for each in descriptors:
                os.close(each)
        return None

    def become(self, request: dict[str, Any], line: socket.socket, descriptors: list[int]) -> None:
        """Makes this fork what `python -m MODULE ...` would be, and runs that module."""
        os.setsid()
        os.sched_setaffinity(0, request["cpus"])
        os.chdir(request["cwd"])
        env, (output, *passed) = request["env"], descriptors
        renumbered = dict(zip(map(str, request["descriptors"]), map(str, passed)))
        env.update({name: renumbered[env[name]] for name in _DESCRIPTOR_VARIABLES if env.get(name) in renumbered})
        for each in (1, 2):
            os.dup2(output, each)
        for each in (output, line.fileno()):
            os.set_inheritable(each, False)
        self._bear_mark(env.get("MUSTER_HOOK", ""))
        _send(line, pid=os.getpid())
        atexit.register(line.detach)  # else Python warns of an unclosed socket in the rank's log

        def start_afresh() -> None:
            atexit._run_exitfuncs()
            os.chdir(request["cwd"])
            for each in (1, 2):
                os.dup2(output, each)
            for each in passed:
                os.set_inheritable(each, True)
            os.execve(request["argv"][0], request["argv"], env)

        def tell(module: str, why: str, too_late: bool) -> None:
            _send(line, unfit=module, why=why, too_late=too_late)

        _, _, module, *arguments = sys.orig_argv = request["argv"]  # type: ignore[attr-defined,unused-ignore]
        sys.argv[:] = ["-m", *arguments]
        for name in os.environ.keys() - env.keys():
            del os.environ[name]
        os.environ.update(env)
        self._hazards.make_independent()
        importlib.invalidate_caches()
        importlib.import_module("muster_start").install()
        self._take_over_exit_handlers()
        if module == "pytest":
            _first_import.guard = _first_import.Guard(self._notes, tell, start_afresh)  # type: ignore[attr-defined]
        runpy.run_module(module, run_name="__main__", alter_sys=True)

    def _bear_mark(self, folder: str) -> None:
        """Writes the rank's mark where /proc shows it. That is the memory of the first variables, not the current."""
        address, size = self._room
        mark = os.fsencode(f"MUSTER_HOOK={folder}")[:size].ljust(size, b"\0")
        _ctypes.memmove(address, mark, size)

    def _note_exit_handlers(self) -> None:
        register = atexit.register

        def noting(function: Any, /, *arguments: Any, **options: Any) -> Any:
            if self._preloading:
                self._exit_handlers.append((function, arguments, options))
            return register(function, *arguments, **options)

        atexit.register = noting

    def _take_over_exit_handlers(self) -> None:
        """Has the modules' handlers run while coverage still measures, as they would after a fresh start."""
        for function, _, _ in self._exit_handlers:
            atexit.unregister(function)
        for function, arguments, options in self._exit_handlers:
            atexit.register(function, *arguments, **options)
        # What a module has made, such as a temporary folder, is also for the next launch. The server removes it.
        for finalizer in list(getattr(weakref.finalize, "_registry", ())):
            finalizer.atexit = False


def _await_launch(pid: int, line: socket.socket, its_descriptors: list[int]) -> None:
    """Tells the agent how the launch has ended, and exits."""
    try:
        for each in its_descriptors:
            os.close(each)
        _send(line, exit_code=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _send(
    connection: socket.socket,
    _encode: Any = json.JSONEncoder().encode,  # noqa: B008  (a test may have mocked json)
    **message: object,
) -> None:
    connection.sendall(_encode(message).encode() + b"\n")


def main(descriptor: str, output: str, libraries: str, *modules: str) -> None:
    """Runs the server. `libraries` is the folder with muster's copy of coverage, or nothing if none is measured."""
    with open(output, "wb") as file:
        for each in (1, 2):
            os.dup2(file.fileno(), each)
    os.set_inheritable(int(descriptor), False)
    server = ForkServer(socket.socket(fileno=int(descriptor)))
    if libraries:
        importlib.import_module("muster_hook").import_ahead(libraries)
    if launch := server.preload(list(modules)) and server.serve():
        server.become(*launch)
    else:
        atexit._run_exitfuncs()
        os._exit(0)  # tearing the modules down would take longer than all else


if __name__ == "__main__":
    main(*sys.argv[1:])
