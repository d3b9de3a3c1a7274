"""Makes a lane's pool from SSH hosts: a lease on all the hosts that it needs, or on none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from muster.agent.reasons import Reason
from muster.core import console, ownership
from muster.core.errors import BadInput, InfrastructureError, TryAgain
from muster.core.ownership import Owner, Tags
from muster.core.retry import Pending, with_retries
from muster.model.provider import Owned, PoolState, Ready, Refused, Request, Shape
from muster.platforms.remote.site import InPool, Member
from muster.platforms.ssh import hosts_of
from muster.platforms.ssh.rack import HostState, Rack, as_candidates

# How old a host's state may be: for the steps that follow each other at once, and for a job that waits for its pool.
_FRESH, RECENT = 0.2, 2.0
_SECONDS_TO_RELEASE = 20
# {(pool, host)}. Deletions open their own providers, and must not wait for these either.
_given_up: set[tuple[str, str]] = set()
_warned_of: set[str] = set()


class Leases:
    """The Reservations of a cluster of SSH hosts. All that is known of a lease is on its hosts."""

    def __init__(self, rack: Rack, hosts: Sequence[str]) -> None:
        self._rack, self._hosts = rack, hosts
        # Held while a lease is being taken, which nobody may see half done.
        self._taking = threading.RLock()
        # By the pool's name.
        self._candidates: dict[str, list[str]] = {}
        self._sizes: dict[str, int] = {}
        self._granted: dict[str, Sequence[Member]] = {}

    def requests(self, shape: Shape, owner: Owner, now: float, generation: int = 0) -> list[Request]:
        name, hosts = owner.name("lease", generation, hint=owner.lane, limit=40), list(hosts_of(shape.node_type))
        self._candidates[name] = hosts
        body = {"kind": "Lease", "name": name, "hosts": hosts, "nodes": shape.nodes.max, "tags": owner.tags(now)}
        description = f"a lease on {shape.nodes.min} of the hosts of {shape.node_type.name}"
        return [Request(name, description, shape, InPool(name), owner.tags(now), body)]

    def begin(self, request: Request) -> None:
        """Tries to take the lease. There is no server to queue the request, so each `poll` tries again."""
        self.poll(request)

    def poll(self, request: Request) -> PoolState:
        size, nodes = self._sizes.get(request.name), request.shape.nodes
        least, most = (nodes.min, nodes.max) if size is None else (size, size)
        with self._taking:
            self._granted.pop(request.name, None)
            states = as_candidates(self._rack.survey(self._candidates[request.name], at_most_old=_FRESH, needed=least))
            is_whole = least <= len(_members(request.name, states)) <= most
            if isinstance(state := Ready() if is_whole else self._take(request, states, least, most), Ready):
                self._granted[request.name] = self.members(request.name)
            return state

    def resize(self, request: Request, nodes: int) -> None:
        if nodes > len(self._candidates[request.name]):
            raise BadInput(f"node type {request.shape.node_type.name} lists fewer than {nodes} hosts")
        with self._taking:
            states = as_candidates(self._rack.survey(self._candidates[request.name], at_most_old=0))
            state = self._take(request, states, nodes, nodes, keep_on_failure=True)
        if isinstance(state, Refused):
            raise InfrastructureError(state.reason, state.message)
        if not isinstance(state, Ready):
            raise TryAgain(state.message)
        self._sizes[request.name] = nodes
        self._granted.pop(request.name, None)

    def _take(
        self, request: Request, states: dict[str, HostState], least: int, most: int, *, keep_on_failure: bool = False
    ) -> PoolState:
        """Leases between `least` and `most` hosts, those that the pool has already first."""
        name = request.name
        held = [host for host, state in states.items() if state.has(name)]
        free = [host for host, state in states.items() if not (state.busy or state.error)]
        chosen, touched = (held + free)[:most], held
        if len(chosen) >= least:
            addresses, tags = hosts_of(request.shape.node_type), dict(request.tags)
            seconds = int(tags[ownership.EXPIRES]) - time.time()
            records = {host: {"tags": tags, "members": chosen, "address": addresses[host]} for host in chosen}
            orders = {host: {"name": name, "record": records[host], "seconds": seconds} for host in chosen}
            states = states | self._rack.change("take", orders)
            touched = list(dict.fromkeys(held + chosen))
            if all(states[host].has(name) for host in chosen):
                self._release(name, [host for host in held if host not in chosen])
                return Ready()
        self._release(name, [host for host in touched if not (keep_on_failure and host in held)])
        if touched != held:
            time.sleep(random.uniform(0, 0.5))  # another run wants these hosts too, and one has to go first
        return why_not_yet(name, states, least)

    def _release(self, pool: str, hosts: Sequence[str]) -> dict[str, InfrastructureError]:
        """Ends the lease on these hosts, and returns what went wrong on each."""
        states = self._rack.change("release", {host: {"name": pool} for host in hosts})
        return {host: state.error for host, state in states.items() if state.error}

    def find(self, tags: Tags) -> list[Owned]:
        found: dict[str, Owned] = {}
        for host, name, record in self.records():
            _given_up.discard((name, host))  # it is back, with what the lease had on its disk
            if ownership.matches(record["tags"], tags):
                hosts = found.setdefault(name, Owned("pool", name, record["tags"], handle=set())).handle
                # Only a listed host is ever logged in to, whatever a record says.
                hosts |= {host, *(each for each in record.get("members", ()) if each in self._hosts)}
        return list(found.values())

    def begin_delete(self, owned: Owned) -> None:
        """Waits for the deletion, since the hosts that answered would be the only ones to know of the others."""
        left = [host for host in sorted(owned.handle) if (owned.name, host) not in _given_up]

        def release() -> None:
            errors = self._release(owned.name, left)
            left[:] = errors
            for error in errors.values():
                raise error

        try:
            with_retries(release, seconds=_SECONDS_TO_RELEASE)
        except TryAgain as error:
            raise InfrastructureError(
                Reason.UNREACHABLE, f"{error}. Its lease ends by itself when it expires"
            ) from error

    def records(self) -> list[tuple[str, str, dict[str, Any]]]:
        """Returns the host, the name and the record of each of this user's leases. Raises if no host answers."""
        states = self._rack.survey(self._hosts, at_most_old=_FRESH)
        errors = {host: state.error for host, state in states.items() if state.error}
        if errors and len(errors) == len(states) and not errors.keys() <= {host for _, host in _given_up}:
            raise next(iter(errors.values()))
        for host, error in errors.items():
            if host not in _warned_of:
                _warned_of.add(host)
                console.warning(f"{error}. If that host has a lease of this repository's, it ends when it expires")
        return [(host, name, record) for host, state in states.items() for name, record in state.pools.items()]

    def members(self, pool: str) -> Sequence[Member]:
        with self._taking:
            return _members(pool, self._rack.survey(self._candidates.get(pool, self._hosts), at_most_old=RECENT))

    def granted(self, pool: str) -> Sequence[Member]:
        return self._granted.get(pool, ())

    def give_up_on(self, pool: str, member: Member) -> None:
        _given_up.add((pool, member.name))
        self._rack.host(member.name).shun(TryAgain(f"{member.name} stopped answering"), RECENT)


def _members(pool: str, states: Mapping[str, HostState]) -> list[Member]:
    """Returns a lease's hosts, or none unless every one of them has it."""
    records = {host: state.pools[pool] for host, state in states.items() if state.has(pool)}
    names = next(iter(records.values()))["members"] if records else []
    if not records.keys() >= set(names):
        return []
    return [Member(name, records[name]["address"], records[name]["machine"]) for name in names]


def why_not_yet(pool: str, states: Mapping[str, HostState], least: int) -> Pending | Refused:
    """Says what keeps the lease from being taken. It is refused if no wait could give it enough hosts."""
    errors = [state.error for state in states.values() if state.error]
    lasting = [error for error in errors if not isinstance(error, TryAgain)]
    if len(states) - len(lasting) < least:
        return Refused(lasting[0].reason, "\n".join(map(str, lasting)))
    leased = [host for host, state in states.items() if state.busy and not state.has(pool)]
    return Pending("; ".join([*([f"other lanes have {', '.join(leased)}"] if leased else []), *map(str, errors)]))
