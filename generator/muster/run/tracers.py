"""Gets coverage's compiled tracer for each Python that a job's nodes may have, so that they need no package index.

A tracer comes out of a wheel whose hash is in muster's lock file, and stays in this user's cache.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import re
import sys
import time
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import muster
from muster.agent.hooks.muster_tracer import PACKED, own_kind
from muster.agent.preparation import CommandText, python_of
from muster.agent.spec import Role
from muster.core.files import private_folder, write_atomically
from muster.core.ownership import digest
from muster.core.package_index import Downloader, PackageSources, Unavailable, shown
from muster.core.threads import in_background, side_by_side
from muster.model.plan import Cell
from muster.model.registry import known
from muster.plan.versions import wanted_versions

# What the locked version has wheels for. Later Pythons measure through sys.monitoring.
PYTHONS = ("cp39", "cp310", "cp311", "cp312", "cp313", "cp313t", "cp314", "cp314t")
_MACHINES, _LINUXES = ("x86_64", "aarch64"), ("glibc", "musl")
_SYSTEMS = {"manylinux": "glibc", "musllinux": "musl", "macosx": "macos"}
_WHEEL = re.compile(rf"coverage-([^-]+)-cp\d+-(cp\d+t?)-({'|'.join(_SYSTEMS)})[\w.]*_(x86_64|aarch64|arm64)\.whl")
_SECONDS_TO_FETCH = 15
_CONNECTIONS = 8
# A failure that took this long is not waited for again during the next ten minutes.
_SLOW_FAILURE, _SECONDS_TO_REMEMBER = 1.5, 600


@dataclass(frozen=True)
class Tracers:
    """Tracers for coverage of this `version`, by their names in the payload, and why any that is wanted is missing."""

    version: str
    files: dict[str, Path] = field(default_factory=dict)
    why_missing: str = ""


def kinds_for(cells: Iterable[Cell], root: Path) -> set[str]:
    """Returns the kinds of Python that these cells may measure in, spelt as by `own_kind`."""
    _, own_system, own_machine = own_kind().split("-")
    kinds = set()
    for cell in cells:
        if not (coverage := cell.job.settings.coverage) or coverage.after_marker:
            continue
        on_runner, is_remote = cell.job.workload.on_runner, known()[cell.cluster.provider].remote
        is_here = on_runner or not (is_remote or cell.node_type.container)
        systems = [own_system] if is_here else _LINUXES
        machines = [each for each in _MACHINES if each == own_machine or (is_remote and not on_runner)]
        pythons = _pythons_of(cell, root, is_here)
        kinds |= {f"{python}-{system}-{machine}" for python in pythons for system in systems for machine in machines}
    return kinds


def _pythons_of(cell: Cell, root: Path, is_here: bool) -> list[str]:
    """Returns the Pythons that the cell names, or all if its image or its commands decide."""
    settings, workload = cell.job.settings, cell.job.workload
    scripts = [Role(1, script) for script in (settings.setup, *workload.side_scripts()) if script]
    commands = [CommandText(role, {}, root) for role in scripts]
    commands += [CommandText(role, {}, root / settings.working_directory) for role in workload.agent_roles()]
    if "PATH" in settings.env or any(each.may_change_python for each in commands):
        return list(PYTHONS)
    named = settings.python or ""
    if not named and is_here:
        return [] if os.path.realpath(python_of(os.environ)) == os.path.realpath(sys.executable) else list(PYTHONS)
    if not named and not cell.rehearsed and settings.checks.get("versions") != "off":
        claims = wanted_versions(cell.matrix, settings.packages, comparable=True)
        named = next((each["specifier"] for each in claims if each["package"] == "python"), "")
    if not (version := re.fullmatch(r"(?:==)?3\.(\d+)(?:\.[\d*]+)?(t?)", named)):
        return list(PYTHONS)
    # An image's Python may be free-threaded without the matrix's saying so.
    endings = [version[2]] if settings.python else ["", "t"]
    return [each for each in PYTHONS if each in [f"cp3{version[1]}{ending}" for ending in endings]]


def get_tracers(kinds: Collection[str]) -> Tracers:
    """Returns this Python's own tracer, and as many of these kinds as can be had within seconds."""
    spec = find_spec("coverage")
    assert spec and spec.origin
    tracers = Tracers(_installed_version(Path(spec.origin).parent))
    if (own := PathFinder.find_spec("coverage.tracer", spec.submodule_search_locations)) and own.origin:
        tracers.files[f"{own_kind()}.so"] = Path(own.origin)
        kinds = {*kinds} - {own_kind()}
    if not kinds:
        return tracers
    cache = _Cache(tracers.version)
    why_missing = cache.fill(kinds) if cache.lacks(kinds) else ""
    tracers.files.update({cache.path(kind).name: cache.path(kind) for kind in sorted({*kinds} - cache.lacks(kinds))})
    return replace(tracers, why_missing=why_missing)


