"""Tracks every container of a launch that has run: its number, its output, and how it ended."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.clients.kube.client import Client
from muster.clients.kube.resources import Object, epoch_seconds
from muster.core.files import write_atomically
from muster.model.backend import Launch, Payload
from muster.platforms.kubernetes.manifests.output import Address, KubeletLog, LogPosition, WrappedAgent
from muster.platforms.kubernetes.manifests.render import is_wrapped
from muster.platforms.kubernetes.placement import gpu_resource
from muster.platforms.kubernetes.pods import templates
from muster.platforms.kubernetes.pods.connection import PodConnection
from muster.platforms.kubernetes.pods.status import abnormal_end, container_statuses
from muster.platforms.streaming.threads import ObserverThreads

_NAMES_FILE = "containers.json"


@dataclass(frozen=True)
class RunEnd:
    """The end of one run of a container.

    It was `stopped` if its pod was being deleted, or muster or its controller asked.
    `fault` explains more than the exit code.
    """

    exit_code: int
    stopped: bool = False
    fault: Fault | None = None
    tail: str = ""


@dataclass
class Container:
    """One container of one pod, and the source of its output.

    A wrapped container has an `agent`, and is a new Container after each restart. Any other has a `log`.
    """

    address: Address
    name: str
    pod: Object
    sidecar: bool
    agent: WrappedAgent | None = None
    log: KubeletLog | None = None
    # Brings the checkout to a container that runs no agent.
    payload_connection: PodConnection | None = None
    progress: LogPosition = field(default_factory=LogPosition)
    # By the runtime's id of each run, in order.
    ends: dict[str, RunEnd] = field(default_factory=dict)
    _ends_taken: int = 0
    _closing: bool = False

    @property
    def is_closing(self) -> bool:
        """Whether muster has asked for its last output."""
        return self._closing

    @property
    def is_repeat(self) -> bool:
        """Whether it took the place of an earlier container of its name."""
        return "~" in self.name

    def start(self) -> None:
        """Lets its command start, if that waits for muster."""
        if self.agent and not (self.ends or self._closing):
            self.agent.connect()

    def see(self, status: Object, gone: bool) -> None:
        """Takes the container's entry in its pod's status. `gone` means that the pod has been deleted."""
        state = status.get("state", {})
        runs = [status.get("lastState", {}).get("terminated"), state.get("terminated")]
        if self.agent and "waiting" not in state:
            del runs[0]  # that run was another Container's
        for run in filter(None, runs):
            self.ends.setdefault(run.get("containerID", ""), self._end(run))
        if gone and not self.ends:
            self.ends[""] = RunEnd(137, stopped=True)
        running = "running" in state and not gone and not self._closing
        self.progress = LogPosition(status.get("restartCount", 0), len(self.ends), running)
        if self.log:
            self.log.tell(self.progress)
        for connection in (self.agent, self.payload_connection):
            if connection and self.ends:
                connection.close()

    def _end(self, run: Object) -> RunEnd:
        stopped = "deletionTimestamp" in self.pod["metadata"] and not _ended_before_deletion(run, self.pod)
        fault = abnormal_end(self.pod, self.address.container) if run["exitCode"] and not stopped else None
        if self.agent and not self.agent.receipt.exists() and not (fault or stopped):
            words = f"{self.name} ended with exit code {run['exitCode']} before its files were fetched"
            fault = Fault(Reason.NO_EVIDENCE, words)
        return RunEnd(run["exitCode"], stopped, fault and replace(fault, node=self.address.node))

    def new_ends(self) -> list[RunEnd]:
        """Returns each end once, as soon as the output that led to it has been fetched."""
        if self.agent and (self.agent.collected or self.agent.fault):
            ready = [self._end_of_command(self.agent)]
        elif self.log:
            ready = [replace(each, tail=self.log.tail) for each in self.ends.values()][: self.log.read_to.ends]
        else:
            ready = list(self.ends.values())[:1]
        new, self._ends_taken = ready[self._ends_taken :], max(self._ends_taken, len(ready))
        return new

    def _end_of_command(self, agent: WrappedAgent) -> RunEnd:
        ended, fault = agent.ended, agent.fault
        if ended is None:
            return RunEnd(1, stopped=(self._closing or agent.was_stopped) and not fault, fault=fault)
        # A signal is spelt as a container's runtime would spell it.
        code = 128 - ended.exit_code if ended.exit_code < 0 else ended.exit_code
        return RunEnd(code, ended.stopped and not fault, fault, ended.tail)

    @property
    def active(self) -> bool:
        """Whether it may yet end by itself, or has an end that is still to be taken."""
        if self.agent:
            return self.agent.is_connected and not self._ends_taken
        return self.progress.running or self._ends_taken < len(self.ends)

    def close(self) -> None:
        """Asks for all the output that the container has by now."""
        self._closing = True
        if self.agent and not self.fetched:
            self.agent.stop()
        if self.log and self.progress.running:
            self.progress = replace(self.progress, running=False)
            self.log.tell(self.progress, interrupt=True)

    @property
    def fetched(self) -> bool:
        """Whether all its output has come, or no more can."""
        if self.agent:
            is_lost = bool(self.ends or (self.agent.fault and self.agent.fault.gone))
            return self.agent.collected or is_lost or not self.agent.is_connected
        return self.log is not None and self.log.read_to == self.progress

    @property
    def read_failure(self) -> str:
        """The reason why its output cannot be read just now. It is empty while reading works."""
        source = self.agent or self.log
        return source.failure if source else ""


def _ended_before_deletion(run: Object, pod: Object) -> bool:
    """Returns whether the run ended by itself. Times are whole seconds, so within one only the exit code can tell."""
    if run["exitCode"] in (137, 143) or not run.get("finishedAt"):
        return False
    asked: float = epoch_seconds(pod["metadata"]["deletionTimestamp"]) - pod["metadata"].get(
        "deletionGracePeriodSeconds", 0
    )
    return epoch_seconds(run["finishedAt"]) < asked


def _with_own_gpus(launch: Launch, container: Object) -> Launch:
    """Returns the launch with the GPUs that this container asks for, which may be a part of its node's or none."""
    if launch.spec.gpus is None:
        return launch
    limit = container.get("resources", {}).get("limits", {}).get(gpu_resource(launch.cell.node_type), 0)
    return replace(launch, spec=replace(launch.spec, gpus=int(limit)))


