"""Connects to each node of a launch's pool, and says what took one away."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from muster.agent.events import Fault, Gathered, NodesGranted, Notice, PeerLost, RankStarted, Waiting
from muster.agent.follow import EVENTS, Chunk, Manifest
from muster.agent.reasons import Reason
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.files import write_atomically
from muster.model.backend import Launch, Payload
from muster.platforms.remote.connection import MemberConnection
from muster.platforms.remote.site import InPool, Member, Site
from muster.platforms.streaming.connection import relay_for
from muster.platforms.streaming.threads import ObserverThreads

# How long a node may be out of muster's reach: one that its peers have lost too, one for which they wait while the
# job has yet to begin, and any other.
_MISSED_BY_PEERS_SECONDS, _AWAITED_BY_PEERS_SECONDS, _UNREACHABLE_SECONDS = 3, 40, 120
_OUTAGE_WORTH_TELLING_SECONDS = 5
_MEMBERS = "members.json"


def pool_of(launch: Launch) -> str:
    assert isinstance(launch.placement, InPool)
    return launch.placement.name


def stored_members(launch: Launch) -> list[Member]:
    """Returns the nodes on which an observer has started the launch, which a pool that has lost one no longer tells."""
    path = launch.folder / _MEMBERS
    return [Member(**each) for each in json.loads(path.read_bytes())] if path.exists() else []


class _PeerWatch(ObserverThreads):
    """Passes everything on, and notes in passing whether the job has begun, and which nodes their peers have lost."""

    def __init__(self, threads: ObserverThreads) -> None:
        super().__init__(threads, threads.stop)
        self.has_begun = False
        self.missed: set[int] = set()

    def write(self, node: int, frame: Chunk | Manifest) -> None:
        super().write(node, frame)
        if isinstance(frame, Chunk) and frame.path == EVENTS:
            for line in frame.data.splitlines():
                # A line that is cut in two only costs the early verdict.
                with suppress(ValueError, KeyError, TypeError):
                    if (event := json.loads(line))["event"] == PeerLost.__name__:
                        self.missed.add(event["peer"])
                    self.has_begun |= event["event"] in (Gathered.__name__, RankStarted.__name__)


class PoolObserver:
    """Observes one launch. All its state belongs to the thread that calls `run`."""

    def __init__(self, threads: ObserverThreads, site: Site, launch: Launch, payload: Payload) -> None:
        self._threads, self._site, self._launch, self._payload = _PeerWatch(threads), site, launch, payload
        self._pool = pool_of(launch)
        # When the site last could not say what had become of the pool.
        self._blind_at = 0.0
        self._connections: list[MemberConnection] = []

    def run(self) -> None:
        members = stored_members(self._launch) or self._await_members()
        if members and self._launch.spec.leaves_size_open:
            self._threads.emit(NodesGranted(len(members)))
        relay, site, pool = relay_for(self._payload, len(members)), self._site, self._pool
        # What an earlier observer has fetched does not come by again.
        self._threads.has_begun = any(self._threads.offsets(node) for node in range(len(members)))
        awaited = self._connections = [
            MemberConnection(
                self._threads, site, self._launch, self._payload, pool=pool, members=members, node=node, relay=relay
            )
            for node in range(len(members))
        ]
        while awaited and not self._threads.stop.wait(0.1):
            awaited = [each for each in awaited if not each.collected and not self._is_lost(each)]

    def _await_members(self) -> Sequence[Member]:
        """Returns the launch's nodes once the pool has them, or none if the observation ends first."""
        while not self._threads.stop.is_set():
            try:
                # A pool that has lost a node since it was ready has no members, and nobody polls it any more.
                found = self._site.pools.granted(self._pool) or self._site.pools.members(self._pool)
                if members := found[: self._launch.spec.max_nodes]:
                    self._site.announce(self._launch, self._pool)
                    write_atomically(self._launch.folder / _MEMBERS, json.dumps([asdict(each) for each in members]))
                    return members
            except TryAgain as error:
                self._threads.emit_once(Waiting(str(error), Reason.UNREACHABLE))
                self._threads.stop.wait(1)
            except InfrastructureError as error:
                self._threads.emit(Fault(error.reason, str(error)))
                break
            self._threads.stop.wait(0.02)
        return ()

    def _is_lost(self, connection: MemberConnection) -> bool:
        """Reports the node as gone, if it is."""
        if not (connection.failure or connection.fault):
            return False
        try:
            fault = self._site.loss(self._pool, connection.member) or connection.fault or self._out_of_reach(connection)
        except InfrastructureError as error:
            self._blind_at, fault = time.monotonic(), None
            self._tell_of_outage(connection, str(error))
        if fault:
            connection.close()
            if fault.reason is Reason.NODE_LOST and not connection.fault:
                self._site.pools.give_up_on(self._pool, connection.member)
            self._threads.emit(replace(fault, node=connection.node, gone=True))
        return bool(fault)

    def _out_of_reach(self, connection: MemberConnection) -> Fault | None:
        silent = time.monotonic() - max(connection.last_heard, self._blind_at)
        if silent < self._patience_with(connection):
            self._tell_of_outage(connection, connection.failure)
            return None
        return Fault(Reason.NODE_LOST, f"the node {connection.member.name} stopped answering: {connection.failure}")

    def _patience_with(self, connection: MemberConnection) -> float:
        if connection.node in self._threads.missed:
            return _MISSED_BY_PEERS_SECONDS
        # If no node answers, the runner's own network is the likelier fault.
        others_answer = any(
            time.monotonic() - each.last_heard < _OUTAGE_WORTH_TELLING_SECONDS for each in self._connections
        )
        return _AWAITED_BY_PEERS_SECONDS if others_answer and not self._threads.has_begun else _UNREACHABLE_SECONDS

    def _tell_of_outage(self, connection: MemberConnection, why: str) -> None:
        if why and not self._threads.has_begun:
            self._threads.emit_once(Waiting(why))
        if why and time.monotonic() - connection.last_heard > _OUTAGE_WORTH_TELLING_SECONDS:
            notice = Notice(f"muster lost sight of {connection.member.name}, and keeps trying: {why}")
            self._threads.emit_once(notice, key=(connection.node, connection.last_heard))
