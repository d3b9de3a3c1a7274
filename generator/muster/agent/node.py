"""Runs one node's part of a job: it connects to node 0, prepares the node, obeys orders and gathers the files."""

from __future__ import annotations

import contextlib
import functools
import importlib
import queue
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable

from .conductor import Conductor
from .events import Fault, NodeEnded, NodeStarted, NodeStopped, PeerLost
from .harvest import FileGatherer, record_gpus
from .launchers import Launcher, job_environment
from .layout import NODE_MARK, Layout
from .links import Link, Message, dial, dial_again, hub_ports, listen_on_any, serve
from .preloading import Preloads
from .preparation import NotReady, Preparation
from .process import kill_marked
from .rank import NodeContext
from .reasons import Reason
from .recorder import Recorder
from .service import Service
from .spec import Spec
from .threads import background, wait_until

# {a job's launcher: its module and its class}. A node imports only the one that it needs.
_LAUNCHERS = {
    "none": (".launchers", "Launcher"),
    "plain": (".launchers", "Launcher"),
    "torchrun": (".launchers", "Torchrun"),
    "mpi": (".mpi.launcher", "Mpi"),
    "batch": (".batch.launcher", "BatchLauncher"),
}
# Each takes a descriptor and two threads on node 0.
_MOST_LINES = 128


