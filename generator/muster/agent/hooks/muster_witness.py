"""Notes what one Python process of a rank is, which of the project's files it runs, and which groups it joins.

The rank's folder has a file `watch`, which says what to look for. Each note is a line of `seen.*` there, and is
written at once, since the process may be killed. This runs in any Python 3 that a rank starts, beside code that mocks
whatever it likes: so it holds its own references, imports next to nothing, and never raises.
"""

from __future__ import annotations

import atexit
import sys
from binascii import crc32
from io import FileIO
from posix import environ, fstat, getcwd, getpid, listdir, stat, urandom

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

# A process that imports one of these does this kind of work.
_WORK = dict.fromkeys(
    (
        *("pip._internal", "setuptools.build_meta", "hatchling.build", "flit_core.buildapi", "mesonpy", "venv"),
        *("tox", "nox", "conda", "poetry", "hatch", "pdm", "pipenv", "virtualenv", "scikit_build_core"),
    ),
    "tool",
)
_WORK["_pytest.main"] = "tests"
# These backends of PyTorch only pretend to have peers.
_FAKE_BACKENDS = ("fake", "threaded")

# Read by the pytest plugin.
joined_torch_group = False


def interpreter() -> dict[str, object]:
    """Returns this Python's version and implementation, and whether it is free-threaded."""
    major, minor, micro, level, serial = sys.version_info
    stage = {"alpha": "a", "beta": "b", "candidate": "rc"}.get(level)
    return {
        "version": f"{major}.{minor}.{micro}" + (f"{stage}{serial}" if stage else ""),
        "implementation": sys.implementation.name,
        "free_threaded": "t" in sys.abiflags,
    }


def installed(distributions: Sequence[str], folders: Sequence[str]) -> str:
    """Returns the version of the first of these that the folders hold, or nothing.

    importlib.metadata would bring dozens of modules into every process, ahead of the program's own of the same names.
    """
    for folder in folders:
        try:
            for entry in listdir(folder or "."):
                stem, _, kind = entry.rpartition(".")
                name, _, rest = stem.partition("-")
                if kind in ("dist-info", "egg-info") and name.lower().replace(".", "_") in distributions:
                    return rest.partition("-")[0] or _version_in(f"{folder or '.'}/{entry}/PKG-INFO")
        except (OSError, TypeError):
            continue
    return ""


def _version_in(path: str) -> str:
    with FileIO(path) as file:
        return file.readall().partition(b"\nVersion:")[2].partition(b"\n")[0].strip().decode()


def _quietly(function: Callable[..., object], *arguments: object) -> None:
    try:  # noqa: SIM105
        function(*arguments)
    except Exception:
        pass


