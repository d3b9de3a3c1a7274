"""Runs each node as a container on this machine, whose folder the runner reads as it does any local node's."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import muster
from muster.agent import boot, events
from muster.agent.containers.docker import Docker
from muster.agent.containers.engine import EngineError, first_engine
from muster.agent.downloads import MOUNTED_AT
from muster.agent.events import Fault, Notice
from muster.agent.reasons import Reason
from muster.core.console.screen import has_terminal
from muster.core.errors import BadInput, InfrastructureError, Problem
from muster.core.files import private_folder, write_atomically
from muster.core.threads import in_background
from muster.model.backend import Launch, Payload, Sink
from muster.platforms.local.backend import LocalBackend
from muster.platforms.local.containers.inventory import (
    answering_engines,
    as_infrastructure_error,
    engine_behind,
    programs_for,
)
from muster.platforms.local.containers.layout import container_name, containers_of, read_mounts, share_out, usable_gpus
from muster.platforms.local.containers.order import LOGINS, Order, end_of, news_of
from muster.platforms.local.downloads import make_folders
from muster.platforms.local.jobs import LocalJob, runs_in, start_in


class ContainerBackend(LocalBackend):
    """The Backend that has a starter run a container for each node."""

    def check(self, launch: Launch) -> None:
        read_mounts(launch.cell)
        usable_gpus(launch.cell)
        node_type = launch.cell.node_type
        engine = choose_engine(node_type.container or "")
        with as_infrastructure_error():
            refused = list(engine.refusals(node_type.options.get("container-args", ())))
        if refused:
            raise BadInput(*(Problem(f"`container-args`: {each}", node_type.place) for each in refused))

    def _start_nodes(self, launch: Launch, job: LocalJob) -> None:
        cell, spec = launch.cell, launch.spec_with_downloads(MOUNTED_AT)
        engine, gpus, mounts = choose_engine(cell.node_type.container or ""), usable_gpus(cell), read_mounts(cell)
        # The files can be read without the container. It stays only so that `job shell` can enter it.
        job.node(0).spec.write_bytes(replace(spec, linger=spec.linger if cell.job.settings.keep else 0).to_json())
        news_of(job).write_bytes(b"".join(Notice(each).to_line() for each in mounts.left_out))
        logins = str(LocalJob(cell.registry_logins).folder / LOGINS) if cell.registry_logins else None
        if launch.downloads_name:
            last_user = {"program": engine.program, "image": cell.job.workload.main_image()}
            write_atomically(make_folders(launch).last_user, json.dumps(last_user))
        shares = share_out(gpus, spec.max_nodes, cell.gpus)
        Order(engine.program, containers_of(launch, shares, mounts.made), logins, gpus).save(job)
        # It starts in another folder, and still has to find this muster and this job.
        paths = [str(Path(muster.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TMPDIR": str(private_folder().parent)}
        start_in(job.folder, [sys.executable, "-m", f"{__package__}.starter", job.name], env, "starter.log")

    @contextlib.contextmanager
    def observe(self, launch: Launch, payload: Payload, sink: Sink) -> Iterator[None]:
        leaving = threading.Event()
        in_background(_pass_on_news, LocalJob(launch.name), sink, leaving)
        try:
            with super().observe(launch, payload, sink):
                yield
        finally:
            leaving.set()

    def _is_alive(self, job: LocalJob, number: int) -> bool:
        if end_of(job, number).exists():
            return False
        if runs_in(job.folder):
            return True
        # The starter is gone, so only the engine knows, and it is asked sparingly.
        time.sleep(0.5)
        with contextlib.suppress(EngineError):
            order = Order.of(job)
            return bool(order and engine_behind(order.program).is_running(container_name(job.name, number)))
        return False

    def _give_up(self, job: LocalJob, number: int, why: str) -> Fault:
        if job.was_deleted():
            return Fault(Reason.CANCELLED, "the job was deleted while it ran", number, gone=True)
        with contextlib.suppress(OSError):
            if not why and isinstance(fault := events.from_dict(json.loads(end_of(job, number).read_bytes())), Fault):
                return fault
        message = f"the container of node {number} is gone: {why or 'it was killed, or its folder removed'}"
        return Fault(Reason.NODE_LOST, message, number, gone=True)

    def diagnose(self, launch: Launch) -> dict[str, str]:
        logs = sorted(LocalJob(launch.name).folder.glob("*.log"))
        return {log.name: text for log in logs if (text := log.read_text(errors="replace"))}

    def shell(self, launch: Launch, node: int, command: list[str]) -> int:
        name = container_name(launch.name, node)
        engines, _ = answering_engines(launch.cell.node_type.container or "")
        with as_infrastructure_error():
            engine = next((each for each in engines if each.is_running(name)), None)
        if engine is None:
            raise BadInput(f"node {node} of job {launch.name} has no running container")
        argv = ["sh", "-c", boot.ENTER, str(boot.LAYOUT.rank_environment), *(command or boot.SOME_SHELL)]
        return subprocess.call(engine.exec_command(name, argv, terminal=has_terminal()))


def choose_engine(wanted: str) -> Docker:
    """Returns the engine that a node type's `container` means here. Raises InfrastructureError if none answers."""
    try:
        return first_engine(programs_for(wanted), engine_behind)
    except EngineError as error:
        fix = "Install or start one, for the user who runs muster"
        raise InfrastructureError(error.reason, f"containers need an engine, but {error}. {fix}") from error


def _pass_on_news(job: LocalJob, sink: Sink, leaving: threading.Event) -> None:
    with news_of(job).open("rb") as news:
        while True:
            is_last = not runs_in(job.folder) or job.node(0).began.exists()
            for line in news.readlines():
                sink.emit(events.from_dict(json.loads(line)))
            if is_last or leaving.wait(0.05):
                return
