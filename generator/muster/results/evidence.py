"""One try's events, sorted by what they are about."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from muster.agent import events
from muster.agent.events import Event, Fault
from muster.agent.reasons import Outcome, Reason

_Event = TypeVar("_Event", bound=Event)


class Evidence:
    def __init__(self, seen: Iterable[Event] = ()) -> None:
        self._by_kind: dict[type[Event], list[Event]] = {}
        for event in seen:
            self.add(event)

    def add(self, event: Event) -> None:
        self._by_kind.setdefault(type(event), []).append(event)

    def all(self, kind: type[_Event]) -> list[_Event]:
        return self._by_kind.get(kind, [])  # type: ignore[return-value]

    @property
    def job(self) -> events.Submitted:
        return self.all(events.Submitted)[0]

    @property
    def started(self) -> set[int]:
        return {event.node for event in self.all(events.NodeStarted)}

    @property
    def collected(self) -> set[int]:
        return {event.node for event in self.all(events.Collected)}

    @property
    def finished(self) -> bool:
        """Node 0 saw the job through."""
        return any(event.node == 0 and event.finished for event in self.all(events.NodeEnded))

    @property
    def gone(self) -> set[int]:
        return {fault.node for fault in self.all(Fault) if fault.gone and fault.node is not None}

    @property
    def cut_off(self) -> set[int]:
        """Nodes that lost node 0, or that node 0 lost."""
        return {event.peer or event.node for event in self.all(events.PeerLost)}

    def awaited(self) -> set[int]:
        """Nodes whose files are still to come."""
        if self.job.elastic:
            expected = {0} | {event.node for event in self.all(events.RankStarted)} - self.cut_off
        else:
            expected = set(range(self.job.nodes))
        return expected - self.collected - self.gone

    def decisive_faults(self) -> list[Fault]:
        return [fault for fault in dict.fromkeys(self.all(Fault)) if not self._survivable(fault)]

    def _survivable(self, fault: Fault) -> bool:
        if self.job.controlled or fault.node is None:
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
