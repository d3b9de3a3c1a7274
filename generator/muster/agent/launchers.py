"""Starts a node's ranks for one launch: by itself, or as torchrun asks for them."""

from __future__ import annotations

import functools
import itertools
import os
import re
import signal
import sys
import threading
from collections.abc import Mapping

from .events import Fault
from .links import Link, Message, is_listening, listen_on, serve
from .preloading import ForkServer
from .preparation import python_of
from .process import Process
from .rank import Assignment, NodeContext, Rank, Wiring
from .reasons import Reason
from .scripts import script
from .threads import background, for_each, wait_until

_serials = itertools.count()
_ELASTIC_SETTINGS = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=5"
_SECONDS_FOR_STORE = 1


def _with_our_variables(value: str, env: Mapping[str, str]) -> str:
    """Expands $MUSTER_... and ${MUSTER_...} in a value, and leaves all other variables as they are."""
    return re.sub(r"\$(MUSTER_\w+)|\$\{(MUSTER_\w+)\}", lambda found: env.get(found[1] or found[2], found[0]), value)


def job_environment(context: NodeContext, order: Message) -> dict[str, str]:
    """Returns the variables for a node's ranks and its service. `order` is node 0's order to start them."""
    hosts, port = order["hosts"], str(order["spare_port"])
    env = {**context.env, "MUSTER_HOSTS": ",".join(hosts), "MUSTER_FIRST_HOST": hosts[0], "MUSTER_PORT": port}
    # Some are known only now, after `setup`, and a pytest job has no shell in which to pass them on.
    own = [name for name in context.spec.env if name in env and not name.startswith("MUSTER_INPUT_")]
    return env | {name: _with_our_variables(env[name], env) for name in own}


class Launcher:
    """Starts and stops a node's ranks for the launchers `plain` and `none`. `order` is node 0's order to launch."""

    def __init__(self, context: NodeContext, order: Message) -> None:
        self._context, self._order = context, order
        self._lock = threading.Lock()
        self._closed = False
        self.ranks: list[Rank] = []
        self._env = job_environment(context, order)

    def start(self) -> None:
        spec = self._context.spec
        for rank, variables in self._rank_variables().items():
            env = {**self._env, **(variables if spec.launcher == "plain" else {})}
            if self._context.preloads.in_use:  # whose imports must not hold up the node
                background(self._start_rank, rank, self._order["group"], spec.world_size, env)
            else:
                self._start_rank(rank, self._order["group"], spec.world_size, env)

    def hear(self, order: Message) -> None:
        """Takes a message from another node's launcher."""

    def running(self) -> list[Rank]:
        return [rank for rank in self.ranks if not rank.ended.is_set()]

    def freeze(self) -> None:
        """Lets no further rank start, and takes the evidence from those that run."""
        with self._lock:
            self._closed = True
        for_each(self.running(), Rank.freeze)

    def kill(self) -> None:
        self.freeze()
        for_each(self.running(), Rank.kill)

    def _rank_variables(self) -> dict[int, dict[str, str]]:
        """Returns the number of each of this node's ranks, with the variables by which PyTorch forms a group."""
        spec, node = self._context.spec, self._context.spec.position.node
        shared = {
            "WORLD_SIZE": str(spec.world_size),
            "LOCAL_WORLD_SIZE": str(spec.processes),
            "NODE_RANK": str(node),
            "GROUP_RANK": str(node),
            "MASTER_ADDR": self._order["hosts"][0],
            "MASTER_PORT": str(self._order["port"]),
        }
        ranks = enumerate(range(node * spec.ranks_per_node, (node + 1) * spec.ranks_per_node))
        return {rank: {"RANK": str(rank), "LOCAL_RANK": str(local), **shared} for local, rank in ranks}

    def _start_rank(
        self, number: int, group: str, world_size: int, env: Mapping[str, str], wiring: Wiring | None = None
    ) -> Rank | None:
        session, done = self._order["session"], self._order["done"]
        server, wiring = self._context.preloads.server_for(number, env), wiring or Wiring()
        assignment = Assignment(number, group, world_size, next(_serials), env, session, done, wiring, "", server)
        with self._lock:
            if self._closed:
                return None
            self.ranks.append(Rank(self._context, assignment))
            return self.ranks[-1]


