"""The process that a keeper starts in place of a job's agent. It fetches the image, and runs the agent in a container.

The runner says what it wants in the job's record, under `container`.
"""

from __future__ import annotations

import os
import shlex
import subprocess
from dataclasses import replace

from ..boot import ENTER, LAYOUT, SOME_SHELL
from ..downloads import MOUNTED_AT
from ..events import Event, Fault, Notice
from ..follow import EVENTS
from ..keeper.folders import STARTER_MARK, JobFolder
from ..process import mark_descendants
from ..reasons import Reason
from .arguments import exposes_all_gpus, mount_refusal, refusals
from .choice import choose_engine
from .docker import Docker
from .engine import SHARED, Container, Engine, EngineError, Mount, fault_of_early_end
from .gpus import SELECTORS
from .unconfined import UnconfinedEngine


class Starter:
    """Runs one job's container on this machine. If that ends early, it leaves the keeper a Fault that says why."""

    def __init__(self, job: JobFolder) -> None:
        self._job, self._record = job, job.record()
        self._order = self._record["container"]
        self._auths = self._order.pop("auths", {})
        job.update(self._record)

    def run(self) -> None:
        job, node = self._job, self._record["node"]
        # What podman leaves running for all of a user's containers must not be killed with this job.
        del os.environ[STARTER_MARK]
        try:
            engine = choose_engine(self._order["engines"], job.images, job.temp)
            code = self._run_to_end(engine, self._prepare(engine))
            said = job.log.read_text(errors="replace")
            began, arguments = job.layout.began.exists(), self._order["arguments"]
            fault = fault_of_early_end(node, self._order["image"], code, said, began=began, arguments=arguments)
        except EngineError as error:
            fault = Fault(error.reason, str(error), node)
        job.last_word.write_bytes(replace(fault, gone=False).to_line())

    def _prepare(self, engine: Engine) -> Container:
        job, container = self._job, self._describe(engine)
        if isinstance(engine, UnconfinedEngine):
            mark_descendants(STARTER_MARK, str(job.path))
            engine.make_folders(container)
        container = replace(container, image=engine.fetch(container.image, self._auths, job.path, self._tell))
        if isinstance(engine, Docker):
            job.note_container(engine.program, container.image)
        inner = ["sh", "-c", ENTER, str(LAYOUT.rank_environment)]
        with_terminal, without = (shlex.join(engine.enter_command(container, inner, terminal=t)) for t in (True, False))
        job.enter.write_text(
            f"export {STARTER_MARK}={shlex.quote(str(job.path))}\n"
            f"[ $# -gt 0 ] || set -- {shlex.join(SOME_SHELL)}\n"
            f'if [ -t 0 ] && [ -t 1 ]; then exec {with_terminal} "$@"; fi\nexec {without} "$@"\n'
        )
        return container

    def _describe(self, engine: Engine) -> Container:
        order, env = self._order, dict(self._record["env"])
        refused = list(refusals(order["arguments"], shares_gpus=order["gpus"], engine=engine.name))
        if isinstance(engine, Docker):
            refused = refused or list(engine.refusals(order["arguments"]))
            if order["gpus"] and exposes_all_gpus(order["arguments"]) and os.environ.keys() & SELECTORS:
                self._tell(Notice("`--privileged` in `container-args` also shows the job the GPUs that `init` hides"))
        if refused:
            raise EngineError(f"`container-args` for {engine.name}: {refused[0]}", Reason.CONTAINER_ARGS)
        mounts = [Mount(**each) for each in order["mounts"]]
        for mount in mounts:
            why = mount_refusal(mount.source, mount.target) if os.path.exists(mount.source) else "there is no such path"
            if why:
                raise EngineError(f"{mount.source} cannot be mounted at {mount.target}: {why}")
        if "MUSTER_SHARED" in env:
            mounts.append(Mount(env["MUSTER_SHARED"], SHARED))
            env["MUSTER_SHARED"] = SHARED
        if self._record.get("shares_downloads"):
            mounts.append(Mount(str(self._job.downloads), MOUNTED_AT))
        if "GLOO_SOCKET_IFNAME" in os.environ:
            env["GLOO_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
        return Container(
            name=f"{self._job.name}-{self._record['node']}",
            image=order["image"],
            folder=str(self._job.path),
            labels=self._record["tags"] | self._job.labels,
            env=env,
            mounts=mounts,
            gpus=engine.gpus() if order["gpus"] or "SLURM_STEP_GPUS" in os.environ else (),
            arguments=order["arguments"],
        )

    def _run_to_end(self, engine: Engine, container: Container) -> int:
        client = subprocess.Popen(engine.run_command(container))
        while self._job.is_wanted():
            try:
                return client.wait(1)
            except subprocess.TimeoutExpired:
                pass
        # Its folder may be gone, and with it the note by which anyone else would find the container.
        if isinstance(engine, Docker) and not self._job.layout.spec.exists():
            engine.remove_containers(self._job.labels)
        raise EngineError("the job's folder was removed", Reason.NODE_LOST)

    def _tell(self, event: Event) -> None:
        self._job.layout.out.mkdir(exist_ok=True)
        with (self._job.layout.out / EVENTS).open("ab") as events:
            events.write(event.to_line())
