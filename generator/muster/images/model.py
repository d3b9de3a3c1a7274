"""An image to build, with every placeholder replaced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from muster.config.model import ClusterConfig


@dataclass(frozen=True)
class Registry:
    """`address` is a host, and perhaps a path. `cluster` is the one whose cloud login opens it."""

    address: str
    cluster: ClusterConfig | None = None
    # {"username" | "password": name of the secret}
    credentials: Mapping[str, str] = field(default_factory=dict)
    pull_secret: bool = True

    @property
    def host(self) -> str:
        return self.address.partition("/")[0]


@dataclass(frozen=True)
class Build:
    """`variant` tells apart the builds of one name, and is empty where no matrix value goes into it."""

    name: str
    variant: str
    commit: str
    registry: Registry
    dockerfile: str
    context: str
    args: Mapping[str, str] = field(default_factory=dict)
    # {id in the Dockerfile: name of the secret}
    secrets: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    platform: str | None = None
    cache: bool = True
    replaces: tuple[str, ...] = ()
    # Whether the cluster's `prepare` steps need it.
    prepares: bool = False
    # Known once it has been pushed.
    digest: str | None = None

    @property
    def key(self) -> str:
        """Unique in a run, and legal as a file's or an artifact's name."""
        return f"{self.name}.{self.variant}" if self.variant else self.name

    @property
    def repository(self) -> str:
        return f"{self.registry.address}/{self.name}"

    @property
    def tagged(self) -> str:
        """What stands for the image in a plan, until its digest is known."""
        return f"{self.repository}:{self.commit}" + (f"-{self.variant}" if self.variant else "")

    @property
    def reference(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else self.tagged
