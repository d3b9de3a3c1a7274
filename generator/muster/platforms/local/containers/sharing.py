"""Chooses a job's GPUs among those that no running container has, and says where they have to be shared."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from muster.agent.containers.arguments import exposes_all_gpus
from muster.agent.containers.docker import Docker
from muster.agent.containers.engine import Container, EngineError
from muster.agent.containers.gpus import Gpu
from muster.agent.events import Event, Notice
from muster.agent.threads import wait_until
from muster.model.config import ANY_ENGINE
from muster.platforms.local.containers.inventory import answering_engines
from muster.platforms.local.containers.layout import share_out

# A socket without a file is the same for every TMPDIR and user, and goes with its process.
_TURN = "\0muster-gpus"
SECONDS_OF_A_TURN = 60


@contextlib.contextmanager
def turn_to_choose() -> Iterator[None]:
    """Keeps this machine's other jobs from choosing GPUs. One that hangs delays them only for a while."""
    with socket.socket(socket.AF_UNIX) as turn:

        def is_taken() -> bool:
            with contextlib.suppress(OSError):
                turn.bind(_TURN)
                return True
            return False

        if sys.platform == "linux":
            wait_until(is_taken, SECONDS_OF_A_TURN)
        yield


def gpus_in_use(own: Docker) -> list[str]:
    """Returns a `device` for each GPU of each running container of muster's, in either engine. Raises EngineError."""
    devices = own.gpus_in_use()
    for other in (each for each in answering_engines(ANY_ENGINE)[0] if each.name != own.name):
        with contextlib.suppress(EngineError):
            devices += other.gpus_in_use()
    return devices


def with_free_gpus(containers: Sequence[Container], gpus: Sequence[Gpu], in_use: Sequence[str]) -> list[Container]:
    """Returns the containers with as many GPUs as they have, from the least used of `gpus`."""
    shares = share_out(gpus, len(containers), len(containers[0].gpus), in_use)
    return [replace(each, gpus=share) for each, share in zip(containers, shares, strict=True)]


def news_of_sharing(containers: Sequence[Container], in_use: Sequence[str]) -> Iterator[Event]:
    """Yields an event for each way in which a container's GPUs are not its alone."""
    devices = [gpu.device for each in containers for gpu in each.gpus]
    if busy := [each for each in dict.fromkeys(devices) if each in in_use]:
        yield Notice(f"the job shares GPU {', '.join(busy)} with another job on this machine, since too few were free")
    if devices and exposes_all_gpus(containers[0].arguments):
        why = "`--privileged` in `container-args` shows each node all of the machine's GPUs, and not only its share"
        fix = "Name the `--device` and `--cap-add` that the job needs instead"
        yield Notice(f"{why}. {fix}")
    elif len(set(devices)) < len(devices):
        yield Notice("the nodes share GPUs, since this machine has fewer than one for each")
