"""Connects to one container, by an exec."""

from __future__ import annotations

from contextlib import AbstractContextManager

from muster.agent.spec import Spec
from muster.clients.kube.client import ApiError, Client
from muster.clients.kube.execution import execute
from muster.core.errors import MusterError
from muster.core.threads import Stop
from muster.model.backend import Payload
from muster.platforms.kubernetes.pods import boot
from muster.platforms.streaming.connection import Execution, NodeConnection, Relay
from muster.platforms.streaming.threads import ObserverThreads


class PodConnection(NodeConnection):
    """The connection to a node that is a container of a pod."""

    def __init__(
        self,
        threads: ObserverThreads,
        client: Client,
        pod: str,
        container: str,
        spec: Spec,
        payload: Payload,
        *,
        follow: bool = True,
        relay: Relay | None = None,
    ) -> None:
        self._client, self._pod, self._container = client, pod, container
        super().__init__(threads, f"pod {pod}", spec, payload, follow=follow, relay=relay)

    def _start_receiver(self, stop: Stop, silence: float) -> AbstractContextManager[Execution]:
        return execute(self._client, self._pod, self._container, boot.receive_command(), stop=stop, silence=silence)

    def _is_forbidden(self, error: MusterError) -> bool:
        return isinstance(error, ApiError) and error.status == 403
