"""Which pod is which node. It is kept on disk, so that a later process agrees, and knows of pods that are gone."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from muster.backends.protocol import Launch
from muster.files import write_atomically
from muster.kube.resources import Object

# On the pods of an elastic job, whose nodes are numbered in the order in which they came.
NODE_LABEL = "muster-node"
_INDEX = "batch.kubernetes.io/job-completion-index"


@dataclass
class Member:
    node: int
    address: str
    # Collected or lost: nothing more is to be said of it.
    settled: bool = False


def node_of(pod: Object, *, elastic: bool) -> int | None:
    metadata = pod["metadata"]
    number = metadata["labels"].get(NODE_LABEL) if elastic else metadata.get("annotations", {}).get(_INDEX)
    return None if number is None else int(number)


class Roster:
    def __init__(self, launch: Launch) -> None:
        self._path = launch.folder / f"{launch.name}-pods.json"
        self._elastic = launch.cell.job.nodes.elastic
        stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        # By the pod's name.
        self.members = {name: Member(**fields) for name, fields in stored.items()}

    def hub(self) -> Member | None:
        return next((member for member in self.members.values() if member.node == 0), None)

    def enrol(self, pod: Object) -> Member:
        node = node_of(pod, elastic=self._elastic)
        member = Member(len(self.members) if node is None else node, pod["status"]["podIP"])
        self.members[pod["metadata"]["name"]] = member
        self.save()
        return member

    def save(self) -> None:
        write_atomically(self._path, json.dumps({name: asdict(member) for name, member in self.members.items()}))