def _installed_version(package: Path) -> str:
    """Returns coverage's version without importing it, which takes a tenth of a second."""
    numbers = re.search(r"^version_info = \((\d+), (\d+), (\d+)", (package / "version.py").read_text(), re.MULTILINE)
    assert numbers
    return ".".join(numbers.groups())


def locked_hashes(version: str) -> set[str]:
    """Returns the SHA-256 of each file of that version of coverage, if it is the one that muster has locked."""
    package = Path(muster.__file__).parent
    home = package / "bundle" if (package / "bundle").is_dir() else package.parents[1]
    with contextlib.suppress(OSError):
        lock = (home / "locks" / "base.txt").read_text()
        if entry := re.search(rf"^coverage=={re.escape(version)} .*(\n +--hash=.*)+", lock, re.MULTILINE):
            return set(re.findall(r"sha256:(\w+)", entry[0]))
    return set()


class _Cache:
    """The folder with the tracers of one version of coverage."""

    def __init__(self, version: str) -> None:
        self._version = version
        usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "muster")
        self._folder = Path(os.environ.get("MUSTER_CACHE_DIR") or usual).absolute() / "tracers" / version
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        if not self._folder.is_dir():
            self._folder = private_folder() / "tracers" / version

    def path(self, kind: str) -> Path:
        return self._folder / f"{kind}.so{PACKED}"

    def lacks(self, kinds: Iterable[str]) -> set[str]:
        return {kind for kind in kinds if not os.path.isfile(self.path(kind))}

    def fill(self, kinds: Collection[str]) -> str:
        """Fetches those that it lacks. Returns why some are still missing, or nothing."""
        sources, began = PackageSources.configured(), time.monotonic()
        failure = self._folder / f"failed-{digest(repr(sources))}"
        with contextlib.suppress(OSError):
            if 0 <= time.time() - failure.stat().st_mtime < _SECONDS_TO_REMEMBER:
                return failure.read_text(encoding="utf-8")
        fetching = in_background(lambda: list(self._fetch(kinds, sources)))
        if not wait([fetching], _SECONDS_TO_FETCH).done:
            why = f"the download took more than {_SECONDS_TO_FETCH} s"
        else:
            why = ", and ".join(dict.fromkeys(fetching.result())) or "pip or uv is set to use no index"
        if not self.lacks(kinds):
            return ""
        if time.monotonic() - began > _SLOW_FAILURE:
            with contextlib.suppress(OSError):
                write_atomically(failure, why)
        return why

    def _fetch(self, kinds: Collection[str], sources: PackageSources) -> Iterator[str]:
        """Tries each place in turn until nothing is missing, and yields what went wrong."""
        if not (hashes := locked_hashes(self._version)):
            yield f"muster has no hashes for coverage {self._version}"
            return
        downloader = Downloader(sources)

        def take(wheels: list[tuple[str, str]]) -> list[str]:
            try:
                for kind, address in wheels:
                    wheel = downloader.read(address)
                    if hashlib.sha256(wheel).hexdigest() not in hashes:
                        return [f"a wheel from {shown(address)} does not have the hash that muster has locked"]
                    self._store(kind, wheel)
            except Unavailable as error:
                return [str(error)]
            except OSError as error:
                return [f"{self._folder} cannot be written to: {error.strerror}"]
            return []

        for place in sources.places("coverage"):
            if not (lacking := self.lacks(kinds)):
                return
            try:
                listed = downloader.files(place, f"coverage-{self._version}-")
            except Unavailable as error:
                yield str(error)
                continue
            wheels = {kind: address for name, address in listed.items() if (kind := kind_of(name)) in lacking}
            if lacking - wheels.keys():
                yield f"{shown(place)} lacks wheels of coverage {self._version}"
            shares = [list(wheels.items())[first::_CONNECTIONS] for first in range(min(_CONNECTIONS, len(wheels)))]
            yield from (complaint for complaints in side_by_side(take, shares) for complaint in complaints)

    def _store(self, kind: str, wheel: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            (name,) = (each for each in archive.namelist() if re.fullmatch(r"coverage/tracer\..*\.so", each))
            packed = zlib.compress(archive.read(name))
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / f".{kind}.{os.getpid()}"
        draft.write_bytes(packed)
        draft.replace(self.path(kind))


def kind_of(wheel: str) -> str:
    """Returns the kind of Python that a wheel of coverage is compiled for, or nothing."""
    found = _WHEEL.fullmatch(wheel)
    return f"{found[2]}-{_SYSTEMS[found[3]]}-{found[4].replace('arm64', 'aarch64')}" if found else ""
