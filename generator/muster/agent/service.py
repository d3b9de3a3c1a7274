"""Runs a job's `serve` script on one node, and its `ready` script on node 0."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from .events import Notice, ServiceEnded
from .inspection import Inspector
from .process import Process, shell
from .rank import NodeContext
from .spec import Role
from .threads import background, pause
from .witness import Witness

_SECONDS_TO_OBEY_SIGTERM = 5
_SECONDS_BETWEEN_LOOKS = 0.2


class Service:
    """One node's service. Making the object starts it, and a thread tells node 0 if it ends by itself.

    A script that succeeds and leaves processes running, as `ray start` does, has ended once they all have.
    """

    def __init__(self, context: NodeContext, env: Mapping[str, str]) -> None:
        self._context, self._env = context, env
        self._node, script = context.spec.position.node, context.spec.serve or ""
        spec = replace(context.spec, roles=[Role(1, script)])
        self._inspector = Inspector(context.layout, spec, "service")
        self._witness = Witness(context.layout, spec, context.sources, "service", context.driver_cuda)
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._outlasted = False
        self._probe: Process | None = None
        self._last_probe = ""
        log = self._log = f"logs/service-node-{self._node}.log"
        hooked = self._inspector.environment(self._witness.environment(env))
        context.recorder.log(log, b"")
        self._process = Process(shell(script, env), hooked, context.root, lambda data: context.recorder.log(log, data))
        background(self._watch)
        context.tell({"type": "service-started"})

    def await_readiness(self) -> None:
        """Repeats `ready` until it succeeds, and then tells node 0. It gives up when the service is over."""
        context, began = self._context, time.monotonic()
        while context.spec.ready and not self._over.is_set():
            self._probe = probe = Process(
                shell(context.spec.ready, self._env), self._env, context.root, self._log_probe
            )
            code = probe.wait()
            probe.drain(0.5)
            if code == 0:
                self._probe, self._last_probe = None, ""
                break
            self._last_probe = f"{probe.tail().rstrip()}\n[it exited with code {code}]".lstrip()
            pause(began, _SECONDS_BETWEEN_LOOKS)
        if not self._notice_end():
            context.tell({"type": "service-ready"})

    def freeze(self, with_stacks: bool) -> None:
        """Takes the coverage from a service that is about to be stopped. From now on its end is no failure."""
        self._notice_end()
        with self._lock:
            self._outlasted |= not self._over.is_set()
            self._over.set()
        if with_stacks and (stacks := self._inspector.stacks()):
            self._context.recorder.log("diagnostics/service-stacks.txt", stacks.encode(errors="replace"))
        self._inspector.save_coverage()

    def stop(self) -> None:
        """Ends all of the service's processes, and records what they were seen to run."""
        context = self._context
        if not self._over.is_set():
            self.freeze(with_stacks=False)
        gap = self._inspector.unmeasured(still_running=True) if self._inspector.saw_python() else ""
        tail = context.with_short_paths(self._process.tail())
        self._inspector.terminate_all(self._process, self._inspector.all_gone, _SECONDS_TO_OBEY_SIGTERM)
        self._process.drain(1)
        if gap:
            context.recorder.emit(Notice(f"the coverage of the service on node {self._node} is incomplete: {gap}"))
        probe = context.with_short_paths(self._last_probe or (self._probe.tail() if self._probe else ""))
        context.recorder.emit(
            ServiceEnded(self._node, self._outlasted, tail, probe, self._witness.pythons(), self._log)
        )

    def _log_probe(self, data: bytes) -> None:
        self._context.recorder.log("diagnostics/ready.log", data)

    def _watch(self) -> None:
        while not self._notice_end():
            self._over.wait(_SECONDS_BETWEEN_LOOKS)

    def _notice_end(self) -> bool:
        """Tells node 0 once if the service has ended by itself. Returns whether it is over, for any reason."""
        with self._lock:
            code = None if self._over.is_set() else self._process.poll()
            if code or (code == 0 and self._inspector.all_gone()):
                self._over.set()
                self._context.tell({"type": "service-ended", "exit_code": code})
            return self._over.is_set()