class Torchrun(Launcher):
    """Runs torchrun with scripts/worker.py as its worker, and starts the real rank when a worker connects."""

    def start(self) -> None:
        context = self._context
        self._listener = listen_on("127.0.0.1", 0)
        self._workers: list[Link] = []
        self._process: Process | None = None
        self._may_start = threading.Event()
        serve(self._listener, context.spec.token, self._serve_worker)
        background(self._run_torchrun)

    def hear(self, order: Message) -> None:
        if order["group"] == self._order["group"]:
            self._may_start.set()

    def kill(self) -> None:
        super().kill()
        self._may_start.set()
        if self._process:
            self._process.signal(signal.SIGKILL)
        self._listener.close()
        for worker in self._workers:
            worker.hang_up()

    def _run_torchrun(self) -> None:
        context, server = self._context, self._start_fork_servers()
        env = {**self._env, "MUSTER_TOKEN": context.spec.token}
        if context.spec.elastic:
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # else a node that comes late ends the job
        worker = [sys.executable, "-I", "-S", script("worker"), str(self._listener.getsockname()[1])]
        command = [python_of(env), "-m", "torch.distributed.run", *self._options(), "--no_python", *worker]
        log = f"diagnostics/torchrun-node-{context.spec.position.node}.log"
        write = functools.partial(context.recorder.log, log)
        node_0_goes_first = bool(context.spec.preload) and not context.spec.elastic
        if node_0_goes_first and context.spec.position.node and server:
            self._may_start.wait()
        with self._lock:
            if self._closed:
                return
            self._process = Process(command, env, context.workdir, write, starter=server)
        if node_0_goes_first and not context.spec.position.node:
            self._let_others_start(forked=bool(server))
        self._await_end(self._process)

    def _let_others_start(self, forked: bool) -> None:
        """Tells the other nodes once this one's store listens. A torchrun that came earlier would sleep for 0.5 s."""
        others = range(1, self._context.spec.nodes_with_ranks)
        if forked and others:
            wait_until(lambda: is_listening(self._order["port"]), _SECONDS_FOR_STORE, interval=0.005)
        for node in others:
            self._context.tell({"type": "for-launcher", "to": node, "group": self._order["group"]})

    def _start_fork_servers(self) -> ForkServer | None:
        """Starts the ranks' servers under the variables that torchrun is expected to give.

        Returns the first, if it has PyTorch. torchrun is then forked from it too, and imports nothing itself.
        """
        preloads = self._context.preloads
        if not preloads.in_use:
            return None
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        defaults |= {"OMP_NUM_THREADS": "1"} if self._context.spec.processes > 1 else {}
        given = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
        first, *others = [
            (rank, {**defaults, **self._env, **given, **variables}, True)
            for rank, variables in self._rank_variables().items()
        ]
        for each in others:
            background(preloads.server_for, *each)
        server = preloads.server_for(*first)
        return server if server and any(each.partition(".")[0] == "torch" for each in server.modules) else None

    def _options(self) -> list[str]:
        spec, host, port = self._context.spec, self._order["hosts"][0], self._order["port"]
        options: dict[str, object] = {
            "nproc_per_node": spec.processes,
            "log_dir": self._context.layout.scratch / "torchrun",
        }
        if spec.elastic:
            waiting = f"join_timeout={int(spec.timeout) + 60},is_host={int(spec.position.node == 0)}"
            options.update(
                nnodes=f"{spec.min_nodes}:{spec.max_nodes}",
                max_restarts=spec.restarts,
                rdzv_backend="c10d",
                rdzv_id="muster",
                rdzv_endpoint=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                rdzv_conf=f"{_ELASTIC_SETTINGS},{waiting}",
                local_addr=spec.position.address,
            )
        else:
            nodes = spec.nodes_with_ranks
            options.update(nnodes=nodes, node_rank=spec.position.node, master_addr=host, master_port=port)
        return [f"--{name}={value}" for name, value in options.items()]

    def _serve_worker(self, hello: Message, worker: Link) -> None:
        self._workers.append(worker)
        env, elastic = hello["env"], self._context.spec.elastic
        env["NODE_RANK"] = env["GROUP_RANK"]
        if self._context.spec.role().pytest:
            env["MUSTER_PYTEST_STORE_PORT"] = str(self._order["store_port"])
        # torchrun's restart count differs between nodes, but each round has a port of its own.
        group = "{MASTER_ADDR}:{MASTER_PORT}/{WORLD_SIZE}".format(**env) if elastic else self._order["group"]
        rank = self._start_rank(int(env["RANK"]), group, int(env["WORLD_SIZE"]), env)
        # In a fixed job the worker is left waiting: torchrun would answer a failure by killing the evidence.
        if rank and elastic:
            worker.listen(lambda _: None, on_close=lambda: self._kill_after_a_moment(rank))
            rank.ended.wait()
            if not self._closed:
                worker.send({"exit_code": int(rank.stopped or rank.exit_code != 0)})

    @staticmethod
    def _kill_after_a_moment(rank: Rank) -> None:
        """Kills a rank that torchrun wants gone. A moment's wait lets the one at fault print its traceback."""
        if not rank.ended.wait(1):
            rank.kill()

    def _await_end(self, process: Process) -> None:
        code = process.wait()
        process.drain(1)
        spec = self._context.spec
        if self._closed or (spec.elastic and code == 0):
            return
        if not (spec.elastic and self.ranks):
            self._context.recorder.emit(self._fault(code, process.tail()))
        self._context.tell({"type": "launcher-failed"})

    def _fault(self, code: int, tail: str) -> Fault:
        node = self._context.spec.position.node
        message = f"torchrun ended with exit code {code} on node {node}"
        if "No module named 'torch" in tail:
            python = os.path.basename(python_of(self._env))
            message = (
                f"PyTorch is not installed for `{python}` on node {node}. Add it with `image`, `packages` or "
                "`setup`, or set `launcher: plain`, which gives the same variables without it"
            )
        return Fault(Reason.LAUNCHER, message, node, excerpt=tail)
