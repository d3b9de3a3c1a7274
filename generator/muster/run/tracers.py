"""Gets coverage's compiled tracer for each Python that a job's nodes may have, so that they need no package index.

Python 3.14 and later also get a newer coverage than muster's own. All of it comes out of wheels whose hashes muster has
locked, and stays in this user's cache.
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
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import muster
from muster.agent.hooks.muster_tracer import PACKED, WHEEL, own_kind
from muster.agent.preparation import CommandText, python_of
from muster.agent.spec import Role
from muster.core.files import private_folder, write_atomically
from muster.core.ownership import digest
from muster.core.package_index import Downloader, PackageSources, Unavailable, shown
from muster.core.threads import in_background, side_by_side
from muster.model.plan import Cell
from muster.model.registry import known
from muster.plan.versions import wanted_versions

# What muster's own version of coverage has wheels for, and what the newer one is fetched for.
_OWN_PYTHONS = ("cp39", "cp310", "cp311", "cp312", "cp313", "cp313t", "cp314", "cp314t")
_NEWER_PYTHONS = ("cp314", "cp314t", "cp315", "cp315t")
PYTHONS = tuple(dict.fromkeys(_OWN_PYTHONS + _NEWER_PYTHONS))
_NEWER_FROM = 14
_NEWER_LOCK = Path(__file__).with_name("newer_coverage.txt")
_MACHINES, _LINUXES = ("x86_64", "aarch64"), ("glibc", "musl")
_SYSTEMS = {"manylinux": "glibc", "musllinux": "musl", "macosx": "macos"}
_WHEEL = re.compile(rf"coverage-([^-]+)-cp\d+-(cp\d+t?)-({'|'.join(_SYSTEMS)})[\w.]*_(x86_64|aarch64|arm64)\.whl")
_SECONDS_TO_FETCH = 15
_CONNECTIONS = 8
# A failure that took this long is not waited for again during the next ten minutes.
_SLOW_FAILURE, _SECONDS_TO_REMEMBER = 1.5, 600


@dataclass(frozen=True)
class Tracers:
    """Tracers and the newer coverage, by their names in the payload, and why any that is wanted is missing."""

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
    pythons = [f"cp3{version[1]}{ending}" for ending in endings]
    return [each for each in pythons if each in PYTHONS or _takes_newer(each)]


def _takes_newer(kind: str) -> bool:
    minor = re.match(r"cp3(\d+)", kind)
    return bool(minor and int(minor[1]) >= _NEWER_FROM)


def versions() -> tuple[str, str]:
    """Returns the version of muster's own coverage, and that of the newer one."""
    newer = re.search(r"^coverage==(\S+)", _NEWER_LOCK.read_text(), re.MULTILINE)
    assert newer
    return _installed_version(_own_package()), newer[1]


def wanted_for(kinds: Iterable[str], has_newer: bool) -> set[str]:
    """Returns the names of the files that these kinds need. Without the newer coverage, muster's own stands in."""
    (own, newer), names = versions(), set()
    for kind in kinds:
        if _takes_newer(kind):
            names.add(f"{newer}/{WHEEL}")
        version, pythons = (newer, _NEWER_PYTHONS) if _takes_newer(kind) and has_newer else (own, _OWN_PYTHONS)
        if kind.partition("-")[0] in pythons:
            names.add(f"{version}/{kind}.so{PACKED}")
    return names


def get_tracers(kinds: Collection[str]) -> Tracers:
    """Returns this Python's own tracer, and as much for these kinds as can be had within seconds."""
    files = {}
    if (own := PathFinder.find_spec("coverage.tracer", [str(_own_package())])) and own.origin:
        files[f"{versions()[0]}/{own_kind()}.so"] = Path(own.origin)
        if not _takes_newer(own_kind()):
            kinds = {*kinds} - {own_kind()}
    if not kinds:
        return Tracers(files)
    cache = _Cache(kinds)
    why_missing = cache.fill() if cache.lacks() else ""
    return Tracers(files | cache.files(), why_missing)


def _own_package() -> Path:
    spec = find_spec("coverage")
    assert spec and spec.origin
    return Path(spec.origin).parent


def _installed_version(package: Path) -> str:
    """Returns coverage's version without importing it, which takes a tenth of a second."""
    numbers = re.search(r"^version_info = \((\d+), (\d+), (\d+)", (package / "version.py").read_text(), re.MULTILINE)
    assert numbers
    return ".".join(numbers.groups())


def _locked_hashes(version: str) -> set[str]:
    """Returns the SHA-256 of each file of that version of coverage, if it is one that muster has locked."""
    package = Path(muster.__file__).parent
    home = package / "bundle" if (package / "bundle").is_dir() else package.parents[1]
    for lock in (home / "locks" / "base.txt", _NEWER_LOCK):
        with contextlib.suppress(OSError):
            if entry := re.search(rf"^coverage=={re.escape(version)} .*(\n +--hash=.*)+", lock.read_text(), re.M):
                return set(re.findall(r"sha256:(\w+)", entry[0]))
    return set()