def _stored_names(launch: Launch) -> dict[str, str]:
    """Returns {pod's uid/pod/container/restart: name}, in the order of the containers' numbers."""
    path = launch.folder / _NAMES_FILE
    return dict(json.loads(path.read_text())) if path.exists() else {}


def in_rank_order(launch: Launch) -> list[str]:
    """Returns each container as pod/container, sorted by name, as the results number them."""
    names = _stored_names(launch)
    return ["/".join(key.split("/")[1:3]) for key in sorted(names, key=names.__getitem__)]


class SeenContainers:
    """Numbers each container when it first runs, and starts to fetch its output.

    The numbers are kept in the launch's folder, so that a later process goes on with the same.
    """

    def __init__(
        self, threads: ObserverThreads, client: Client, launch: Launch, payload: Payload, wake: Callable[[], None]
    ) -> None:
        self._threads, self._client, self._launch, self._payload, self._wake = threads, client, launch, payload, wake
        self._all: dict[str, Container] = {}
        self._names = _stored_names(launch)

    def __iter__(self) -> Iterator[Container]:
        return iter(self._all.values())

    def see(self, pod: Object, gone: bool) -> None:
        """Takes a pod's new state. `gone` means that it has been deleted."""
        declared = {each["name"]: each for each in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])}
        for status in container_statuses(pod):
            spec = declared[status["name"]]
            stem = f"{pod['metadata']['uid']}/{pod['metadata']['name']}/{status['name']}"
            key = f"{stem}/{status.get('restartCount', 0) if is_wrapped(spec) else 0}"
            has_run = status.get("lastState") or status.get("state", {}).keys() & {"running", "terminated"}
            if key not in self._all and has_run:
                self._all[key] = self._start(key, pod, spec)
            if key in self._all:
                self._all[key].pod = pod
                self._all[key].see(status, gone)

    def _start(self, key: str, pod: Object, spec: Object) -> Container:
        pod_name = pod["metadata"]["name"]
        if key not in self._names:
            name = pod_name if spec is pod["spec"]["containers"][0] else f"{pod_name}.{spec['name']}"
            again = sum(each.partition("~")[0] == name for each in self._names.values())
            self._names[key] = f"{name}~{again + 1}" if again else name
            write_atomically(self._launch.folder / _NAMES_FILE, json.dumps(self._names))
        name = self._names[key]
        address = Address(pod_name, spec["name"], list(self._names).index(key), f"logs/{name}.log")
        container = Container(address, name, pod, sidecar=spec.get("restartPolicy") == "Always")
        if spec["name"] == templates.NODE_SETUP and self._launch.cell.node_type.options.get("node-setup"):
            launch = self._launch
            container.payload_connection = PodConnection(
                self._threads, self._client, pod_name, spec["name"], launch.spec, self._payload, follow=False
            )
        if is_wrapped(spec):
            launch = _with_own_gpus(self._launch, spec)
            container.agent = WrappedAgent(self._threads, self._client, address, launch, self._payload, self._wake)
        else:
            container.log = KubeletLog(self._threads, self._client, address, self._launch.folder, self._wake)
        return container