class NodeAgent:
    """One node's agent. Threads post work to a single loop, which keeps its state."""

    def __init__(self, layout: Layout, spec: Spec) -> None:
        self._layout, self._spec, self._number = layout, spec, spec.position.node
        self._recorder = Recorder(layout, self._number, spec.echo)
        self._preparation = Preparation(layout, spec, self._recorder)
        self._gatherer = FileGatherer(layout, spec, self._preparation.workdir)
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Held by the loop while it works. The ranks' own lines reach the conductor without a turn of the loop.
        self._turn = threading.Lock()
        self._conductor = Conductor(spec, self._recorder.emit) if self._number == 0 else None
        self._hub_ports = [spec.position.hub_port] if spec.position.hub_port else hub_ports(spec.token)
        self._links: list[Link] = []
        self._linked = threading.Event()
        module, name = _LAUNCHERS[spec.launcher]
        self._new_launcher: type[Launcher] = getattr(importlib.import_module(module, __package__), name)
        self._launcher: Launcher | None = None
        self._service: Service | None = None
        self._preloads: Preloads | None = None
        self._reported_bytes, self._reported_at = 0, 0.0
        # None while the job runs; then whether node 0 said that all launches had been made.
        self._finished: bool | None = None
        self._terminated = False

    def run(self) -> int:
        """Runs the job to its end, stays until the files are fetched, and returns the agent's exit code."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.excepthook = lambda failure: self._post(self._crash, failure.exc_value)
        (self._layout.out / "diagnostics").mkdir(exist_ok=True)
        self._recorder.emit(NodeStarted(self._number, socket.gethostname(), str(self._preparation.workdir)))
        self._post(self._accept_nodes if self._conductor else lambda: background(self._connect_to_node_0))
        background(self._prepare)
        while self._finished is None:
            self._run_loop_once()
        code = self._wind_down()
        self._linger()
        return code

    def _post(self, work: Callable[..., object], *arguments: object) -> None:
        self._work.put(functools.partial(work, *arguments))  # type: ignore[arg-type]

    def _run_loop_once(self) -> None:
        try:
            work = None
            with contextlib.suppress(queue.Empty):
                work = self._work.get(timeout=0.1 if self._conductor else 0.3)
            with self._turn:
                if work:
                    work()
                if self._conductor and self._finished is None:
                    self._conductor.tick()
            self._report_output()
            if self._layout.stop.exists():
                self._leave(NodeStopped(self._number))
        except Exception as error:
            self._crash(error)

    def _crash(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        if self._finished is None:
            self._finished = False
            message = f"the agent failed on node {self._number}: {error}"
            self._recorder.emit(Fault(Reason.NO_EVIDENCE, message, self._number, excerpt=text))

    def _on_sigterm(self, *_: object) -> None:
        self._terminated = True
        self._post(self._leave, NodeStopped(self._number))

    def _leave(self, why: NodeStopped | PeerLost | Fault) -> None:
        """Ends this node's part before the job's end, and records why."""
        if self._finished is None:
            self._finished = False
            self._recorder.emit(why)

    # Reaching node 0.

    def _accept_nodes(self) -> None:
        """Makes this node, which is node 0, the one that all nodes report to."""
        position, conductor = self._spec.position, self._conductor
        assert conductor
        conductor.join(0, position.address, lambda order: self._post(self._obey, order))
        self._linked.set()

        def admit(hello: Message, link: Link) -> None:
            node = hello["node"]
            if "rank" in hello:
                self._listen_to_rank(link, node, hello["rank"], hello["group"])
                return
            self._links.append(link)
            self._post(conductor.join, node, hello["address"], link.send)
            link.listen(lambda heard: self._post(conductor.hear, node, heard), lambda: self._post(conductor.lose, node))

        if position.hub_fd is not None:
            serve(socket.socket(fileno=position.hub_fd), self._spec.token, admit, greets=True)
        elif self._spec.max_nodes > 1:
            listener = listen_on_any("::" if ":" in position.address else "0.0.0.0", self._hub_ports)
            serve(listener, self._spec.token, admit, greets=True)

    def _connect_to_node_0(self) -> None:
        position = self._spec.position
        try:
            link = dial(position.hub_address, self._hub_ports, self._spec.token, self._spec.start_timeout)
        except OSError as error:
            hub = f"{position.hub_address} port {self._hub_ports[0]}"
            message = f"node {self._number} cannot reach node 0 at {hub}: {error}"
            self._post(self._leave, Fault(Reason.NETWORK, message, self._number))
            return
        link.send({"token": self._spec.token, "node": self._number, "address": position.address})
        self._links.append(link)
        self._linked.set()
        link.listen(
            lambda order: self._post(self._obey, order), lambda: self._post(self._leave, PeerLost(self._number, 0))
        )

    def _open_line(self, rank: int, group: str) -> socket.socket | None:
        """Returns a connection by which a rank's pytest reaches the conductor. With None, it goes through here."""
        if self._spec.world_size > _MOST_LINES:
            return None
        if self._conductor:
            ours, theirs = socket.socketpair()
            self._listen_to_rank(Link(ours), 0, rank, group)
            return theirs
        try:
            return dial_again(self._links[0], self._spec.token, {"node": self._number, "rank": rank, "group": group})
        except OSError:
            return None

    def _listen_to_rank(self, line: Link, node: int, rank: int, group: str) -> None:
        def hear(message: Message) -> None:
            with self._turn:
                if self._conductor and self._finished is None:
                    self._conductor.hear(node, {**message, "rank": rank, "group": group, "answer": line.answer})

        line.listen(hear, line.hang_up)

    def _tell(self, message: Message) -> None:
        """Sends a message to the conductor on node 0, as soon as there is a connection."""
        self._linked.wait()
        if self._conductor:
            self._post(self._conductor.hear, 0, message)
        else:
            self._links[0].send(message)

    def _report_output(self) -> None:
        """Tells node 0 now and then that there is new output, so that `silence-timeout` does not pass."""
        written, now = self._recorder.written, time.monotonic()
        if (self._launcher or self._service) and written != self._reported_bytes and now - self._reported_at >= 0.2:
            self._reported_bytes, self._reported_at = written, now
            self._tell({"type": "output"})

    # Following node 0's orders.

    def _prepare(self) -> None:
        self._gatherer.note_existing_files()
        try:
            self._preparation.run()
        except NotReady as failure:
            if self._finished is None:  # else the wind-down killed it
                self._recorder.emit(failure.fault)
                self._tell({"type": "not-ready"})
        else:
            self._tell({"type": "ready"})

    def _obey(self, order: Message) -> None:
        kind = order["type"]
        if self._finished is not None:
            return
        if kind == "end":
            self._finished = order["finished"]
        elif kind == "serve":
            self._service = Service(self._context(), job_environment(self._context(), order))
        elif kind == "await-readiness" and self._service:
            background(self._service.await_readiness)
        elif kind == "freeze-service" and self._service:
            background(self._freeze_service, self._service, order["with_stacks"])
        elif kind == "launch" and (self._spec.elastic or self._number < self._spec.nodes_with_ranks):
            self._launch(order)
        elif kind == "for-launcher" and self._launcher:
            self._launcher.hear(order)
        elif kind in ("freeze", "kill"):
            background(self._stop_ranks, kind, self._launcher)
        for rank in self._launcher.running() if self._launcher else []:
            if kind == "barrier-open" and rank.channel and rank.number not in order.get("answered", ()):
                rank.channel.send(order)
            elif kind == "blocked?" and rank.number in order["ranks"]:
                background(rank.report_blockage)
            elif kind == "regroup" and rank.group == order["group"]:
                background(rank.kill)

    def _launch(self, order: Message) -> None:
        if self._launcher:
            self._launcher.kill()
        launcher = self._new_launcher(self._context(), order)
        launcher.start()
        self._launcher = launcher

    def _context(self) -> NodeContext:
        prepared = self._preparation
        workdir = prepared.workdir / self._spec.working_directory
        self._preloads = self._preloads or Preloads(self._layout, self._spec, self._recorder, prepared.sources, workdir)
        return NodeContext(
            self._layout,
            self._spec,
            self._recorder,
            prepared.workdir,
            prepared.env,
            self._tell,
            prepared.sources,
            prepared.driver_cuda,
            self._preloads,
            self._open_line,
        )

    def _freeze_service(self, service: Service, with_stacks: bool) -> None:
        service.freeze(with_stacks)
        self._tell({"type": "service-frozen"})

    def _stop_ranks(self, phase: str, launcher: Launcher | None) -> None:
        if launcher and phase == "freeze":
            launcher.freeze()
            record_gpus(self._layout)
        elif launcher:
            launcher.kill()
        self._tell({"type": "did", "phase": phase})

    # Ending the job.

    def _wind_down(self) -> int:
        """Kills all that still runs, gathers the files, seals the folder, and returns the exit code."""
        for link in self._links:
            link.hang_up()
        if self._launcher:
            self._launcher.kill()
        if self._service:
            self._service.stop()
        if self._preloads:
            self._preloads.close()
        code = self._exit_code()
        if code and not (self._layout.out / "diagnostics" / "nvidia-smi.txt").exists():
            record_gpus(self._layout)
        survivors = kill_marked(NODE_MARK, str(self._layout.root))
        ranks = self._launcher.ranks if self._launcher else []
        reports = [report for rank in ranks if rank.group == ranks[-1].group for report in rank.pytest_reports()]
        self._recorder.emit(self._gatherer.gather(reports))
        gaps = self._recorder.gaps + self._gatherer.gaps()
        self._recorder.seal(NodeEnded(self._number, bool(self._finished), gaps, bool(survivors)))
        return 128 - code if code < 0 else code

    def _exit_code(self) -> int:
        """Returns the code of the first rank that did not pass, or else 0 if the job was finished."""
        ranks = self._launcher.ranks if self._launcher else []
        for code in [rank.exit_code for rank in ranks]:
            if code != 0:
                return 1 if code is None else code
        return 0 if self._finished else 1

    def _linger(self) -> None:
        """Waits until the files are fetched. Node 0 also stays until each node has heard that the job is over."""

        def all_told() -> bool:
            while not self._work.empty():
                self._run_loop_once()
            joined = self._conductor is None or self._conductor.all_joined()
            return joined and all(link.closed.is_set() for link in self._links)

        def released() -> bool:
            all_told()
            return self._terminated or self._layout.release.exists()

        wait_until(lambda: self._terminated or all_told(), 3)
        wait_until(released, self._spec.linger, interval=0.05)
