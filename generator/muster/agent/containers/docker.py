"""Drives Docker and podman, whose command lines differ in only a few options."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import re
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..boot import ROOT, agent_arguments, container_command
from ..events import Event, ImageFound, Notice, Waiting
from ..reasons import Reason
from ..threads import wait_until
from .arguments import asks_for_gpus, options_in, refusals_on_this_machine
from .engine import DAEMON_IS_AWAY, Container, EngineError, Labelled, Mount, call, cause_in
from .gpus import NVIDIA, Gpu, amd_devices, groups_of, visible_gpus
from .logins import Auths, split_registry, store_for_docker, store_for_podman

NAMES = ("docker", "podman")
_NETWORK_TRIES = 10
_JOB_LABEL = "muster-job"
# It lists the `device` of each of a container's GPUs. With its dot, it is none of the tags.
_GPUS_LABEL = "muster.gpus"


class Docker:
    """The ManagingEngine for Docker. If it is `rootless`, root in a container is the user outside."""

    name = "docker"
    _store_logins = staticmethod(store_for_docker)
    _kill_at_once: tuple[str, ...] = ()

    def __init__(self, program: str | None = None, *, rootless: bool = False, remaps_users: bool = False) -> None:
        self.program, self.rootless, self.remaps_users = program or self.name, rootless, remaps_users

    # Images.

    def fetch(self, image: str, auths: Auths, private: Path, tell: Callable[[Event], None]) -> str:
        digest = self._digest(image)
        # As on Kubernetes, only `latest` is expected to move.
        if digest and re.search(r"@|:(?!latest$)[^/]*$", image):
            tell(ImageFound(digest))
            return image
        tell(Waiting(f"pulling {image}", Reason.IMAGE_PULL))
        with tempfile.TemporaryDirectory(prefix="login-", dir=private) as folder:
            env = {**os.environ, **(self._store_logins(auths, Path(folder)) if auths else {})}
            command = [self.program, "pull", "--quiet", "--", self._in_full(image)]
            done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if not done.returncode:
            tell(ImageFound(self._digest(self._in_full(image)) or image))
            return self._in_full(image)
        why = "".join(done.stderr.strip().splitlines()[-1:])
        if not digest:
            raise EngineError(f"{self.name} cannot pull {image}: {why}", Reason.IMAGE_PULL)
        tell(Notice(f"{image} could not be pulled, so the job ran in this machine's copy of it"))
        tell(ImageFound(digest))
        return image

    def _digest(self, image: str) -> str:
        """Returns NAME@DIGEST, or the id of an image that no registry has, or nothing if the image is not here."""
        done = self._call("image", "inspect", "--format={{.Id}}{{range .RepoDigests}} {{.}}{{end}}", "--", image)
        if done.returncode:
            return ""
        own_id, *digests = done.stdout.split()
        name = re.sub(r"(:[^/@]*)?(@.*)?$", "", image)
        of_this_name = [each for each in digests if split_registry(each.partition("@")[0]) == split_registry(name)]
        return [*of_this_name, *digests, own_id][0]

    def _in_full(self, image: str) -> str:
        return image

    # Containers.

    def refusals(self, arguments: Sequence[str]) -> Iterator[str]:
        """Yields a sentence for each of these `container-args` that cannot work here. It starts no container."""
        yield from refusals_on_this_machine(arguments)
        # It reads all options before it gives help.
        if arguments and (done := self._call("run", "--help", *arguments)).returncode:
            yield f"{self.name} says: {cause_in(done.stderr)}"

    def run_command(self, container: Container) -> list[str]:
        given = {name for name, _ in options_in(container.arguments)}
        mounts = [Mount(container.folder, ROOT), *container.mounts]
        env = dict(container.env)
        if not any(gpu.vendor == NVIDIA for gpu in container.gpus) and not asks_for_gpus(container.arguments):
            # CUDA's images ask for all GPUs, and get them where NVIDIA's runtime is the default one.
            env["NVIDIA_VISIBLE_DEVICES"] = "void"
        shell, *script = container_command(agent_arguments("run"))
        return [
            *(self.program, "run", "--rm", f"--name={container.name}", *_label_options(container.labels)),
            f"--label={_GPUS_LABEL}={','.join(gpu.device for gpu in container.gpus)}",
            *_network_options(container),
            *([] if given & {"user", "userns"} else [f"--user={self._own_user()}"]),
            # It is only a limit. The engines' own, 64 MB, is too little for NCCL and for a DataLoader.
            *([] if given & {"shm-size", "ipc"} else [f"--shm-size={_memory() >> 20}m"]),
            # MPI's ranks copy from each other's memory, which the engines' filter of system calls may allow only so.
            "--cap-add=SYS_PTRACE",
            *self._gpu_options(container.gpus),
            *self._isolation_options(given),
            *map(_mount_option, mounts),
            f"--workdir={ROOT}",  # the image's own may be closed to this user
            *(f"--env={name}={value}" for name, value in env.items()),
            *container.arguments,
            *("--pull=never", f"--entrypoint={shell}", "--", container.image, *script),
        ]

    def gpus(self) -> list[Gpu]:
        return visible_gpus(os.environ)

    def _own_user(self) -> str:
        """Returns the user in a container whose files belong to this user outside it."""
        return "0:0" if self.rootless else f"{os.getuid()}:{os.getgid()}"

    def _gpu_options(self, gpus: Sequence[Gpu]) -> list[str]:
        nvidia = ",".join(gpu.uuid for gpu in gpus if gpu.vendor == NVIDIA)
        # The value is read as CSV, so the quotes are part of it.
        return [f'--gpus="device={nvidia}"'] if nvidia else self._amd_options(amd_devices(gpus))

    def _amd_options(self, devices: list[str]) -> list[str]:
        return [*(f"--device={each}" for each in devices), *(f"--group-add={each}" for each in groups_of(devices))]

    def _isolation_options(self, given: set[str]) -> list[str]:
        # SELinux would keep the container from the node's folder, and from the GPUs.
        own_users = self.remaps_users and "userns" not in given
        return ["--security-opt=label=disable", *(["--userns=host"] if own_users else [])]

    def exec_command(self, name: str, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        return [self.program, "exec", "--interactive", *(["--tty"] if terminal else []), name, *command]

    def enter_command(self, container: Container, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        return self.exec_command(container.name, command, terminal=terminal)

    def is_running(self, name: str) -> bool:
        return name in self._ask("ps", "--format={{.Names}}", f"--filter=name={name}").split()

    def containers(self, labels: Mapping[str, str]) -> list[Labelled]:
        return _having(labels, self._own_containers("--all", *_label_filters(labels)))

    def gpus_in_use(self) -> list[str]:
        """Returns a `device` for each GPU of each running container of muster's, whoever has started it."""
        running = self._own_containers(f"--filter=label={_GPUS_LABEL}")
        return [device for each in running for device in each.labels[_GPUS_LABEL].split(",") if device]

    def _own_containers(self, *options: str) -> list[Labelled]:
        found = self._inspect("container", self._ask("ps", "--quiet", *options).split())
        listed = (Labelled(each["Name"].lstrip("/"), each["Config"]["Labels"] or {}) for each in found)
        return list(filter(_is_named_by_muster, listed))

    def remove_containers(self, labels: Mapping[str, str]) -> None:
        self._remove(["rm", "--force", "--volumes", *self._kill_at_once], lambda: self.containers(labels))

    def empty_folder(self, folder: Path, image: str, labels: Mapping[str, str]) -> None:
        options = ["--rm", "--pull=never", "--network=none", "--user=0:0", _mount_option(Mount(str(folder), ROOT))]
        options += [*_label_options(labels), *self._isolation_options(set()), "--entrypoint=sh"]
        options.append(f"--name={labels[_JOB_LABEL]}-emptying-{secrets.token_hex(4)}")
        try:
            self._ask("run", *options, "--", image, "-c", f"rm -rf {ROOT}/* {ROOT}/.[!.]*")
        except EngineError as error:
            remover = "podman unshare" if self.rootless and self.name == "podman" else "sudo"
            what = f"{folder} holds another user's files, and a container of {image} could not remove them"
            fix = f"Pull that image again, or run: {remover} rm -rf {shlex.quote(str(folder))}"
            raise EngineError(f"{what} ({error}). {fix}", error.reason) from error

    # Networks.

    def create_network(self, name: str, labels: Mapping[str, str]) -> Iterator[str]:
        """Makes a network on which containers can be given their addresses, and returns those that are free."""
        create = ["network", "create", *_label_options(labels)]
        # Docker hands out chosen addresses only on a subnet that was named. It still knows best which one is free.
        for _ in range(_NETWORK_TRIES):
            self._ask(*create, name)
            subnet = self._subnet_of(name)
            self._ask("network", "rm", name)
            if not (done := self._call(*create, f"--subnet={subnet}", name)).returncode:
                return _free_addresses(subnet)
        raise self._refusal(done)

    def _subnet_of(self, network: str) -> str:
        if found := re.search(r'"[Ss]ubnet": *"([\d.]+/\d+)"', self._ask("network", "inspect", network)):
            return found[1]
        raise EngineError(f"{self.name} has given network {network} no IPv4 subnet")

    def networks(self, labels: Mapping[str, str]) -> list[Labelled]:
        names = self._ask("network", "ls", "--format={{.Name}}", *_label_filters(labels)).split()
        found = [{key.lower(): value for key, value in each.items()} for each in self._inspect("network", names)]
        return _having(labels, [Labelled(each["name"], each.get("labels") or {}) for each in found])

    def remove_networks(self, labels: Mapping[str, str]) -> None:
        self._remove(["network", "rm"], lambda: self.networks(labels), self._refuse_for_guests)

    def _refuse_for_guests(self, network: str) -> None:
        """Raises EngineError if containers other than the job's are on its network."""
        joined = self._ask("ps", "--all", "--format={{.Names}}", f"--filter=network={network}").split()
        if guests := [each for each in joined if not _is_named_by_muster(Labelled(each, {_JOB_LABEL: network}))]:
            what = f"network {network} is still used by {', '.join(guests)}, which muster did not start"
            raise EngineError(f"{what}. Remove that, or run: {self.program} network disconnect {network} {guests[0]}")

    # Talking to the engine.

    def _remove(
        self, command: list[str], listing: Callable[[], list[Labelled]], explain: Callable[[str], None] | None = None
    ) -> None:
        """Removes all that is listed. A refusal does not count if it is gone anyway, as by a container's `--rm`.

        After a refusal, `explain` gets each name that is left, and may raise a better error.
        """
        if not (names := [each.name for each in listing()]):
            return
        done = self._call(*command, *names)
        if done.returncode and explain:
            for each in listing():
                explain(each.name)
        if done.returncode and not wait_until(lambda: not listing(), 5, interval=0.1):
            raise self._refusal(done)

    def _inspect(self, kind: str, names: list[str]) -> list[dict[str, Any]]:
        """Describes those of these things that are still there."""
        if not names:
            return []
        done = self._call(kind, "inspect", *names)
        try:
            return list(json.loads(done.stdout) or ())
        except ValueError:
            raise self._refusal(done) from None

    def _ask(self, *arguments: str) -> str:
        if (done := self._call(*arguments)).returncode:
            raise self._refusal(done)
        return done.stdout

    def _call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return call(self.program, *arguments)

    def _refusal(self, done: subprocess.CompletedProcess[str]) -> EngineError:
        words = " ".join(word for word in done.args[:3] if not word.startswith("-"))
        reason = Reason.UNREACHABLE if DAEMON_IS_AWAY.search(done.stderr) else Reason.PROVIDER
        return EngineError(f"`{words}` failed: {_complaint(done)}", reason)


