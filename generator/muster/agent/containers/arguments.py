"""Reads a node type's `container-args` for an engine, and finds what muster cannot allow in them."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..boot import ROOT

_SHORT = {"v": "volume", "u": "user", "h": "hostname", "d": "detach", "l": "label", "e": "env", "w": "workdir"}
_SHORT |= {"t": "tty", "i": "interactive", "P": "publish-all", "q": "quiet", "p": "publish", "m": "memory"}
# The usual options without a value, and with one. For any other, only the engine knows.
_SWITCHES = {
    *("privileged", "init", "read-only", "read-only-tmpfs", "oom-kill-disable", "no-healthcheck", "no-hosts", "help"),
    *("publish-all", "quiet", "sig-proxy", "disable-content-trust", "http-proxy", "passwd", "replace", "rmi"),
    *("nv", "nvccli", "rocm", "fakeroot", "writable", "writable-tmpfs", "cleanenv", "contain", "no-home", "no-eval"),
    *("container-writable", "container-readonly", "container-remap-root", "container-mount-home"),
}
_WITH_VALUE = {
    *("volume", "mount", "tmpfs", "env", "env-file", "user", "group-add", "label", "workdir", "device", "gpus"),
    *("shm-size", "ulimit", "cap-add", "cap-drop", "security-opt", "sysctl", "runtime", "memory", "cpus", "publish"),
    *("add-host", "dns", "bind", "overlay", "no-mount", "container-mounts", "container-env"),
}
# {why an option is refused: the options}
_REFUSED = {
    "muster sets it, to start, follow and remove the container": (
        *("name", "detach", "rm", "restart", "entrypoint", "pull", "tty", "interactive", "pod", "rootfs"),
        "label-file",
    ),
    "the engine would start no container": ("help",),
    "muster gives each node its network, address and host name": ("network", "net", "ip", "hostname", "uts"),
    "each node needs processes of its own, so that all of them end with it": ("pid",),
    "it would hand the runner's secrets to the job": ("env-host",),
    "it could mount the engine's socket, which gives a job the whole machine": ("volumes-from", "use-api-socket"),
}
_APPTAINERS_SHORT = {"B": "bind", "H": "home", "n": "net", "p": "pid", "C": "containall", "c": "contain"}
_REFUSED_OF_APPTAINER = {
    "the nodes reach each other by the machine's own network": ("net", "network", "network-args", "netns-path"),
    "muster gives the job a home and a /tmp of its own, and finds its processes among the machine's": (
        *("home", "pid", "containall", "compat"),
    ),
}
_REFUSED_OF_PYXIS = {
    "muster sets it, to start and remove the container": (
        *("container-image", "container-name", "container-workdir", "container-entrypoint"),
    ),
    "the nodes reach each other by the machine's own network": ("container-unshare",),
}
_UNMASKED = "it would hand the machine's value to the job, unmasked. List the name under the job's `secrets`"
_SOCKET_NAME = re.compile(r"(docker|podman|containerd)[\w.-]*\.sock$")
_USUAL_SOCKETS = ("docker.sock", "podman/podman.sock", "containerd/containerd.sock")


def options_in(arguments: Sequence[str], short: Mapping[str, str] = _SHORT) -> list[tuple[str, str]]:
    """Returns each option's long name and its value, which may be empty. A stray word has an empty name."""
    found: list[tuple[str, str]] = []
    wants_value = False
    for word in arguments:
        if wants_value and not re.match(r"--?[A-Za-z]|--$", word):
            found[-1], wants_value = (found[-1][0], word), False
        elif re.match(r"--[A-Za-z]", word):
            name, equals, value = word[2:].partition("=")
            found.append((name, value))
            wants_value = not equals and name not in _SWITCHES
        elif re.match(r"-[A-Za-z]", word):
            found.append((short.get(word[1], word[1]), word[2:].removeprefix("=")))
            wants_value = len(word) == 2 and found[-1][0] not in _SWITCHES
        else:
            found.append(("", word))
    return found