class ImportWatcher:
    """Notes what the process imports. It stands first among the import finders, and leaves the finding to the rest."""

    def __init__(self, folder: str) -> None:
        with FileIO(f"{folder}/watch") as file:
            lines = file.readall().decode(errors="surrogateescape").split("\n")
        self._checkout, self._project = lines[0] + "/", set(lines[1].split())
        # {the name that it is imported by: [package, distribution, ...]}
        self._packages = {line.split()[0].replace("-", "_"): line.split() for line in lines[2:] if line}
        self._folder, self._path = folder, f"{folder}/seen.{urandom(8).hex()}"
        self._standard_library = str(sys.modules["os"].__file__).rpartition("/")[0] + "/"
        self._noted: set[str] = set()
        self._finding: set[str] = set()
        self._watchers = {
            "_pytest.junitxml": self._watch_junit,
            "torch.distributed.distributed_c10d": self._watch_torch,
            "jax._src.distributed": self._watch_jax,
            "mpi4py.MPI": self._watch_mpi,
        }

    def start(self) -> None:
        self._note("python", interpreter())
        for package, *distributions in self._packages.values():
            self._note("installed", package, installed(distributions, sys.path))
        self._note("began", stat(self._path).st_ctime)
        if any(each.startswith("--junit") for each in getattr(sys, "argv", [])):
            self._note("writes-junit")
        script = "".join(getattr(sys, "argv", [])[:1])
        if script and not script.startswith("-"):
            self._note_file("__main__", script if script.startswith("/") else f"{getcwd()}/{script}")
        self._look_at_modules()
        for name in self._watchers.keys() & sys.modules.keys():  # which `preload` has imported
            _quietly(self._watchers[name], sys.modules[name])
        sys.meta_path.insert(0, self)
        atexit.register(_quietly, self._look_at_modules)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        watched = name in self._packages or name in self._watchers or name in _WORK
        if name in self._finding or not (watched or name.partition(".")[0] in self._project):
            return None
        # Other finders delegate in the same way, and would come back here.
        self._finding.add(name)
        try:
            finders = [each for each in sys.meta_path if each is not self and hasattr(each, "find_spec")]
            found = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        finally:
            self._finding.discard(name)
        if found and not _only_looking(sys._getframe(1)):
            _quietly(self._note_module, name, found.origin)
        if found and name in self._watchers:
            _quietly(self._after_import, found.loader, self._watchers[name])
        return found

    def _note(self, *fields: object) -> None:
        line = ascii(fields)
        if line not in self._noted:
            self._noted.add(line)
            with FileIO(self._path, "a") as file:
                file.write(line.encode() + b"\n")

    def _note_module(self, name: str, path: object) -> None:
        if name in _WORK:
            self._note("work", _WORK[name])
        if not isinstance(path, str) or "/" not in path:
            return
        if name in self._packages:
            package, *distributions = self._packages[name]
            if version := installed(distributions, [_folder_of(path), *sys.path]):
                self._note("imported", package, version)
        third_party = "-packages/" in path
        if (path.startswith(self._checkout) and not third_party) or (
            name.partition(".")[0] in self._project and (third_party or not path.startswith(self._standard_library))
        ):
            self._note_file(name, path if path.startswith("/") else f"{getcwd()}/{path}")

    def _note_file(self, name: str, path: str) -> None:
        if path in self._noted:
            return
        self._noted.add(path)
        try:
            with FileIO(path) as file:
                content = file.readall() if path.endswith(".py") or name == "__main__" else None
                changed = fstat(file.fileno()).st_ctime
        except OSError:  # as in a zip file
            content, changed = None, 0.0
        self._note("file", name, path, content is not None and [len(content), crc32(content)], changed)

    def _look_at_modules(self) -> None:
        """Finds what came in past the finder, as pytest's test modules and plugins do."""
        if b"CUDA_VISIBLE_DEVICES" in environ:
            self._note("visible-gpus", environ[b"CUDA_VISIBLE_DEVICES"].decode(errors="replace"))
        for module in list(sys.modules.values()):
            _quietly(self._look_at, module)

    def _look_at(self, module: object) -> None:
        # Not by attribute, which would make a lazy module load.
        namespace = object.__getattribute__(module, "__dict__")
        name = namespace["__spec__"].name if namespace.get("__spec__") else namespace["__name__"]
        path = namespace.get("__file__")
        self._note_module(name, path)
        if name in self._packages and isinstance(namespace.get("__version__"), str):
            package, *distributions = self._packages[name]
            # A source tree on the path hides the installed copy, whose metadata is then not about it.
            if not installed(distributions, [_folder_of(path)]):
                self._note("imported", package, str(namespace["__version__"]))
        if name == "torch.version" and not (namespace.get("cuda") or namespace.get("hip")):
            self._note("without-gpu", f"PyTorch {namespace['__version__']} is built without CUDA and ROCm")
        elif name == "torch.version" and namespace.get("cuda"):
            self._note("cuda", namespace["cuda"])

    def _after_import(self, loader: Any, watch: Callable[[Any], None]) -> None:
        execute = loader.exec_module

        def exec_module(module: object) -> None:
            execute(module)
            _quietly(watch, module)

        loader.exec_module = exec_module

    def _watch_junit(self, junitxml: Any) -> None:
        """Has pytest write a copy of its JUnit report, which nobody overwrites. It stays empty if pytest crashes."""
        start, finish = junitxml.LogXML.pytest_sessionstart, junitxml.LogXML.pytest_sessionfinish

        def begin_copy(log: Any) -> None:
            copy = f"{self._folder}/junit.{urandom(8).hex()}"
            FileIO(copy, "w").close()
            task = [environ.get(b"RANK"), *(each for each in sys.argv[1:] if not each.startswith("-"))]
            self._note("junit", log.logfile, copy, ascii(task), stat(copy).st_mtime)
            log.muster_copy = copy

        def write_copy(log: Any) -> None:
            asked_for, log.logfile = log.logfile, log.muster_copy
            _quietly(finish, log)
            log.logfile = asked_for

        def pytest_sessionstart(self: Any) -> None:
            start(self)
            _quietly(begin_copy, self)

        def pytest_sessionfinish(self: Any) -> None:
            finish(self)
            _quietly(write_copy, self)

        # pluggy passes a hook only the arguments that it names.
        if start.__code__.co_argcount == finish.__code__.co_argcount == 1:
            junitxml.LogXML.pytest_sessionstart = pytest_sessionstart
            junitxml.LogXML.pytest_sessionfinish = pytest_sessionfinish

    def _joined(self, library: str, size: int, member: int) -> None:
        self._note("group", getpid(), library, int(size), int(member))

    def _watch_torch(self, c10d: Any) -> None:
        def note() -> None:
            global joined_torch_group
            if c10d.is_initialized():
                joined_torch_group, backend = True, str(c10d.get_backend())
                if not any(each in backend for each in _FAKE_BACKENDS):
                    self._joined("MPI" if backend == "mpi" else "PyTorch", c10d.get_world_size(), c10d.get_rank())

        # Private, but the one place that every way of forming the default group goes through.
        _call_after(c10d, "_update_default_pg", note)

    def _watch_jax(self, distributed: Any) -> None:
        state = distributed.global_state
        _call_after(type(state), "initialize", lambda: self._joined("JAX", state.num_processes, state.process_id))

    def _watch_mpi(self, mpi: Any) -> None:
        def note() -> None:
            if mpi.Is_initialized() and not mpi.Is_finalized():
                self._joined("MPI", mpi.COMM_WORLD.Get_size(), mpi.COMM_WORLD.Get_rank())

        note()
        for name in ("Init", "Init_thread"):
            _call_after(mpi, name, note)
        atexit.register(_quietly, note)  # where a library has started MPI by itself
        _quietly(self._look_at, sys.modules["__main__"])  # `python -m mpi4py` runs a script without importing it
        sys.modules["muster_hook"].watch_mpi(mpi)


