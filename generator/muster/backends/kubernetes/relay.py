"""One pod passes a large payload on to the others, so that it crosses the runner's uplink and the API server once."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from muster.backends.protocol import Payload

# A smaller one is sent sooner than the other pods could wait for the first.
_FROM_BYTES = 8 << 20


@dataclass
class Relay:
    """A link holds `turn` while it uploads. `source` is the address and port of a pod that has the payload."""

    turn: threading.Lock = field(default_factory=threading.Lock)
    source: tuple[str, int] | None = None


def relay_for(payload: Payload, nodes: int) -> Relay | None:
    return Relay() if nodes > 1 and payload.size >= _FROM_BYTES else None
