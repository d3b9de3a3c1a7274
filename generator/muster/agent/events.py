"""What happened during one try of a job, as told by agents, backends and the supervisor.

The verdict is a function of these alone. Events of one node are in order; those of different nodes are not, and
a backend may repeat one after attaching again.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .reasons import Reason

_KINDS: dict[str, type[Event]] = {}


@dataclass(frozen=True)
class Event:
    def __init_subclass__(cls) -> None:
        _KINDS[cls.__name__] = cls

    def to_dict(self) -> dict[str, Any]:
        return {"event": type(self).__name__, **asdict(self)}

    def to_line(self) -> bytes:
        return json.dumps(self.to_dict()).encode() + b"\n"


def from_dict(fields: dict[str, Any]) -> Event:
    values = dict(fields)
    if "reason" in values:
        values["reason"] = Reason(values["reason"])
    return _KINDS[values.pop("event")](**values)


# From anyone.


@dataclass(frozen=True)
class Notice(Event):
    """Worth telling the user, and kept in the result's notes."""

    message: str


@dataclass(frozen=True)
class Fault(Event):
    """The job cannot pass. With `node`, that node's fault; `gone` means that nothing more will come from it."""

    reason: Reason
    message: str
    node: int | None = None
    gone: bool = False
    excerpt: str = ""


# From the supervisor.


@dataclass(frozen=True)
class Submitted(Event):
    """The first event: what a pass has to show. `controlled` jobs are judged by their controller and containers."""

    nodes: int
    elastic: bool = False
    controlled: bool = False
    pytest: bool = False
    allow_no_tests: bool = False


@dataclass(frozen=True)
class Collected(Event):
    """Every file of a node has arrived and passed its checksum."""

    node: int


@dataclass(frozen=True)
class GaveUp(Event):
    """No more events will come: the verdict has to do with those there are."""


# From backends.


@dataclass(frozen=True)
class Waiting(Event):
    """What holds the job up, in the platform's words. `reason` is the verdict's if `start-timeout` passes."""

    message: str
    reason: Reason = Reason.START_TIMEOUT


@dataclass(frozen=True)
class ContainerStarted(Event):
    """A container of a controlled job runs. `log` is its file in the node's folder."""

    node: int
    name: str
    log: str
    # It only serves the job, as an etcd does, so the job itself may not have started.
    companion: bool = False


@dataclass(frozen=True)
class ContainerEnded(Event):
    """A container of a controlled job ended by itself. A `tolerated` failure is one that the job's file allows."""

    node: int
    name: str
    exit_code: int
    tail: str = ""
    tolerated: bool = False


@dataclass(frozen=True)
class ControllerEnded(Event):
    """A controlled job is over, and all its logs and files have been handed over."""

    succeeded: bool
    message: str = ""


# From agents.


@dataclass(frozen=True)
class NodeStarted(Event):
    node: int
    host: str
    checkout: str


@dataclass(frozen=True)
class Gathered(Event):
    """Enough nodes have reached node 0. `timeout` counts from here."""


@dataclass(frozen=True)
class NodeReady(Event):
    """Set-up is done. `versions` holds Python's, and that of each matrix axis that names an installed package."""

    node: int
    versions: dict[str, str]


@dataclass(frozen=True)
class RankStarted(Event):
    """`group` tells one world of ranks from another: it changes with each launch and each elastic regrouping."""

    node: int
    rank: int
    group: str
    world_size: int
    log: str
    time: float


@dataclass(frozen=True)
class RankEnded(Event):
    """A negative exit code is a signal. `stopped`: muster ended the rank. `stack`: where it stood then."""

    node: int
    rank: int
    group: str
    exit_code: int
    tail: str = ""
    stopped: bool = False
    stack: str = ""
    unmeasured: str = ""
    out_of_memory: bool = False


@dataclass(frozen=True)
class Launched(Event):
    """Node 0 started a group of fixed size. `label` names what pytest was asked to run."""

    group: str
    world_size: int
    label: str = ""


@dataclass(frozen=True)
class GroupStopped(Event):
    """Node 0 decided to stop a group's remaining ranks. `test` is the test that they were in, if any."""

    group: str
    reason: Reason
    message: str
    test: str = ""


@dataclass(frozen=True)
class NodeStopped(Event):
    """The agent got SIGTERM before the job's end."""

    node: int


@dataclass(frozen=True)
class PeerLost(Event):
    node: int
    peer: int


@dataclass(frozen=True)
class TestsCollected(Event):
    __test__ = False
    group: str
    tests: list[str]


@dataclass(frozen=True)
class TestStarted(Event):
    __test__ = False
    rank: int
    group: str
    test: str
    file: str = ""
    line: int | None = None


@dataclass(frozen=True)
class TestReported(Event):
    """A failure as it happens, also in collection; else, at the test's end, `passed` or `skipped`."""

    __test__ = False
    rank: int
    group: str
    test: str
    outcome: str
    seconds: float = 0.0
    message: str = ""
    text: str = ""
    file: str = ""
    line: int | None = None


@dataclass(frozen=True)
class NodeEnded(Event):
    """The agent's last word. `finished`: node 0 said that all launches had been made."""

    node: int
    finished: bool
    gaps: list[str] = field(default_factory=list)
    # A process outlived SIGKILL, so the node is not fit for another job.
    stuck: bool = False