def _call_after(owner: object, name: str, note: Callable[[], None]) -> None:
    """Replaces a function with one that calls `note` after it."""
    original = getattr(owner, name)

    def followed(*arguments: object, **options: object) -> object:
        result = original(*arguments, **options)
        _quietly(note)
        return result

    # A project's tests may look at its functions' names and docstrings, or pickle them.
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(followed, attribute, getattr(original, attribute, getattr(followed, attribute)))
    vars(followed)["__wrapped__"] = original
    setattr(owner, name, followed)


def _folder_of(module_file: str) -> str:
    """Returns the folder of the search path that a top-level module is in."""
    return module_file.rsplit("/", 2 if module_file.endswith("/__init__.py") else 1)[0]


def _only_looking(frame: FrameType | None) -> bool:
    """Tells `importlib.util.find_spec`, by which a program asks whether a module is there, from an import."""
    asked = False
    while frame and "importlib" in frame.f_code.co_filename:
        if frame.f_code.co_name.startswith("_find_and_load"):
            return False
        asked = asked or frame.f_code.co_name == "find_spec"
        frame = frame.f_back
    return asked and not (frame and "runpy" in frame.f_code.co_filename)


def install(folder: str) -> None:
    """Starts to take notes in this process, into the rank's folder."""
    _quietly(lambda: ImportWatcher(folder).start())