class _Cache:
    """The folder that keeps what these kinds of Python need, under the names that it has in the payload."""

    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds, self._versions = kinds, versions()
        self._newer = f"{self._versions[1]}/{WHEEL}"
        usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "muster")
        self._folder = Path(os.environ.get("MUSTER_CACHE_DIR") or usual).absolute() / "tracers"
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
        if not self._folder.is_dir():
            self._folder = private_folder() / "tracers"

    def files(self) -> dict[str, Path]:
        return {name: self._folder / name for name in sorted(self._wanted()) if self._has(name)}

    def lacks(self) -> set[str]:
        return {name for name in self._wanted() if not self._has(name)}

    def _wanted(self) -> set[str]:
        return wanted_for(self._kinds, self._has(self._newer))

    def _has(self, name: str) -> bool:
        return os.path.isfile(self._folder / name)

    def fill(self) -> str:
        """Fetches what it lacks. Returns why some is still missing, or nothing."""
        try:
            return self._fill()
        except Exception as error:  # no job needs these. The error's text is left out, since it may quote a password
            return f"fetching failed with {type(error).__name__}"

    def _fill(self) -> str:
        sources, began = PackageSources.configured(), time.monotonic()
        failure = self._folder / f"failed-{digest(repr((sources, self._versions)))}"
        with contextlib.suppress(OSError):
            if 0 <= time.time() - failure.stat().st_mtime < _SECONDS_TO_REMEMBER:
                return failure.read_text(encoding="utf-8")
        fetching = in_background(lambda: list(self._fetch(sources)))
        if not wait([fetching], _SECONDS_TO_FETCH).done:
            why = f"the download took more than {_SECONDS_TO_FETCH} s"
        else:
            why = ", and ".join(dict.fromkeys(fetching.result())) or "pip or uv is set to use no index"
        if not self.lacks():
            return ""
        if time.monotonic() - began > _SLOW_FAILURE:
            with contextlib.suppress(OSError):
                write_atomically(failure, why)
        return why

    def _fetch(self, sources: PackageSources) -> Iterator[str]:
        """Tries each place in turn until nothing is missing, and yields what went wrong."""
        downloader = Downloader(sources)
        for place in sources.places("coverage"):
            if not self.lacks():
                return
            try:
                listed = downloader.files(place, *(f"coverage-{version}-" for version in self._versions))
            except Unavailable as error:
                yield str(error)
                continue
            addresses = {name_for(wheel): address for wheel, address in listed.items()}
            # This comes first, since it decides which tracers are wanted.
            if self._newer in self.lacks() and self._newer in addresses:
                yield from self._take(downloader, [(self._newer, addresses[self._newer])])
            lacking = self.lacks()
            for name in sorted(lacking - addresses.keys()):
                yield f"{shown(place)} lacks wheels of coverage {name.partition('/')[0]}"
            wheels = [(name, addresses[name]) for name in sorted(lacking & addresses.keys() - {self._newer})]
            shares = [wheels[first::_CONNECTIONS] for first in range(min(_CONNECTIONS, len(wheels)))]
            for complaints in side_by_side(lambda share: self._take(downloader, share), shares):
                yield from complaints

    def _take(self, downloader: Downloader, wheels: list[tuple[str, str]]) -> list[str]:
        """Keeps the file of each name from the wheel at its address. Returns what went wrong."""
        try:
            for name, address in wheels:
                if not (hashes := _locked_hashes(version := name.partition("/")[0])):
                    return [f"muster has no hashes for coverage {version}"]
                wheel = downloader.read(address)
                if hashlib.sha256(wheel).hexdigest() not in hashes:
                    return [f"a wheel from {shown(address)} does not have the hash that muster has locked"]
                self._store(name, wheel)
        except Unavailable as error:
            return [str(error)]
        except (zipfile.BadZipFile, KeyError, ValueError):  # such as the source archive, whose hash is locked too
            return [f"a wheel from {shown(address)} is not what its name says"]
        except OSError as error:
            return [f"{self._folder} cannot be written to: {error.strerror}"]
        return []

    def _store(self, name: str, wheel: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            if name == self._newer:
                archive.getinfo(f"coverage-{self._versions[1]}.dist-info/WHEEL")
                content = wheel
            else:
                (tracer,) = (each for each in archive.namelist() if re.fullmatch(r"coverage/tracer\..*\.so", each))
                content = zlib.compress(archive.read(tracer))
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)


def name_for(wheel: str) -> str:
    """Returns the name of the file that muster takes from a wheel of coverage, or nothing."""
    if pure := re.fullmatch(r"coverage-([^-]+)-py3-none-any\.whl", wheel):
        return f"{pure[1]}/{WHEEL}"
    if not (found := _WHEEL.fullmatch(wheel)):
        return ""
    return f"{found[1]}/{found[2]}-{_SYSTEMS[found[3]]}-{found[4].replace('arm64', 'aarch64')}.so{PACKED}"
