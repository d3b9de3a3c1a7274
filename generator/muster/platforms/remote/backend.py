"""Runs muster's own jobs in a pool of SSH hosts or Slurm nodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from muster.agent.events import Notice
from muster.config.container_keys import note_on_unused_image
from muster.core.errors import BadInput, InfrastructureError
from muster.core.ownership import JOB
from muster.model.backend import Launch, Payload, Sink
from muster.platforms.remote.observer import PoolObserver, pool_of, stored_members
from muster.platforms.remote.orders import enter_script
from muster.platforms.remote.site import Site
from muster.platforms.streaming.threads import ObserverThreads


class RemoteBackend:
    """The Backend that has each node's keeper start an agent. A node gets the job once it is observed."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def check(self, launch: Launch) -> None:
        self._site.check(launch)

    def submit(self, launch: Launch, payload: Payload) -> None:
        with suppress(InfrastructureError):  # this only saves time: the observer sees to it in any case
            self._site.announce(launch, pool_of(launch))

    @contextmanager
    def observe(self, launch: Launch, payload: Payload, sink: Sink) -> Iterator[None]:
        if unused := [f"`{key}`" for key in launch.cell.job.settings.options if key != "mounts"]:
            sink.emit(Notice(f"the job runs without its {', '.join(unused)}, which only Kubernetes reads"))
        if note := note_on_unused_image(launch.cell):
            sink.emit(Notice(note))
        with ObserverThreads(sink) as threads:
            threads.spawn(PoolObserver(threads, self._site, launch, payload).run)
            yield

    def diagnose(self, launch: Launch) -> dict[str, str]:
        lines = [
            f"node {number}: {each.name} at {each.address}\n" for number, each in enumerate(stored_members(launch))
        ]
        return {"nodes.txt": f"pool {pool_of(launch)}\n{''.join(lines)}"}

    def hold(self, launch: Launch, until: int) -> None:
        self._site.hold(launch, pool_of(launch), until)

    def shell(self, launch: Launch, node: int, command: list[str]) -> int:
        for job in self._site.jobs({JOB: launch.name}):
            for member in self._site.pools.members(job.pool)[node : node + 1]:
                script = enter_script(self._site.workdir, job.pool, job.name, command)
                shell, routed = self._site.route(job.pool, member, script, terminal=True)
                return shell.interact(routed)
        raise BadInput(f"node {node} of {launch.name} is not running. `keep: 30m` holds a failed job's nodes")