class Podman(Docker):
    """The ManagingEngine for podman, also where it goes by the name `docker`."""

    name = "podman"
    _store_logins = staticmethod(store_for_podman)
    _kill_at_once = ("--time=0",)

    def _in_full(self, image: str) -> str:
        """Puts Docker Hub before a name without a registry, where podman would ask which one is meant, or refuse."""
        return "/".join(split_registry(image))

    def _gpu_options(self, gpus: Sequence[Gpu]) -> list[str]:
        nvidia = [f"--device=nvidia.com/gpu={gpu.device}" for gpu in gpus if gpu.vendor == NVIDIA]
        return nvidia or self._amd_options(amd_devices(gpus))

    def _amd_options(self, devices: list[str]) -> list[str]:
        if devices and self.rootless:  # the machine's groups have no number in there
            return [*(f"--device={each}" for each in devices), "--group-add=keep-groups"]
        return super()._amd_options(devices)

    def _isolation_options(self, given: set[str]) -> list[str]:
        # Unlike Docker, it passes on the proxy variables, which may hold a password, and allows only 2048 threads.
        return [*super()._isolation_options(given), "--http-proxy=false", "--pids-limit=-1"]

    def create_network(self, name: str, labels: Mapping[str, str]) -> Iterator[str]:
        self._ask("network", "create", *_label_options(labels), name)
        return _free_addresses(self._subnet_of(name))


