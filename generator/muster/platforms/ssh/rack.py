"""Sends orders to several hosts at once, and remembers what each last said of itself."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from muster.core.errors import InfrastructureError
from muster.core.threads import side_by_side
from muster.platforms.remote import orders
from muster.platforms.remote.login import ClusterLogin

# Asking a host that is down takes as long as ssh waits for it, so it is left alone for a while.
_PAUSE_PER_SECOND_LOST = 6


@dataclass(frozen=True)
class HostState:
    """A host's answer to `survey`, or the `error` that came instead. `pools` holds this user's records by name."""

    busy: bool = False
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    error: InfrastructureError | None = None
    # By time.monotonic(): when it was asked, and until when it is not worth asking again.
    asked: float = 0
    shunned_until: float = 0

    def has(self, pool: str) -> bool:
        return bool(self.pools.get(pool, {}).get("alive"))


class Rack:
    """The hosts of one cluster. Any thread may use it."""

    def __init__(self, login: ClusterLogin) -> None:
        self._login = login
        self._states: dict[str, HostState] = {}
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def ask(self, host: str, verb: str, **arguments: object) -> dict[str, Any]:
        """Returns one host's answer. Raises InfrastructureError."""
        script = orders.verb_script(self._login.workdir)
        return orders.answer_of(self._login.shell(host).run(script, orders.order(verb, **arguments)), host)

    def survey(self, hosts: Iterable[str], *, at_most_old: float, needed: int = 0) -> dict[str, HostState]:
        """Returns each host's state, which is at most so many seconds old.

        A host that is down is asked only now and then, unless fewer than `needed` others answer.
        """
        hosts, since = list(hosts), time.monotonic() - at_most_old
        # If none answers, the runner's own network is the likelier fault, and may be back at any moment.
        may_shun = not all(state.error for state in list(self._states.values()))
        may_shun &= sum(not self._states.get(host, HostState()).error for host in hosts) >= needed

        def survey_one(host: str) -> HostState:
            with self._turns[host]:
                known = self._states.get(host)
                if known and (known.asked >= since or (may_shun and time.monotonic() < known.shunned_until)):
                    return known
                return self._update(host, "survey", {})

        return _for_each(hosts, survey_one)

    def change(self, verb: str, arguments: dict[str, dict[str, object]]) -> dict[str, HostState]:
        """Has each host carry out a verb with its own arguments, and returns the state that it answers with."""

        def change_one(host: str) -> HostState:
            with self._turns[host]:
                return self._update(host, verb, arguments[host])

        return _for_each(arguments, change_one)

    def shun(self, host: str, error: InfrastructureError, seconds: float) -> None:
        """Takes a host for unreachable for this long, without asking it."""
        now = time.monotonic()
        self._states[host] = HostState(error=error, asked=now, shunned_until=now + seconds)

    def _update(self, host: str, verb: str, arguments: dict[str, object]) -> HostState:
        began = time.monotonic()
        try:
            self._states[host] = HostState(**self.ask(host, verb, **arguments), asked=time.monotonic())
        except InfrastructureError as error:
            self.shun(host, error, min(60, _PAUSE_PER_SECOND_LOST * (time.monotonic() - began)))
        return self._states[host]


def _for_each(hosts: Iterable[str], work: Callable[[str], HostState]) -> dict[str, HostState]:
    listed = list(hosts)
    return dict(zip(listed, side_by_side(work, listed), strict=True))
