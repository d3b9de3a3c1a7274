"""What the steps ask of a backend, which runs one job.

A backend reports what happens, and the judge gives the verdict.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from muster.agent.downloads import TURN
from muster.agent.events import Event
from muster.agent.follow import Chunk, Manifest
from muster.agent.spec import Spec
from muster.core.ownership import Tags
from muster.model.plan import Cell


class Placement:
    """Says which nodes a job is to run on, in its platform's own terms. Shared code only passes it along."""


@dataclass(frozen=True)
class Launch:
    """One try of one cell. Any process can work it out again from the lane's state, so it is also the job's handle.

    `name` is a DNS label of at most 40 characters. `tags` go on all that is made for it, and `muster-job` among them is
    that name. `spec` holds secrets; the backend gives each node a copy with its own position. For another system's job
    it describes a lone node, and has no roles. `folder` is private, and outlives this process.
    """

    name: str
    cell: Cell
    tags: Tags
    placement: Placement
    spec: Spec
    folder: Path
    # What the lane's next cell needs, for a backend that can fetch it meanwhile.
    next_image: str | None = None
    # A name that only this lane has, if its cells may gain from sharing the downloads of pip and uv.
    downloads_name: str = ""

    def spec_with_downloads(self, folder: str) -> Spec:
        """Returns the spec for a node that keeps the lane's downloads in this folder, if the lane shares them.

        The path may start at the node's own folder. The backend makes the folder, which has to go with the lane.
        """
        if not self.downloads_name:
            return self.spec
        return replace(self.spec, downloads=folder, env={**self.spec.env, TURN: self.name})


@dataclass(frozen=True)
class Payload:
    """A tar file that unpacks into a node's folder. It is gzipped if its name ends in .gz."""

    path: Path
    size: int
    sha256: str


class Damaged(Exception):
    """Raised when a node's bytes do not fit those that are held. Follow the node again from `Sink.offsets`."""


class Sink(Protocol):
    """Takes what a backend observes, from any thread. A node's number is unique within a launch."""

    def emit(self, event: Event) -> None:
        """Records an event that the backend itself has seen."""

    def offsets(self, node: int) -> dict[str, int]:
        """Returns {path: bytes held} for a node, counting what an earlier process fetched."""

    def write(self, node: int, frame: Chunk | Manifest) -> None:
        """Stores a piece of a node's files, and shows it if it is under logs/. May raise Damaged."""


class Backend(Protocol):
    """Submits one kind of job to a platform, and watches it."""

    def check(self, launch: Launch) -> None:
        """Raises BadInput or InfrastructureError if the job would be refused.

        It is called before nodes are paid for.
        """

    def submit(self, launch: Launch, payload: Payload) -> None:
        """Starts the job, which outlives this process and ends by its own deadline. It is safe to repeat."""

    def observe(self, launch: Launch, payload: Payload, sink: Sink) -> AbstractContextManager[object]:
        """Returns a context that, while entered, feeds nodes their payload and reports to `sink`, riding out outages.

        Entering and leaving take no time to speak of. A later process can observe the same launch.
        """

    def diagnose(self, launch: Launch) -> dict[str, str]:
        """Returns {file name: text} on the platform's state, as far as it can be read, for a job that did not pass."""

    def hold(self, launch: Launch, until: int) -> None:
        """Tags the job `muster-kept-until`, so that every layer of cleanup leaves its lane alone until then."""

    def shell(self, launch: Launch, node: int, command: list[str]) -> int:
        """Runs `command`, or a shell, on a node in the ranks' environment, attached to this terminal."""
