"""Runs mpirun on node 0 and its daemons on the others, and starts each rank when its stub reports."""

from __future__ import annotations

import json
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Mapping

from ..events import Fault, LaunchBroke, LauncherSaid
from ..launchers import Launcher
from ..links import Link, Message, listen_on, serve
from ..preparation import SHELL_STATE
from ..process import Process
from ..rank import NodeContext, Wiring
from ..reasons import Reason, how_it_ended, signal_of
from ..scripts import script
from ..threads import background, wait_until
from . import mpirun
from .ranks import MpiRank

_SECONDS_TO_CLEAN_UP = 3
_SECONDS_TO_EXPLAIN = 5


class Mpi(Launcher):
    """One node's part in one run of mpirun.

    The launchers tell each other, through node 0, where they listen, which daemons to start and when those are done.
    """

    def __init__(self, context: NodeContext, order: Message) -> None:
        super().__init__(context, order)
        self._spec, self._node, self._group = context.spec, context.spec.position.node, order["group"]
        self._hosts = mpirun.host_names(order["hosts"][: context.spec.nodes_with_ranks])
        self._folder = context.layout.scratch / f"mpi-{self._group}"
        self._helper_env = {**mpirun.environment(self._env, self._folder), "MUSTER_MPI": str(self._folder)}
        self._helpers: list[Process] = []
        self._stubs: list[Link] = []
        self._rsh_stubs: dict[int, Link] = {}
        self._mpi_ranks: list[MpiRank] = []
        self._ports: dict[int, int] = {}
        self._killed = threading.Event()

    def start(self) -> None:
        self._folder.mkdir(mode=0o700)
        stub = shlex.join([sys.executable, "-I", "-S", script("mpi_stub")])
        for role, name in {"rsh": mpirun.RSH, "rank": "muster-rank"}.items():
            (self._folder / name).write_text(f'#!/bin/sh\nexec {stub} {role} "$@"\n')
            (self._folder / name).chmod(0o700)
        self._listener = listen_on("127.0.0.1", 0)
        serve(self._listener, self._spec.token, self._serve_stub)
        self._write_stub_settings([])
        if self._node == 0:
            self._tell({"type": "launcher-started"})
        self._send(0, {"listens": self._listener.getsockname()[1]})
        background(self._await_first_rank)

    def hear(self, order: Message) -> None:
        if self._closed or order["group"] != self._group:
            return
        if "listens" in order:
            self._ports[order["from"]] = order["listens"]
            if len(self._ports) == self._spec.nodes_with_ranks:
                background(self._run_mpirun)
        elif "daemon" in order:
            background(self._run_daemon, order["daemon"].replace(order["root"], str(self._context.layout.root)))
        elif "daemon_ended" in order:
            self._rsh_stubs[order["from"]].send({"exit_code": order["daemon_ended"]})

    def kill(self) -> None:
        self.freeze()
        if self._node == 0 and (said := "".join(each.tail() for each in self._helpers)):
            self._context.recorder.emit(LauncherSaid(self._group, said))
        super().kill()
        self._killed.set()
        self._listener.close()
        for rank in self._mpi_ranks:
            rank.close()
        for stub in self._stubs:
            stub.hang_up()
        # Left to end by themselves, the daemons remove their own files.
        wait_until(lambda: all(each.poll() is not None for each in self._helpers), _SECONDS_TO_CLEAN_UP)
        for helper in self._helpers:
            helper.signal(signal.SIGKILL)
        self._helpers.clear()

    def _write_stub_settings(self, ports_by_rank: list[int]) -> None:
        settings = {"token": self._spec.token, "port": self._listener.getsockname()[1], "env": self._helper_env}
        (self._folder / "stubs.json").write_text(json.dumps({**settings, "ports_by_rank": ports_by_rank}))

    def _await_first_rank(self) -> None:
        """Ends the job if no rank comes. mpirun waits for ever for a daemon that cannot reach it."""
        seconds = self._spec.launch_timeout
        if not self._killed.wait(seconds) and not self.ranks:
            message = f"mpirun had started no rank on node {self._node} after `start-timeout` ({seconds:g}s)"
            self._give_up(message, "".join(each.tail() for each in self._helpers))

    def _run_mpirun(self) -> None:
        spec = self._spec
        if len(self._hosts) < len(self._ports):  # one daemon starts the stubs of all nodes
            self._write_stub_settings([self._ports[rank // spec.processes] for rank in range(spec.world_size)])
        try:
            command = mpirun.command(spec, self._hosts, self._helper_env, self._folder, self._context.root)
        except (mpirun.NoMpirun, OSError) as error:
            self._give_up(str(error), "")
            return
        code, output = self._run("mpirun", [*command, "/bin/sh", "-c", 'exec "$MUSTER_MPI/muster-rank"'])
        if not self.ranks:
            self._give_up(f"mpirun {how_it_ended(code)} before it had started the ranks", output)
        elif blamed := mpirun.complaint(output):
            self._break(f"rank {blamed[0]} {blamed[1]}", blamed[0], output)
        elif code:
            self._break(f"mpirun {how_it_ended(code)}", None, output, secondary=not signal_of(code))
        self._tell({"type": "launcher-ended"})

    def _run_daemon(self, command: str) -> None:
        code, output = self._run(f"mpi-daemon-node-{self._node}", ["/bin/sh", "-c", command])
        what = f"mpirun's daemon on node {self._node} {how_it_ended(code)}"
        if not self.ranks:
            self._give_up(f"{what} before it had started the ranks. Every node needs the same MPI, at one path", output)
        elif signal_of(code):
            self._break(what, None, output)
        elif code:
            self._send(0, {"daemon_ended": code})
            self._break_unless_explained(what, output)
        else:
            self._send(0, {"daemon_ended": 0})

    def _run(self, name: str, command: list[str]) -> tuple[int, str]:
        """Runs mpirun or a daemon to its end, and returns its exit code and its last lines."""
        recorder = self._context.recorder

        def log(data: bytes) -> None:
            # What it says of being stopped would only mislead.
            recorder.log(f"{'diagnostics' if self._killed.is_set() else 'logs'}/{name}.log", data)

        with self._lock:
            if self._closed:
                return 0, ""
            recorder.log(f"diagnostics/{name}.log", os.fsencode(f"$ {shlex.join(command)}\n"))
            self._helpers.append(process := Process(command, self._helper_env, self._context.root, log))
        code = process.wait()
        process.drain(1)
        return code, process.tail()

    def _serve_stub(self, hello: Message, stub: Link) -> None:
        self._stubs.append(stub)
        if hello["role"] == "rank":
            self._start_for(hello, stub)
            return
        words = hello["arguments"]
        at = next(index for index, word in enumerate(words) if word in self._hosts)
        node = self._hosts.index(words[at])
        self._rsh_stubs[node] = stub
        self._send(node, {"daemon": " ".join(words[at + 1 :]), "root": str(self._context.layout.root)})

    def _start_for(self, hello: Message, stub: Link) -> None:
        rank = MpiRank(self._context, self._group, hello["rank"], stub, self._rank_environment(hello["env"]), self)
        self._mpi_ranks.append(rank)
        if hello["cpus"]:
            os.sched_setaffinity(0, hello["cpus"])  # only this thread's, from which the rank inherits its binding
        # Open MPI gives each rank a terminal. Python has no need of one, and its tools would print differently.
        terminal = hello["terminal"] and not re.search("python|pytest", self._spec.role().script or "")
        wiring = Wiring(rank.line.descriptors, terminal, rank.on_exit)
        started = self._start_rank(hello["rank"], self._group, self._spec.world_size, rank.line.env, wiring)
        if started:
            rank.watch(started)

    def _rank_environment(self, from_mpirun: Mapping[str, str]) -> dict[str, str]:
        """Returns this node's own variables, with those that mpirun has set for the rank."""
        # Open MPI puts its own folder first on PATH, where it could hide the job's Python.
        given = {name: value for name, value in from_mpirun.items() if name not in ("PATH", *SHELL_STATE)}
        if "MPIR_CVAR_CH3_INTERFACE_HOSTNAME" in given:  # the peers connect to this name
            given["MPIR_CVAR_CH3_INTERFACE_HOSTNAME"] = self._spec.position.address
        # A waiting rank spins, and would keep the processor from the one that it waits for.
        crowded = self._spec.world_size // len(self._hosts) > _processors()
        yielding = {"OMPI_MCA_mpi_yield_when_idle": "1"} if crowded else {}
        return {**yielding, **self._env, **given, "MUSTER_MPI": str(self._folder)}

    def aborted(self, rank: int) -> None:
        self._break(f"rank {rank} {mpirun.ABORTED}", rank)

    def lost_stub(self, rank: int) -> None:
        self._break_unless_explained(f"mpirun or its daemon on node {self._node} ended while rank {rank} ran")

    def _break_unless_explained(self, message: str, output: str = "") -> None:
        """Fails the launch, but first gives mpirun the time to end and to say why."""
        # Then it is for mpirun to say. Node 0 may also have ended the job, and this node not yet have heard of that.
        all_ended = sum(rank.exit_code is not None for rank in self.ranks) == self._spec.processes
        if not (self._closed or all_ended):
            self._context.recorder.emit(LaunchBroke(self._group, message, None, output, secondary=True))
            if not self._killed.wait(_SECONDS_TO_EXPLAIN) and not self._closed:
                self._tell({"type": "launch-broke", "message": message})

    def _break(self, message: str, rank: int | None, output: str = "", secondary: bool = False) -> None:
        if not self._closed:
            self._context.recorder.emit(LaunchBroke(self._group, message, rank, output, secondary))
            self._tell({"type": "launch-broke", "message": message})

    def _give_up(self, message: str, output: str) -> None:
        """Ends the whole job, since another launch would fail in the same way."""
        if not self._closed:
            self._context.recorder.emit(Fault(Reason.LAUNCHER, message, self._node, excerpt=output))
            self._tell({"type": "launcher-failed"})

    def _send(self, node: int, message: Message) -> None:
        self._tell({"type": "for-launcher", "to": node, "from": self._node, **message})

    def _tell(self, message: Message) -> None:
        self._context.tell({**message, "group": self._group})


def _processors() -> int:
    # The agent's first thread is bound to nothing but what its container or its caller allows.
    return len(os.sched_getaffinity(os.getpid())) if sys.platform == "linux" else os.cpu_count() or 1
