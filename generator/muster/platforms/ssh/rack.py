"""Sends orders to several hosts at once, and remembers what each last said of itself."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from muster.agent.reasons import Reason
from muster.clients.ssh.command import Command
from muster.clients.ssh.shell import Shell
from muster.core.errors import InfrastructureError, TryAgain
from muster.core.threads import side_by_side
from muster.platforms.remote import orders
from muster.platforms.remote.login import ClusterLogin

# Asking a host that is down takes as long as ssh waits for it, so it is left alone for a while.
_PAUSE_PER_SECOND_LOST, _LONGEST_PAUSE = 6, 60
# Removing a job's files can take long, and ssh itself notices a host that has gone.
_SECONDS_TO_ANSWER = 300


@dataclass(frozen=True)
class HostState:
    """A host's answer to `survey`, or the `error` that came instead. `pools` holds this user's records by name."""

    busy: bool = False
    pools: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The same for all names of one machine.
    identity: str = ""
    # What is wrong with its `workdir`, if anything is.
    flaw: str = ""
    error: InfrastructureError | None = None
    # By time.monotonic(): when it was asked, and until when it is not worth asking again.
    asked: float = -float("inf")
    shunned_until: float = 0

    def has(self, pool: str) -> bool:
        return bool(self.pools.get(pool, {}).get("alive"))


class Host:
    """A host, on which one Python takes all of this process's orders in turn. Any thread may use it."""

    def __init__(self, shell: Shell, workdir: str) -> None:
        self._shell, self._workdir = shell, workdir
        self._turn = threading.RLock()
        self._session = ExitStack()
        self._listener: tuple[Command, Iterator[bytes]] | None = None
        self.state = HostState()

    def ask(self, verb: str, **arguments: object) -> dict[str, Any]:
        """Returns the answer to a verb, which has to be safe to repeat. Raises InfrastructureError."""
        line = f"{orders.verb_line(verb, **arguments)}\n".encode()
        with self._turn:
            if self._listener:
                with suppress(TryAgain):  # its connection may have been lost long ago
                    return self._exchange(line)
            script = orders.verb_script(self._workdir)
            command = self._session.enter_context(self._shell.start(script, silence=_SECONDS_TO_ANSWER))
            self._listener = command, command.output()
            return self._exchange(orders.order("serve") + line)

    def _exchange(self, lines: bytes) -> dict[str, Any]:
        assert self._listener
        (command, output), self._listener, reply = self._listener, None, b""
        with self._session:
            command.write(lines)
            for data in output:
                if (reply := reply + data).startswith(b"{") and reply.endswith(b"\n"):
                    break
            else:
                self._shell.check_login(command)
                raise orders.failure_of(command, self._shell.host)
            self._listener, going_on = (command, output), self._session.pop_all()
        self._session = going_on
        if "trouble" in (answer := json.loads(reply)):
            raise InfrastructureError(Reason.PROVIDER, f"on {self._shell.host}, {answer['trouble']}")
        return dict(answer)

    def update(self, verb: str, **arguments: object) -> HostState:
        """Has it carry out a verb that answers with a survey, and returns its new state."""
        with self._turn:
            began = time.monotonic()
            try:
                self.state = HostState(**self.ask(verb, **arguments), asked=time.monotonic())
            except InfrastructureError as error:
                self.shun(error, min(_LONGEST_PAUSE, _PAUSE_PER_SECOND_LOST * (time.monotonic() - began)))
            return self.state

    def survey(self, since: float, *, may_shun: bool) -> HostState:
        """Returns its state as of this time or later."""
        with self._turn:
            is_shunned = may_shun and time.monotonic() < self.state.shunned_until
            return self.state if is_shunned or self.state.asked >= since else self.update("survey")

    def shun(self, error: InfrastructureError, seconds: float) -> None:
        """Takes it for unreachable for this long, without asking it."""
        now = time.monotonic()
        self.state = HostState(error=error, asked=now, shunned_until=now + seconds)


# Deletions open their own providers, which need neither log in again nor wait again for a host that is down.
_shared_host, _sharing = cache(Host), threading.Lock()


class Rack:
    """The hosts of one cluster."""

    def __init__(self, login: ClusterLogin) -> None:
        self._login = login

    def host(self, name: str) -> Host:
        with _sharing:
            return _shared_host(self._login.shell(name), self._login.workdir)

    def survey(self, names: Iterable[str], *, at_most_old: float, needed: int = 1) -> dict[str, HostState]:
        """Returns each host's state, which is at most so many seconds old.

        A host that is down is asked only now and then, unless fewer than `needed` others answer.
        """
        since, listed = time.monotonic() - at_most_old, list(names)
        may_shun = sum(not self.host(name).state.error for name in listed) >= needed
        return _for_each(listed, lambda name: self.host(name).survey(since, may_shun=may_shun))

    def change(self, verb: str, arguments: dict[str, dict[str, object]]) -> dict[str, HostState]:
        """Has each host carry out a verb with its own arguments, and returns the state that it answers with."""
        return _for_each(list(arguments), lambda name: self.host(name).update(verb, **arguments[name]))


def as_candidates(states: dict[str, HostState]) -> dict[str, HostState]:
    """Returns the states, with an error for each host that answers but cannot be a node of a new lease."""
    first_names: dict[str, str] = {}
    judged = dict(states)
    for name, state in states.items():
        if state.identity and (first := first_names.setdefault(state.identity, name)) != name:
            why = f"{name} is the same machine as {first}; list it once"
        elif state.flaw and not state.busy:
            why = f"on {name}, {state.flaw}"
        else:
            continue
        judged[name] = HostState(error=InfrastructureError(Reason.PROVIDER, why))
    return judged


def _for_each(names: list[str], work: Callable[[str], HostState]) -> dict[str, HostState]:
    return dict(zip(names, side_by_side(work, names), strict=True))
