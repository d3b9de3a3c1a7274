"""Says what a platform may ask of a container engine, and how it describes a node's container."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from ..boot import NO_PYTHON, ROOT
from ..events import Event, Fault
from ..reasons import Reason, how_it_ended, signal_of
from .arguments import options_in
from .gpus import Gpu
from .logins import Auths

# Where a container sees the folder that a job's nodes share.
SHARED = "/muster-shared"
DAEMON_IS_AWAY = re.compile(
    r"(cannot|failed to) connect to|error during connect|connection reset|\bEOF\b", re.IGNORECASE
)
_SECONDS_TO_ANSWER = 120
_Opened = TypeVar("_Opened")
_NO_SHELL = re.compile(r"""sh["`](: executable file)? not found|/bin/sh\b.*(no such file|not found)""", re.IGNORECASE)
# The last words of Docker and of srun, after the line that has the cause.
_SAYS_NOTHING = re.compile(
    "--help|^Usage:|error waiting for container: context canceled"
    "|Exited with exit code|task_init|spank|couldn't start container"
)
_BAD_OPTION = re.compile(
    r"unknown (shorthand )?flag|flag needs an argument|invalid argument .* flag|unrecognized option"
)
_CLOSED_FOLDER = re.compile(rf"Permission denied: '{ROOT}\b|'{ROOT}/[^']*': .*Permission denied")
_CHANGES_RIGHTS = ("user", "userns", "cap-drop", "uidmap")
_OTHER_PROCESSOR = "exec format error"
# {what an engine says, in lower case: what to do about it}
_ADVICE = {
    "could not select device driver": "Install the NVIDIA Container Toolkit, and restart Docker",
    "unresolvable cdi devices": "Run `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml` as root",
    "nvidia.com/gpu": "NVIDIA's GPUs need podman 4.1 or later, and `nvidia-ctk cdi generate`",
    "bind source path does not exist": "Set TMPDIR to a folder that the engine sees under the same path",
}


class EngineError(Exception):
    """An engine is missing, does not answer, or has refused. The message is for the user."""

    def __init__(self, message: str, reason: Reason = Reason.PROVIDER) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Mount:
    """A path of the machine that appears in the container at `target`."""

    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Container:
    """One node's container. `folder` is the node's, with the payload and the spec, and appears at `boot.ROOT`.

    On a `network` of the job's own it has its `name` as host name, and the address that `hosts` gives that name.
    Without one it uses the machine's network. Anyone who can reach the engine can read all of this, so secrets go into
    the spec.
    """

    name: str
    image: str
    folder: str
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()
    gpus: Sequence[Gpu] = ()
    # The node type's `container-args`.
    arguments: Sequence[str] = ()
    network: str | None = None
    hosts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Labelled:
    """A container or a network that an engine has."""

    name: str
    labels: Mapping[str, str]


class Engine(Protocol):
    """A container engine on this machine. Any method that asks it may raise EngineError."""

    name: str

    def fetch(self, image: str, auths: Auths, private: Path, tell: Callable[[Event], None]) -> str:
        """Pulls the image if need be, and returns what to give a Container as its `image`.

        `tell` gets a Waiting as a pull begins, and any Notice. The logins in `auths` are kept in the folder `private`,
        and only for as long as the pull lasts.
        """

    def run_command(self, container: Container) -> list[str]:
        """Returns the command that runs the agent in a new container, and ends when that does. It asks nothing."""

    def enter_command(self, container: Container, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        """Returns the command that runs `command` among the files of a running container, with the caller's input."""

    def gpus(self) -> list[Gpu]:
        """Returns what to give a Container that is to have all the GPUs which this process may use."""


class ManagingEngine(Engine, Protocol):
    """An engine whose containers have names and labels, and outlive the command that has started them."""

    def exec_command(self, name: str, command: Sequence[str], *, terminal: bool = False) -> list[str]:
        """Returns the command that runs `command` in a running container, with the caller's input."""

    def is_running(self, name: str) -> bool:
        """Says whether a container of this name runs."""

    def containers(self, labels: Mapping[str, str]) -> list[Labelled]:
        """Returns muster's containers that have these labels, running or not."""

    def remove_containers(self, labels: Mapping[str, str]) -> None:
        """Kills and removes muster's containers that have these labels."""

    def empty_folder(self, folder: Path, image: str, labels: Mapping[str, str]) -> None:
        """Deletes what is in a folder as the container's root, for files that another user in a container made."""


def first_engine(names: Sequence[str], opener: Callable[[str], _Opened]) -> _Opened:
    """Returns the first of these engines that answers."""
    complaints = []
    for name in names:
        try:
            return opener(name)
        except EngineError as error:
            complaints.append(str(error))
    raise EngineError("; ".join(complaints))


def call(*command: str) -> subprocess.CompletedProcess[str]:
    """Runs a command of an engine's that should not take long."""
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS_TO_ANSWER
        )
    except subprocess.TimeoutExpired:
        raise EngineError(f"{command[0]} did not answer within {_SECONDS_TO_ANSWER} s") from None
    except OSError as error:
        raise EngineError(f"{command[0]} cannot be started: {error.strerror}") from None


