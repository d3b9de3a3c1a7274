"""Gathers a node's output files and diagnostics, within the size limits."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from .spec import MAX_FILE_BYTES, MAX_FILES, Layout


def gather_outputs(layout: Layout, workdir: Path, patterns: Sequence[str]) -> list[str]:
    """Returns what had to be left out."""
    held = [path for path in _files_under(layout.out) if layout.out / "logs" not in path.parents]
    room, slots = MAX_FILE_BYTES - sum(path.stat().st_size for path in held), MAX_FILES - len(held)
    left_out: list[str] = []
    for name, source in dict(_wanted(layout, workdir, patterns)).items():
        target = layout.out / "outputs" / name
        try:
            size = source.stat().st_size
            if size > room or slots <= 0:
                raise OSError(f"a node may return {MAX_FILES} files and {MAX_FILE_BYTES >> 20} MiB")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
            room, slots = room - size, slots - 1
        except OSError as error:
            left_out.append(f"output {name} was left out: {error}")
    return left_out[:10] + ([f"and {len(left_out) - 10} more outputs were left out"] if left_out[10:] else [])


def record_gpus(layout: Layout) -> None:
    if shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(["nvidia-smi"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=5)
            (layout.out / "diagnostics" / "nvidia-smi.txt").write_bytes(done.stdout)


def _wanted(layout: Layout, workdir: Path, patterns: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    for pattern in patterns:
        for match in sorted(glob.glob(os.path.join(glob.escape(str(workdir)), pattern), recursive=True)):
            for path in _files_under(Path(os.path.normpath(match))):
                yield path.relative_to(workdir if workdir in path.parents else path.anchor), path
    for path in _files_under(layout.output):
        yield path.relative_to(layout.output), path


def _files_under(top: Path) -> list[Path]:
    paths = [Path(folder, name) for folder, _, names in os.walk(top) for name in sorted(names)] or [top]
    return [path for path in paths if path.is_file()]
