"""Packs what each node gets: the agent, its libraries and the checkout."""

from __future__ import annotations

import compileall
import gzip
import hashlib
import importlib.util
import os
import re
import stat
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from muster.agent.layout import Layout
from muster.core.errors import BadInput
from muster.model.backend import Payload
from muster.model.job import Checkout
from muster.model.plan import Cell
from muster.run.checkout import checkout_files

_LAYOUT = Layout(Path())
_LIBRARIES = ("coverage", "tomli")
# It spares a node with the same Python half a second.
_BYTE_CODE = f".{sys.implementation.cache_tag}.pyc"
# Each file costs every node time to unpack. These are the parts of `packaging` that compare no versions, and byte code
# that a node seldom or never imports.
_LEFT_OUT = re.compile(
    r"packaging/(licenses|_parser|_tokenizer|dependency_groups|direct_url|markers|metadata|pylock|ranges|requirements)"
    r"|(packaging|muster_agent/(containers|keeper|scripts))/__pycache__/"
)
_BLOCK = 1 << 20
# Below this size, or above this ratio, compressing takes longer than sending.
_COMPRESS_FROM = 4 << 20
_COMPRESS_RATIO = 0.6
_SAMPLES = 32


def pack(
    root: Path,
    checkout: Checkout | None,
    destination_folder: Path,
    *,
    exclude: Sequence[Path],
    extra: Sequence[Path] = (),
    results: Path | None = None,
    cells: Sequence[Cell] = (),
) -> Payload:
    """Packs a payload into `destination_folder`, or raises BadInput.

    `exclude` and `extra` are files or folders, absolute or relative to `root`. Given the `results` folder, it also
    packs what measures coverage in the Pythons of these `cells`, and takes the snapshot that this is reported from, at
    `snapshot_of` the payload.
    """
    destination_folder.mkdir(parents=True, exist_ok=True)
    files = dict(_runtime_files(_LIBRARIES if results else ()))
    found: dict[str, str] = {}
    with tempfile.TemporaryDirectory(dir=destination_folder) as scratch:
        if results:
            files |= _tracer_files(root, cells, Path(scratch))
        if checkout is not None:
            found = checkout_files(root, checkout, Path(scratch).resolve(), [*exclude, destination_folder], extra)
            files |= {f"{_LAYOUT.checkout}/{name}": path for name, path in found.items()}
        draft = Path(scratch) / "payload"
        compress = _worth_compressing(list(files.values()))
        with draft.open("wb") as stream:
            hashed = _Hashed(stream)
            if compress:
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=hashed, mtime=0) as zipped:
                    _write_tar(zipped, files)
            else:
                _write_tar(hashed, files)
        sha256 = hashed.hash.hexdigest()
        path = draft.replace(destination_folder / f"payload-{sha256[:12]}.tar{'.gz' if compress else ''}")
    if results:
        from muster.report.coverage.checkout import take_snapshot

        take_snapshot(root, results, found, snapshot_of(path))
    return Payload(path, path.stat().st_size, sha256)


def snapshot_of(payload: Path) -> Path:
    return payload.with_name(f"sources-of-{payload.name}.zip")


def _runtime_files(libraries: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the name in the payload, and the path here, of each file of the agent and of these libraries."""
    packages = {"muster.agent": _LAYOUT.agent, "packaging": _LAYOUT.runtime / "packaging"}
    packages |= {name: _LAYOUT.libraries / name for name in libraries}
    for package, target in packages.items():
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin, f"{package} is one of muster's requirements"
        folder = Path(spec.origin).parent
        if package != "packaging" and os.access(folder, os.W_OK):
            compileall.compile_dir(folder, quiet=2)
        for path in sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names):
            name = f"{target}{path.removeprefix(str(folder))}"
            if (path.endswith(_BYTE_CODE) or not path.endswith((".pyc", ".so", ".pyd"))) and not _LEFT_OUT.search(name):
                yield name, os.path.realpath(path) if os.path.islink(path) else path


def _tracer_files(root: Path, cells: Sequence[Cell], scratch: Path) -> dict[str, str]:
    """Returns the same for coverage's compiled tracers, and for the note on why some are missing."""
    from muster.agent.hooks.muster_tracer import TRACERS, WHY_MISSING
    from muster.run.tracers import get_tracers, kinds_for

    tracers = get_tracers(kinds_for(cells, root))
    files = dict(tracers.files)
    if tracers.why_missing:
        files[WHY_MISSING] = scratch / WHY_MISSING
        files[WHY_MISSING].write_text(tracers.why_missing, encoding="utf-8", errors="replace")
    return {str(_LAYOUT.libraries / TRACERS / name): os.path.realpath(path) for name, path in files.items()}


def _worth_compressing(paths: Sequence[str]) -> bool:
    """Returns whether compressing would save time, judging by samples taken at even steps through all the bytes."""
    sizes = [status.st_size if stat.S_ISREG(status.st_mode) else 0 for status in map(os.lstat, paths)]
    if sum(sizes) < _COMPRESS_FROM:
        return False
    step = sum(sizes) // _SAMPLES
    ratios = []
    offset = step // 2
    for path, size in zip(paths, sizes, strict=True):
        while offset < size:
            with _open(path) as stream:
                stream.seek(max(min(offset, size - 16384), 0))
                sample = stream.read(16384)
            ratios.append(len(zlib.compress(sample, 1)) / max(len(sample), 1))
            offset += step
        offset -= size
    return sum(ratios) / len(ratios) < _COMPRESS_RATIO


def _write_tar(stream: Any, files: Mapping[str, str]) -> None:
    with tarfile.TarFile(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT, copybufsize=_BLOCK) as archive:
        archive.addfile(_member(str(_LAYOUT.checkout), tarfile.DIRTYPE, 0o755))
        for name, path in files.items():
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                archive.addfile(_member(name, tarfile.DIRTYPE, 0o755))
            elif stat.S_ISLNK(status.st_mode):
                member = _member(name, tarfile.SYMTYPE, 0o777, status.st_mtime)
                member.linkname = os.readlink(path)
                archive.addfile(member)
            else:
                member = _member(name, tarfile.REGTYPE, 0o755 if status.st_mode & 0o100 else 0o644, status.st_mtime)
                member.size = status.st_size
                with _open(path) as content:
                    archive.addfile(member, content)


def _member(name: str, kind: bytes, mode: int, modified: float = 0) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.mode, member.mtime = kind, mode, max(int(modified), 0)
    return member


def _open(path: str) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise BadInput(f"{path} cannot be shipped to the nodes: {error.strerror}; fix that, or ignore it") from error


class _Hashed:
    """Hashes what is written, which saves reading the archive again."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.hash = hashlib.sha256()
        self.tell = stream.tell
        self.flush = stream.flush

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self._stream.write(data)
