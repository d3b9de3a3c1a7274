"""Drives pyxis, the plugin that gives srun its `--container-*` options, and enroot, on which it is built.

It follows their documentation (github.com/NVIDIA/pyxis and github.com/NVIDIA/enroot), and has never met either.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..events import Event, Waiting
from ..reasons import Reason
from .arguments import options_in
from .engine import Container, EngineError, Mount, call
from .gpus import NVIDIA
from .logins import DOCKER_HUB, Auths, login_for, split_registry
from .unconfined import UnconfinedEngine, is_path

# Of this process's variables: those that enroot reads, and those that only srun needs.
_FOR_ENROOT = re.compile("(HOME|USER|LOGNAME|TERM)$|XDG_|ENROOT_|MELLANOX_")
_FOR_SRUN = ("PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER")


class Pyxis(UnconfinedEngine):
    """The Engine for pyxis. A container is a further step of the Slurm job that this process is in.

    It has no name, so pyxis removes it with its step. srun could import the image too, but would do so again for
    each job, and would need the login for as long as the job lasts.
    """

    name = "pyxis"

    def __init__(self, store: Path, temp: Path) -> None:
        super().__init__(store, temp)
        # For a PyTorch image, pyxis and enroot's hook describe the step's one task as the world.
        of_hooks = ["(LOCAL_)?RANK", "WORLD_SIZE", "MASTER_(ADDR|PORT)"]
        in_home = [re.escape(name) for name in os.environ if name.startswith("XDG_")]
        self._unwanted += f"|ENROOT_|PYXIS_|({'|'.join(of_hooks + in_home)})$"
        if not shutil.which("srun") or "--container-image" not in call("srun", "--help").stdout:
            raise EngineError("srun has no `--container-image`, so pyxis is not installed")

    def fetch(self, image: str, auths: Auths, private: Path, tell: Callable[[Event], None]) -> str:
        if is_path(image):
            return self._existing(image)

        def import_to(target: Path) -> None:
            if not shutil.which("enroot"):
                raise EngineError(f"enroot is not on PATH, and has to import {image} for pyxis")
            tell(Waiting(f"pulling {image}", Reason.IMAGE_PULL))
            uri = enroot_uri(image)
            self._temp.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="pull-", dir=private) as folder:
                env = {f"ENROOT_{each}_PATH": folder for each in ("CACHE", "DATA", "RUNTIME")}
                # It lays the layers over each other there, which a network's file system cannot do.
                env |= {"TMPDIR": str(self._temp), **os.environ}
                registry = uri.removeprefix("docker://").partition("#")[0]
                if login := login_for(registry, auths):
                    # enroot has a shell expand a password that begins with a dollar sign.
                    password = "$MUSTER_PASSWORD" if login[1].startswith("$") else login[1]
                    line = f"machine {registry.partition(':')[0]} login {login[0]} password {password}\n"
                    Path(folder, ".credentials").write_text(line)
                    env |= {"ENROOT_CONFIG_PATH": folder, "ENROOT_CACHE_PATH": folder, "MUSTER_PASSWORD": login[1]}
                self._pull(image, ["enroot", "import", "--output", str(target), "--", uri], env)

        return self._converted(image, import_to)

    def _engine_command(self, container: Container, mounts: Sequence[Mount], terminal: bool) -> list[str]:
        given = options_in(container.arguments)
        names = {name for name, _ in given}
        passed = {name: value for name, value in os.environ.items() if _FOR_ENROOT.match(name)}
        # They make enroot's hook bring the driver. Slurm keeps the job to its own GPUs, as it does outside.
        has_gpus = any(gpu.vendor == NVIDIA for gpu in container.gpus)
        passed["NVIDIA_VISIBLE_DEVICES"] = "all" if has_gpus else "void"
        passed |= {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} if has_gpus else {}
        env = {name: os.environ[name] for name in _FOR_SRUN if name in os.environ} | passed
        more_mounts = [value for name, value in given if name == "container-mounts"]
        return [
            *("env", "-i", *(f"{name}={value}" for name, value in env.items())),
            *("srun", f"--jobid={os.environ['SLURM_JOB_ID']}", f"--nodelist={os.environ['SLURMD_NODENAME']}"),
            *("--nodes=1", "--ntasks=1", "--job-name=muster-container", "--overlap", "--mpi=none", "--chdir=/"),
            *("--quiet", "--pty" if terminal else "--unbuffered", f"--export={','.join(passed)}"),
            f"--container-image={container.image}",
            f"--container-mounts={','.join([*map(self._mount_text, mounts), *more_mounts])}",
            *("--container-workdir=/", "--no-container-entrypoint"),
            *([] if "container-mount-home" in names else ["--no-container-mount-home"]),
            # What `setup` installs then lies in the node's folder, where the container of `job shell` finds it too.
            *([] if "container-writable" in names else ["--container-readonly"]),
            *(f"--{name}={value}" if value else f"--{name}" for name, value in given if name != "container-mounts"),
        ]


def enroot_uri(image: str) -> str:
    """Returns an image's name as docker://REGISTRY#IMAGE:TAG. A digest takes the tag's place."""
    image = image.removeprefix("docker://")
    if "://" in image:
        return image
    if "#" not in image:
        registry, rest = split_registry(image)
        if registry in DOCKER_HUB:
            registry, rest = "registry-1.docker.io", rest if "/" in rest else f"library/{rest}"
        name, at, digest = rest.partition("@")
        image = f"{registry}#{name.partition(':')[0]}:{digest}" if at else f"{registry}#{name}"
    return f"docker://{image}"
