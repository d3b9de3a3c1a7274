"""A registry's login as a Secret for pods."""

from __future__ import annotations

import json
from collections.abc import Sequence

from muster.images.logins import log_in
from muster.images.model import Build
from muster.kube.client import Client
from muster.kube.resources import SECRETS, Object
from muster.ownership import Tags
from muster.pipeline.anchor import anchor, secret_of
from muster.steps.retrying import patiently


class PullSecret:
    """False where the images need no login, or muster has none."""

    def __init__(self, name: str, tags: Tags, builds: Sequence[Build]) -> None:
        self.name, self._tags = name, tags
        registries = {build.registry.host: build.registry for build in builds if build.registry.pull_secret}
        logins = filter(None, map(log_in, registries.values()))
        self._auths = {host: auth for login in logins for host, auth in login.auths().items()}

    def __bool__(self) -> bool:
        return bool(self._auths)

    def put(self, client: Client) -> None:
        """Into the client's namespace, or renews it there."""

        def write() -> None:
            data = {".dockerconfigjson": json.dumps({"auths": self._auths}).encode()}
            owner = client.ensure(anchor(self.name, self._tags))
            secret: Object = secret_of(owner, self.name, data, "kubernetes.io/dockerconfigjson")
            if client.ensure(secret)["data"] != secret["data"]:
                client.patch(SECRETS, self.name, {"data": secret["data"]})

        patiently(write)