def cause_in(output: str) -> str:
    """Returns the line of an engine's output that says why it failed."""
    lines = [line for line in output.splitlines() if line.strip() and not _SAYS_NOTHING.search(line)]
    return next(filter(_BAD_OPTION.search, lines), "".join(lines[-1:])).rstrip(".")


def _is_about(arguments: Sequence[str], cause: str) -> bool:
    """Says whether an engine's complaint names one of these arguments."""
    words = [word for name, value in options_in(arguments) for word in (f"--{name}", *re.split("[:=,]", value))]
    named = any(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", cause) for word in words if len(word) > 3)
    return named or bool(arguments and _BAD_OPTION.search(cause))


def fault_of_early_end(
    node: int, image: str, exit_code: int, output: str, *, began: bool = False, arguments: Sequence[str] = ()
) -> Fault:
    """Explains why a `run_command` ended with this code and output, before its agent had sealed the node's folder.

    `began` says that the agent had started, which `Layout.began` shows. `arguments` are the `container-args`.
    """
    said, last_line = output.lower(), cause_in(output)
    rights = [f"--{name}={value}" for name, value in options_in(arguments) if name in _CHANGES_RIGHTS]
    if exit_code == 125 and (began or DAEMON_IS_AWAY.search(output)):
        reason, message = Reason.NODE_LOST, f"the engine lost the container of node {node}: {last_line}"
    elif rights and _CLOSED_FOLDER.search(output):
        what = f"with `{' '.join(rights)}` in `container-args`, node {node} cannot use its folder"
        fix = "That belongs to the user who runs muster: name no other user than root, and leave root DAC_OVERRIDE"
        return Fault(Reason.CONTAINER_ARGS, f"{what}. {fix}", node, gone=True)
    elif NO_PYTHON in output:
        reason, message = Reason.IMAGE_UNFIT, f"image {image} has no Python 3.9 or later on its PATH, for this user"
    elif not began and _NO_SHELL.search(output):
        reason, message = Reason.IMAGE_UNFIT, f"image {image} has no `sh` on its PATH"
    elif _OTHER_PROCESSOR in said or "the image's architecture" in said:
        reason, message = Reason.IMAGE_UNFIT, f"image {image} is for another kind of processor than this machine's"
    elif not began and (exit_code == 255 or not signal_of(exit_code)):
        advice = next((f". {fix}" for words, fix in _ADVICE.items() if words in said), "")
        is_mistake = not advice and _is_about(arguments, last_line)
        if arguments and not advice:
            advice = f". {'Correct' if is_mistake else 'The cause may be in'} the node type's `container-args`"
        reason = Reason.CONTAINER_ARGS if is_mistake else Reason.PROVIDER
        message = f"the container of node {node} did not start: {last_line}{advice}"
    else:
        reason, message = Reason.NODE_LOST, f"the container of node {node} {how_it_ended(exit_code)}"
    return Fault(reason, message, node, gone=True, excerpt=output[-2000:])