def refusals(arguments: Sequence[str], *, shares_gpus: bool, engine: str = "docker") -> Iterator[str]:
    """Yields a sentence for each argument that cannot be allowed. `shares_gpus` says that muster hands out the GPUs."""
    for word in arguments:
        if re.match(r"--?[\w-]+\s", word):
            yield f"`{word}` has to be two items of the list, or have `=` in place of its space"
            return
    is_apptainer = engine in ("apptainer", "singularity")
    refused = _REFUSED_OF_APPTAINER if is_apptainer else _REFUSED_OF_PYXIS if engine == "pyxis" else _REFUSED
    for name, value in options_in(arguments, _APPTAINERS_SHORT if is_apptainer else _SHORT):
        reasons = [why for why, names in refused.items() if name in names]
        if not name:
            yield f"`{value}` is no option; the image and the command come from the job"
        elif reasons:
            yield f"leave out `--{name}`: {reasons[0]}"
        elif engine == "pyxis" and not name.startswith(("container-", "no-container-")):
            yield f"leave out `--{name}`: it is no option of pyxis. Those of Slurm go into `sbatch-args`"
        elif name in _WITH_VALUE and not value:
            yield f"`--{name}` needs a value"
        elif name == "env" and "=" not in value:
            yield f"leave out `--env {value}`: {_UNMASKED}"
        elif name == "volume" and value.startswith((".", "~")):
            yield f"`--volume {value}` needs an absolute path"
        elif name == "label" and value.startswith(("muster-", "muster.")):
            yield f"leave out the label `{value}`: muster finds its containers by such labels"
        elif shares_gpus and _gives_gpus(name, value):
            yield f"leave out `--{name} {value}`: it would undo each node's share of the GPUs, which `gpus` gives it"
        elif name in ("volume", "mount", "bind", "container-mounts"):
            for mount in [value] if name in ("volume", "mount") else value.split(","):
                if why := mount_refusal(*_ends_of_mount(name, mount)):
                    yield f"leave out `--{name} {mount}`: {why}"


def refusals_on_this_machine(arguments: Sequence[str]) -> Iterator[str]:
    """Yields a sentence for each argument that cannot be allowed because of what is, or is not, at its path."""
    for name, value in options_in(arguments):
        if name in ("volume", "mount"):
            source, target = _ends_of_mount(name, value)
            # Docker would make it, as root.
            if target and source.startswith("/") and not _may_exist(source):
                yield f"`--{name} {value}`: this machine has no {source}. Make it first, as the user who runs the job"
        elif name == "env-file":
            with contextlib.suppress(OSError):  # the engine says so itself
                for bare in re.findall(r"^\s*([\w*]+)\s*$", Path(value).read_text(errors="replace"), re.MULTILINE):
                    yield f"leave the line `{bare}` out of {value}: {_UNMASKED}"


def _may_exist(path: str) -> bool:
    """Says whether the path is there, or in a folder that only the engine may look into."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def exposes_all_gpus(arguments: Sequence[str]) -> bool:
    return any(name == "privileged" and value != "false" for name, value in options_in(arguments))


def asks_for_gpus(arguments: Sequence[str]) -> bool:
    return any(_gives_gpus(name, value) or "nvidia" in value.lower() for name, value in options_in(arguments))


def _gives_gpus(name: str, value: str) -> bool:
    if name == "env":
        return value.startswith("NVIDIA_VISIBLE_DEVICES=")
    return name == "gpus" or (name == "device" and bool(re.match(r"/dev/dri|/dev/nvidia\d|\w+\.com/gpu=", value)))


def _ends_of_mount(option: str, value: str) -> tuple[str, str]:
    """Returns the source and the target."""
    if option != "mount":
        source, _, rest = value.partition(":")
        return source, rest.partition(":")[0]
    fields = dict(re.findall(r'(\w+)=([^,"]*)', value))
    source = fields.get("source") or fields.get("src") or fields.get("device", "")
    return source, fields.get("target") or fields.get("destination") or fields.get("dst", "")


def mount_refusal(source: str, target: str) -> str:
    """Returns why this path of the machine may not be mounted there, or nothing if it may."""
    if Path(ROOT) in (Path(target), *Path(target).parents):
        fix = "Mount it elsewhere, and lead the job there with a variable such as HF_HOME, or with a link in `setup`"
        return f"{ROOT} is the node's own folder. {fix}"
    real = Path(os.path.realpath(source))
    holds_one = source.startswith(("/", ".")) and any(real in (each, *each.parents) for each in _sockets())
    if holds_one or _SOCKET_NAME.search(source) or _SOCKET_NAME.search(real.name):
        return "it would mount a container engine's socket, which gives a job the whole machine"
    return ""


def _sockets() -> list[Path]:
    """Returns where an engine's socket usually is, and where this user has one."""
    runtime = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    paths = [f"{folder}/{name}" for folder in ("/run", "/var/run", runtime) for name in _USUAL_SOCKETS]
    hosts = [os.environ.get(name, "") for name in ("DOCKER_HOST", "CONTAINER_HOST")]
    paths += [host.removeprefix("unix://") for host in hosts if host.startswith("unix://")]
    in_home = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")
    paths += filter(os.path.exists, (os.path.expanduser(f"~/{folder}/docker.sock") for folder in in_home))
    return [Path(os.path.realpath(each)) for each in paths]