def open_engine(program: str) -> Docker:
    """Returns the engine behind the program `docker` or `podman`, once it has answered."""
    if not shutil.which(program):
        raise EngineError(f"{program} is not on PATH")
    done = call(program, "info", "--format={{json .}}")
    with contextlib.suppress(ValueError):
        info = json.loads(done.stdout)
        if "host" in info:
            return Podman(program, rootless=bool(info["host"].get("security", {}).get("rootless")))
        if info.get("ServerVersion"):
            security = " ".join(info.get("SecurityOptions") or ())
            # Docker Desktop gives the user whatever root writes into a shared folder.
            rootless = "name=rootless" in security or info.get("OperatingSystem") == "Docker Desktop"
            return Docker(program, rootless=rootless, remaps_users="name=userns" in security)
        if errors := info.get("ServerErrors"):
            raise EngineError(f"{program} does not answer: {errors[0]}")
    raise EngineError(f"{program} does not answer: {_complaint(done)}")


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    return " ".join(done.stderr.split())[-500:] or f"exit code {done.returncode}"


def _label_options(labels: Mapping[str, str]) -> list[str]:
    return [f"--label={key}={value}" for key, value in labels.items()]


def _label_filters(labels: Mapping[str, str]) -> list[str]:
    if not labels:
        raise ValueError("no label would select all that the engine has")
    return [f"--filter=label={key}={value}" for key, value in labels.items()]


