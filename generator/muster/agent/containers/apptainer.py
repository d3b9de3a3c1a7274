"""Drives apptainer, also under its earlier name singularity."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..events import Event, Waiting
from ..reasons import Reason
from .engine import Container, EngineError, Mount
from .gpus import AMD, NVIDIA
from .logins import Auths, login_for, split_registry
from .unconfined import UnconfinedEngine, is_path

PROGRAMS = ("apptainer", "singularity")
_GPU_OPTIONS = {NVIDIA: "--nv", AMD: "--rocm"}


class Apptainer(UnconfinedEngine):
    """The Engine for apptainer. It unpacks a registry's image into a folder, which is quick and needs no FUSE."""

    name = "apptainer"

    def __init__(self, store: Path, temp: Path) -> None:
        super().__init__(store, temp)
        if not (program := next(filter(shutil.which, PROGRAMS), None)):
            raise EngineError("neither apptainer nor singularity is on PATH")
        self._program = program

    def fetch(self, image: str, auths: Auths, private: Path, tell: Callable[[Event], None]) -> str:
        if is_path(image) and (os.path.isdir(self._existing(image)) or os.access("/dev/fuse", os.R_OK | os.W_OK)):
            return image

        def unpack(target: Path) -> None:
            tell(Waiting(f"{'unpacking' if is_path(image) else 'pulling'} {image}", Reason.IMAGE_PULL))
            with tempfile.TemporaryDirectory(prefix="pull-", dir=private) as folder:
                settings = _unless_set({"CACHEDIR": folder, "TMPDIR": folder}) | self._settings()
                if login := login_for(split_registry(image.removeprefix("docker://"))[0], auths):
                    settings |= _under_both_names({"DOCKER_USERNAME": login[0], "DOCKER_PASSWORD": login[1]})
                # Without --fix-perms, an image's files can be closed even to the user who has to remove them.
                command = [self._program, "build", "--sandbox", "--fix-perms", str(target), _source(image)]
                try:
                    self._pull(image, command, {**os.environ, **settings, "XDG_DATA_HOME": folder})
                finally:
                    # To unpack a SIF file it starts itself without the variables, and so makes an empty one.
                    for each in _folders_in_home():
                        with contextlib.suppress(OSError):
                            each.rmdir()

        return self._converted(image, unpack)

    def _settings(self) -> dict[str, str]:
        """Returns the variables that keep it from making its folder in the user's home, unless that has settings."""
        has_own = any(any(each.glob("*")) for each in _folders_in_home())
        return {} if has_own else _unless_set({"CONFIGDIR": str(self._store / "settings")})

    def _engine_command(self, container: Container, mounts: Sequence[Mount], terminal: bool) -> list[str]:
        return [
            *("env", *(f"{name}={value}" for name, value in self._settings().items())),
            # Not --contain, which would also hide the devices of a fast network.
            *(self._program, "exec", "--cleanenv", "--no-mount=home,cwd,tmp,hostfs", "--pwd=/"),
            *sorted({_GPU_OPTIONS[gpu.vendor] for gpu in container.gpus}),
            *(f"--bind={self._mount_text(each)}" for each in (*mounts, Mount(str(self._temp), "/var/tmp"))),
            *container.arguments,
            *("--", container.image),
        ]


def _folders_in_home() -> list[Path]:
    return [Path.home() / f".{each}" for each in PROGRAMS]


def _source(image: str) -> str:
    if is_path(image) or "://" in image:
        return image
    name, at, digest = image.partition("@")
    folder, slash, last = name.rpartition("/")
    # Some releases refuse a name that has both a tag and a digest.
    return f"docker://{folder}{slash}{last.partition(':')[0] if at else last}{at}{digest}"


def _under_both_names(settings: Mapping[str, str]) -> dict[str, str]:
    return {f"{each.upper()}_{name}": value for name, value in settings.items() for each in PROGRAMS}


def _unless_set(settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for those of these settings that the site and the user have left open."""
    return _under_both_names(
        {name: value for name, value in settings.items() if not _under_both_names({name: ""}).keys() & os.environ}
    )
