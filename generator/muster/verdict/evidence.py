"""Holds the events of one try, and answers the questions that several checks ask of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import replace
from typing import TypeVar

from muster.agent import events
from muster.agent.events import Event, Fault
from muster.agent.reasons import Outcome, Reason

_Event = TypeVar("_Event", bound=Event)

PYTEST_FOUND_NOTHING = 5


class Evidence:
    """One try's events, by their class. Its sets of numbers are sets of nodes."""

    def __init__(self, seen: Iterable[Event] = ()) -> None:
        self._by_kind: defaultdict[type[Event], list[Event]] = defaultdict(list)
        # {a class: how many of its events have been sorted, and those by their group}
        self._by_group: dict[type[Event], tuple[int, defaultdict[str, list[Event]]]] = {}
        self._nodes: dict[type[Event], set[int]] = {events.NodeStarted: set(), events.Collected: set()}
        for event in seen:
            self.add(event)

    def add(self, event: Event) -> None:
        kind = type(event)
        self._by_kind[kind].append(event)
        if kind in self._nodes:
            self._nodes[kind].add(event.node)  # type: ignore[attr-defined]

    def all(self, kind: type[_Event]) -> list[_Event]:
        """Returns the events of exactly this class, in the order in which they came."""
        return self._by_kind.get(kind, [])  # type: ignore[return-value]

    def of_group(self, kind: type[_Event], group: str) -> list[_Event]:
        """Returns one group's events of a class that has a `group`."""
        known, found = self._by_group.get(kind) or (0, defaultdict(list))
        for event in self.all(kind)[known:]:
            found[event.group].append(event)  # type: ignore[attr-defined]
        self._by_group[kind] = len(self.all(kind)), found
        return found[group]  # type: ignore[return-value]

    def by_node(self, kind: type[_Event]) -> defaultdict[int, list[_Event]]:
        """Returns the events of a class that has a `node`, by that."""
        found = defaultdict(list)
        for event in self.all(kind):
            found[event.node].append(event)  # type: ignore[attr-defined]
        return found

    @property
    def job(self) -> events.Submitted:
        submitted, granted = self.all(events.Submitted)[0], self.all(events.NodesGranted)
        return replace(submitted, nodes=granted[0].nodes) if granted else submitted

    @property
    def started(self) -> Set[int]:
        return self._nodes[events.NodeStarted]

    @property
    def collected(self) -> Set[int]:
        return self._nodes[events.Collected]

    @property
    def finished(self) -> bool:
        """Says whether node 0 saw the job through to its end."""
        return any(event.node == 0 and event.finished for event in self.all(events.NodeEnded))

    @property
    def gone(self) -> set[int]:
        """Returns the nodes from which nothing more will come."""
        return {fault.node for fault in self.all(Fault) if fault.gone and fault.node is not None}

    @property
    def cut_off(self) -> set[int]:
        """Returns the nodes that lost node 0, or that node 0 lost."""
        return {event.peer or event.node for event in self.all(events.PeerLost)}

    def all_passed(self, group: str, size: int) -> bool:
        """Says whether each rank of the group was seen to start, and to end well by itself."""
        codes = (0, PYTEST_FOUND_NOTHING) if self.job.pytest and self.job.allow_no_tests else (0,)
        started = {each.rank for each in self.of_group(events.RankStarted, group)}
        ends = self.of_group(events.RankEnded, group)
        passed = {each.rank for each in ends if each.exit_code in codes and not each.stopped}
        return started == passed == set(range(size)) and not self.break_of(group)

    def break_of(self, group: str) -> events.LaunchBroke | None:
        """Returns the most telling report that the group's launch broke, if there is one."""
        breaks = self.of_group(events.LaunchBroke, group)
        # A daemon that has died also takes mpirun along, and the ranks' stubs before that.
        return min(breaks, key=lambda each: (each.rank is None, each.secondary, not each.output), default=None)

    def passing_group(self) -> str | None:
        """Returns the first group in which all ranks passed, if there is one."""
        sizes = {each.group: each.world_size for each in self.all(events.RankStarted)}
        return next((group for group, size in sizes.items() if self.all_passed(group, size)), None)

    def deciding_ranks(self) -> list[events.RankStarted]:
        """Returns the starts of all ranks, but in an elastic job only of the round that passed, if one did."""
        group = self.passing_group() if self.job.elastic else None
        return [each for each in dict.fromkeys(self.all(events.RankStarted)) if group in (None, each.group)]

    def deciding_ranks_by_node(self) -> defaultdict[int, set[int]]:
        ranks = defaultdict(set)
        for start in self.deciding_ranks():
            ranks[start.node].add(start.rank)
        return ranks

    def deciding_nodes(self) -> set[int]:
        """Returns the nodes whose files count: not one that was replaced, nor a container that was allowed to fail."""
        if not self.job.has_controller:
            return {each.node for each in self.deciding_ranks()}
        # Where the platform does not tell nodes apart, one of them holds the files of several containers.
        excused = self.excused_containers()
        return {each.node for each in self.all(events.ContainerStarted) if (each.node, each.name) not in excused}

    def excused_containers(self) -> set[tuple[int, str]]:
        """Returns the node and the name of each container whose last end was a failure that its job allows."""
        last = {(each.node, each.name): each for each in self.all(events.ContainerEnded)}
        return {key for key, each in last.items() if each.exit_code and each.tolerated}

    def nodes_with_outputs(self) -> set[int]:
        """Returns the deciding nodes and those with a service. Of another system's job, only its workers count."""
        workers = {each.node for each in self.all(events.ContainerStarted) if each.role == "worker"}
        nodes = self.deciding_nodes() | {each.node for each in self.all(events.ServiceEnded)}
        return nodes & workers or nodes

    def awaits_files(self) -> bool:
        """Says whether `awaited` has any node. Until nearly all are in, counting them is enough."""
        too_few = len(self.collected) + len(self.all(Fault)) < self.job.nodes
        return (too_few and not self.job.elastic) or bool(self.awaited())

    def awaited(self) -> set[int]:
        """Returns the nodes whose files are still to come."""
        if self.job.elastic:
            expected = {0} | ({event.node for event in self.all(events.RankStarted)} - self.cut_off)
        else:
            expected = set(range(self.job.nodes))
        return expected - self.collected - self.gone

    def decisive_faults(self) -> list[Fault]:
        """Returns the faults that keep the job from passing, which are all but those that it can survive."""
        return [fault for fault in dict.fromkeys(self.all(Fault)) if not self._survivable(fault)]

    def _survivable(self, fault: Fault) -> bool:
        if self.job.has_controller or fault.node is None or fault.reason is Reason.NO_DEVICES:
            return False
        if fault.gone and fault.node in self.collected:
            # Its own account is complete; the platform's matters only if it explains why the agent was stopped.
            stopped = any(event.node == fault.node for event in self.all(events.NodeStopped))
            if not stopped and fault.node not in self.cut_off:
                return True
        lost = fault.gone or fault.reason.outcome is Outcome.INFRASTRUCTURE
        if self.job.elastic and fault.node != 0 and (lost or self.finished):
            return not any(stop.reason is Reason.NODE_LOST for stop in self.all(events.GroupStopped))
        return False
