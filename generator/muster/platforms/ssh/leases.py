"""Makes a lane's pool from SSH hosts: a lease on all the hosts that it needs, or on none."""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.clients.ssh.config import write_config
from muster.clients.ssh.shell import Shell
from muster.config.container_keys import engines_for
from muster.core import console, ownership
from muster.core.errors import BadInput, InfrastructureError, TryAgain
from muster.core.ownership import Owner, Tags
from muster.core.retry import Pending, with_retries
from muster.core.threads import side_by_side
from muster.model.backend import Launch
from muster.model.config import ClusterConfig, NodeType
from muster.model.provider import Diagnosis, Owned, PoolState, Ready, Refused, Request, Shape
from muster.platforms.remote.login import ClusterLogin
from muster.platforms.remote.site import InPool, ListedJob, Member
from muster.platforms.ssh import hosts_of
from muster.platforms.ssh.rack import HostState, Rack

# How old a host's state may be: for the steps that follow each other at once, and for a job that waits for its pool.
_FRESH, _RECENT = 0.2, 2.0
_SECONDS_TO_RELEASE = 20
# {(pool, host)}. Deletions open their own providers, and must not wait for these either.
_given_up: set[tuple[str, str]] = set()
_warned_of: set[str] = set()


class Leases:
    """The Site of a cluster of SSH hosts. All that is known of a lease is on its hosts."""

    keepers_lag = False

    def __init__(self, cluster: ClusterConfig) -> None:
        self._cluster, self._login = cluster, ClusterLogin(cluster)
        self._rack = Rack(self._login)
        self.workdir = self._login.workdir
        listed = (host for node_type in cluster.node_types for host in hosts_of(node_type))
        self._hosts = [host for host in dict.fromkeys(listed) if "${{" not in host]
        # Held while a lease is being taken, which nobody may see half done.
        self._taking = threading.RLock()
        # By the pool's name.
        self._candidates: dict[str, list[str]] = {}
        self._sizes: dict[str, int] = {}
        self._granted: dict[str, Sequence[Member]] = {}

    # Pools.

    def requests(self, shape: Shape, owner: Owner, now: float, generation: int = 0) -> list[Request]:
        name, hosts = owner.name("lease", generation, hint=owner.lane, limit=40), list(hosts_of(shape.node_type))
        self._candidates[name] = hosts
        body = {"kind": "Lease", "name": name, "hosts": hosts, "nodes": shape.nodes.max, "tags": owner.tags(now)}
        description = f"{shape.nodes.min} of the hosts of {shape.node_type.name}"
        return [Request(name, description, shape, InPool(name), owner.tags(now), body)]

    def begin(self, request: Request) -> None:
        """Tries to take the lease. There is no server to queue the request, so each `poll` tries again."""
        self.poll(request)

    def poll(self, request: Request) -> PoolState:
        size, nodes = self._sizes.get(request.name), request.shape.nodes
        least, most = (nodes.min, nodes.max) if size is None else (size, size)
        with self._taking:
            self._granted.pop(request.name, None)
            states = self._rack.survey(self._candidates[request.name], at_most_old=_FRESH, needed=least)
            is_whole = least <= len(_members(request.name, states)) <= most
            if isinstance(state := Ready() if is_whole else self._take(request, states, least, most), Ready):
                self._granted[request.name] = self.members(request.name)
            return state

    def resize(self, request: Request, nodes: int) -> None:
        if nodes > len(self._candidates[request.name]):
            raise BadInput(f"node type {request.shape.node_type.name} lists fewer than {nodes} hosts")
        with self._taking:
            states = self._rack.survey(self._candidates[request.name], at_most_old=0)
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
        return _why_not_yet(name, states, least)

    def _release(self, pool: str, hosts: Sequence[str]) -> dict[str, InfrastructureError]:
        """Ends the lease on these hosts, and returns what went wrong on each."""
        states = self._rack.change("release", {host: {"name": pool} for host in hosts})
        return {host: state.error for host, state in states.items() if state.error}

    def find(self, tags: Tags) -> list[Owned]:
        found: dict[str, Owned] = {}
        for host, name, record in self._records():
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

    def _records(self) -> list[tuple[str, str, dict[str, Any]]]:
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

    # The nodes and jobs of a pool.

    def members(self, pool: str) -> Sequence[Member]:
        with self._taking:
            return _members(pool, self._rack.survey(self._candidates.get(pool, self._hosts), at_most_old=_RECENT))

    def granted(self, pool: str) -> Sequence[Member]:
        return self._granted.get(pool, ())

    def route(self, pool: str, member: Member, script: str, *, terminal: bool = False) -> tuple[Shell, str]:
        return self._login.shell(member.name), script

    def loss(self, pool: str, member: Member) -> Fault | None:
        """Returns nothing, since only each host can tell."""

    def give_up_on(self, pool: str, member: Member) -> None:
        _given_up.add((pool, member.name))
        self._rack.host(member.name).shun(TryAgain(f"{member.name} stopped answering"), _RECENT)

    def check(self, launch: Launch) -> None:
        states = self._rack.survey(hosts_of(launch.cell.node_type), at_most_old=_RECENT)
        if isinstance(state := _why_not_yet("", states, launch.cell.job.nodes.min), Refused):
            raise InfrastructureError(state.reason, state.message)
        if all(each.error for each in states.values()):
            raise TryAgain(state.message)

    def jobs(self, tags: Tags) -> list[ListedJob]:
        listed = (ListedJob(pool, *job) for _, pool, record in self._records() for job in record["jobs"].items())
        return list({job.name: job for job in listed if ownership.matches(job.tags, tags)}.values())

    def announce(self, launch: Launch, pool: str) -> None:
        """Does nothing, since a survey finds the job's folders."""

    def hold(self, launch: Launch, pool: str, until: int) -> None:
        tags = {ownership.KEPT_UNTIL: str(until)}
        self._tell_hosts_of(pool, "hold", job_name=launch.name, tags=tags, seconds=until - time.time())

    def remove(self, job: ListedJob) -> None:
        self._tell_hosts_of(job.pool, "remove_job", job_name=job.name)

    def _tell_hosts_of(self, pool: str, verb: str, **arguments: object) -> None:
        hosts = [
            host for host, state in self._rack.survey(self._hosts, at_most_old=_RECENT).items() if pool in state.pools
        ]
        for state in self._rack.change(verb, {host: {"name": pool, **arguments} for host in hosts}).values():
            if state.error:
                raise state.error

    def environment(self, pool: str, folder: Path) -> Mapping[str, str]:
        return {"MUSTER_SSH_CONFIG": str(write_config(self._login.settings, self._hosts, folder / "ssh"))}

    def checks(self, node_types: Sequence[NodeType]) -> list[Diagnosis]:
        def examine(host: str) -> Diagnosis:
            try:
                facts = self._rack.host(host).ask("examine")
            except InfrastructureError as error:
                return Diagnosis(f"host {host}", False, str(error))
            state = self._rack.survey([host], at_most_old=0)[host]
            use = "leased" if state.busy else "free"
            detail = f"{use}, with Python {facts['python']}, and jobs' files in {facts['workdir']}"
            return Diagnosis(f"host {host}", not state.error, str(state.error or detail))

        found = side_by_side(examine, dict.fromkeys(host for each in node_types for host in hosts_of(each)))
        usable = {each.subject for each in found if each.passed}
        pairs = [(each, host) for each in node_types if each.container for host in hosts_of(each)]
        return found + side_by_side(self._examine_engine, [each for each in pairs if f"host {each[1]}" in usable])

    def _examine_engine(self, of: tuple[NodeType, str]) -> Diagnosis:
        node_type, host = of
        subject, names = f"node type {node_type.name}: engine on {host}", engines_for(self._cluster, node_type)
        try:
            engine = self._rack.host(host).ask("find_engine", names=names, gpus=bool(node_type.gpus))
        except InfrastructureError as error:
            return Diagnosis(subject, False, str(error))
        gpus = f", with {engine['gpus']} of {node_type.gpus} GPU(s)" if node_type.gpus else ""
        return Diagnosis(subject, engine["gpus"] >= (node_type.gpus or 0), f"{engine['name']}{gpus}")


def _members(pool: str, states: Mapping[str, HostState]) -> list[Member]:
    """Returns a lease's hosts, or none unless every one of them has it."""
    records = {host: state.pools[pool] for host, state in states.items() if state.has(pool)}
    names = next(iter(records.values()))["members"] if records else []
    if set(names) != records.keys():
        return []
    return [Member(name, records[name]["address"], records[name]["machine"]) for name in names]


def _why_not_yet(pool: str, states: Mapping[str, HostState], least: int) -> Pending | Refused:
    """Says what keeps the lease from being taken. It is refused if no wait could give it enough hosts."""
    errors = [state.error for state in states.values() if state.error]
    lasting = [error for error in errors if not isinstance(error, TryAgain)]
    if len(states) - len(lasting) < least:
        return Refused(lasting[0].reason, "\n".join(map(str, lasting)))
    leased = [host for host, state in states.items() if state.busy and not state.has(pool)]
    return Pending("; ".join([*([f"other runs have {', '.join(leased)}"] if leased else []), *map(str, errors)]))
