"""The jobs on this machine: a folder each, with its tags and a subfolder per node."""

from __future__ import annotations

import contextlib
import fcntl
import json
from pathlib import Path

from muster import ownership
from muster.agent.process import kill_marked
from muster.agent.reasons import Reason
from muster.agent.spec import NODE_MARK, Layout
from muster.errors import InfrastructureError
from muster.files import private_folder, remove_tree, write_atomically
from muster.ownership import Tags
from muster.providers.protocol import Owned


class LocalJob:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = private_folder() / "local" / name
        self.shared = self.folder / "shared"

    def node(self, number: int) -> Layout:
        return Layout(self.folder / f"node-{number}")

    def tags(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder / "tags.json").read_bytes()))
        return {}

    def tag(self, tags: Tags) -> None:
        write_atomically(self.folder / "tags.json", json.dumps(self.tags() | dict(tags)))

    def remove(self) -> None:
        for node in self.folder.glob("node-*"):
            if alive := kill_marked(NODE_MARK, str(node)):
                raise InfrastructureError(Reason.PROVIDER, f"processes {alive} of job {self.name} outlive SIGKILL")
            remove_tree(node)
        remove_tree(self.folder)


def life_sign(node: Layout) -> Path:
    """The agent holds a lock on this file. Unlike a process id, that ends with it and is never reused."""
    return node.root / "alive"


def is_alive(node: Layout) -> bool:
    try:
        with life_sign(node).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def find_jobs(tags: Tags) -> list[Owned]:
    jobs = [LocalJob(folder.name) for folder in sorted((private_folder() / "local").glob("*"))]
    return [Owned("local job", job.name, found) for job in jobs if ownership.matches(found := job.tags(), tags)]
