"""Defines the files through which muster and a job's starter talk. They lie where no container sees them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from muster.agent.containers.engine import Container, Mount
from muster.agent.containers.gpus import Gpu
from muster.core.files import write_atomically
from muster.platforms.local.jobs import LocalJob

LOGINS = "logins.json"


@dataclass(frozen=True)
class Order:
    """What a job's starter is to start. `program` is the engine's, and `logins` the file with those for the image."""

    program: str
    containers: list[Container]
    logins: str | None = None
    # All that it may choose from, once it sees which are in use. The containers only say how many each gets.
    gpus: list[Gpu] = field(default_factory=list)

    def save(self, job: LocalJob) -> None:
        write_atomically(job.containers, json.dumps(asdict(self)))

    @classmethod
    def of(cls, job: LocalJob) -> Order | None:
        """Returns the job's order, or None if it has none, or is gone."""
        try:
            stored = json.loads(job.containers.read_bytes())
        except OSError:
            return None
        for each in stored["containers"]:
            each.update(mounts=[Mount(**mount) for mount in each["mounts"]], gpus=[Gpu(**gpu) for gpu in each["gpus"]])
        stored["gpus"] = [Gpu(**gpu) for gpu in stored.get("gpus", ())]
        return cls(**stored | {"containers": [Container(**each) for each in stored["containers"]]})


def news_of(job: LocalJob) -> Path:
    """Returns the file of events on the job's start."""
    return job.folder / "news.jsonl"


def end_of(job: LocalJob, node: int) -> Path:
    """Returns the file that appears once a node's container has ended. Its Fault applies if the agent had not."""
    return job.folder / f"end-{node}.json"
