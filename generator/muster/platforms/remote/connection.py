"""Connects to one member of a pool, through the `attach` verb of its keeper's code."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from muster.agent.downloads import MOUNTED_AT
from muster.agent.events import Fault
from muster.agent.keeper import exit_codes
from muster.agent.keeper.folders import DOWNLOADS
from muster.agent.reasons import Reason
from muster.agent.spec import NodePosition
from muster.clients.ssh.command import MARKER, Command
from muster.core import ownership
from muster.core.errors import MusterError, TryAgain
from muster.core.threads import Stop
from muster.model.backend import Launch, Payload
from muster.platforms.remote import orders
from muster.platforms.remote.containers import container_order
from muster.platforms.remote.site import Member, Site
from muster.platforms.streaming.connection import NodeConnection, Relay
from muster.platforms.streaming.threads import ObserverThreads

# A scheduler's prolog can hold up the keepers, which then start together. A node waits for its own in turns.
_SECONDS_OF_A_TURN, _MOST_TURNS = 10, 6
_ENDINGS = {
    exit_codes.ENDINGS[exit_codes.RELEASED]: (Reason.CANCELLED, "the pool was deleted while the job ran on {}"),
    exit_codes.ENDINGS[exit_codes.EXPIRED]: (Reason.NODE_LOST, "the pool expired before {} had handed in its files"),
    exit_codes.NO_KEEPER: (Reason.NODE_LOST, "{} has restarted, or muster's processes on it were killed"),
}


class MemberConnection(NodeConnection):
    """The connection to one node. Its `fault` is set once the node itself has said that nothing more will come."""

    receiver_failed = exit_codes.FAILED

    def __init__(
        self,
        threads: ObserverThreads,
        site: Site,
        launch: Launch,
        payload: Payload,
        *,
        pool: str,
        members: Sequence[Member],
        node: int,
        relay: Relay | None,
    ) -> None:
        self._site, self._pool, self.member = site, pool, members[node]
        self.fault: Fault | None = None
        self._turns_left = _MOST_TURNS if site.keepers_lag else 0
        spec = launch.spec_with_downloads(MOUNTED_AT if launch.cell.node_type.container else f"../{DOWNLOADS}")
        spec = replace(spec, position=NodePosition(node, self.member.address, members[0].address))
        if spec.leaves_size_open:
            spec = replace(spec, min_nodes=len(members), max_nodes=len(members))
        self._record = {
            "tags": dict(launch.tags),
            "node": node,
            "peer": members[0 if node else -1].address,
            "env": {},
            "shares_downloads": bool(spec.downloads),
            "linger": spec.linger,
            "start_timeout": launch.cell.job.settings.start_timeout,
        }
        self._job, self._began, self._nodes = launch.name, launch.tags.get(ownership.BEGAN), len(members)
        if launch.cell.node_type.container:
            self._record["container"] = container_order(launch.cell)
        self._sharer = None if launch.cell.job.settings.shared is None else members[0].machine
        super().__init__(threads, self.member.name, spec, payload, relay=relay)

    @contextmanager
    def _start_receiver(self, stop: Stop, silence: float) -> Iterator[Command]:
        # A scheduler's prolog may print before the task does.
        on_node = f"echo {MARKER}\n{orders.verb_script(self._site.workdir)}"
        shell, script = self._site.route(self._pool, self.member, on_node)
        with shell.start(script, silence=silence, stop=stop) as command:
            try:
                # The order holds a time, and a login to a node that is restarting can take long.
                if command.await_beginning():
                    command.write(self._order())
                    command.skip_to_marker()
                yield command
            except TryAgain:
                self._note_end(command)
                raise

    def _order(self) -> bytes:
        known = {"patience": self._seconds_for_keeper(), "sharer": self._sharer, "age": self._age_of_new_pool()}
        return orders.order("attach", name=self._pool, job_name=self._job, record=self._record, **known)

    def _seconds_for_keeper(self) -> float:
        if self._threads.offsets(self.node):
            return 0
        if any(self._threads.offsets(node) for node in range(self._nodes)):
            self._turns_left = min(self._turns_left, 1)
        return _SECONDS_OF_A_TURN if self._turns_left else 0

    def _age_of_new_pool(self) -> float | None:
        """Returns the age of the run, if this node has just had a keeper, to which no job has come."""
        has_had_keeper = not self._site.keepers_lag and self._site.pools.granted(self._pool)
        if has_had_keeper and self._began and not self._threads.offsets(self.node):
            return time.time() - int(self._began) / 1e6
        return None

    def _note_end(self, command: Command) -> None:
        name = self.member.name
        if command.began and (unfit := orders.why_unfit(command.exit_code, command.errors, name)):
            self.fault = Fault(Reason.PROVIDER, unfit)
        elif refusal := self._site.refusal(command.errors):
            self.fault = Fault(Reason.PROVIDER, f"muster may not start its command on {name}: {refusal}")
        elif command.exit_code == exit_codes.NO_KEEPER_YET:
            self._turns_left -= 1
        elif command.exit_code in _ENDINGS:
            reason, message = _ENDINGS[command.exit_code]
            self.fault = Fault(reason, message.format(name))
        if self.fault:
            self.close()

    def _is_forbidden(self, error: MusterError) -> bool:
        """Says no: the login has worked before, and a host that is shutting down refuses it too."""
        return False