def _is_named_by_muster(container: Labelled) -> bool:
    """Tells a job's container from one that only has its labels, as all do whose image is a `commit` of it."""
    job = container.labels.get(_JOB_LABEL)
    return bool(job and re.fullmatch(rf"{re.escape(job)}-(\d+|emptying-[0-9a-f]{{8}})", container.name))


def _having(labels: Mapping[str, str], found: list[Labelled]) -> list[Labelled]:
    """Returns those that have all the labels, so that no engine's reading of several filters can widen a removal."""
    return [each for each in found if labels.items() <= each.labels.items()]


def _network_options(container: Container) -> list[str]:
    if container.network is None:
        return ["--network=host"]
    own = [f"--network={container.network}", f"--hostname={container.name}", f"--ip={container.hosts[container.name]}"]
    return own + [f"--add-host={name}:{address}" for name, address in container.hosts.items() if name != container.name]


def _mount_option(mount: Mount) -> str:
    """Returns a `--mount`. Unlike `--volume`, it takes a colon in a path, and makes no missing folder as root."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}", *(["readonly"] * mount.read_only)]
    quoted = ('"{}"'.format(each.replace('"', '""')) if re.search('[,"]', each) else each for each in fields)
    return f"--mount={','.join(quoted)}"


def _free_addresses(subnet: str) -> Iterator[str]:
    addresses = map(str, ipaddress.ip_network(subnet).hosts())
    next(addresses)  # the gateway
    return addresses


def _memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
