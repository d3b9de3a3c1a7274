"""Turns a cluster's keys into shells on its machines."""

from __future__ import annotations

from functools import cached_property

from muster.clients.ssh.config import SshSettings
from muster.clients.ssh.shell import Shell, shell_on
from muster.core.secrets import read_secrets
from muster.model.config import ClusterConfig
from muster.platforms.remote.keys import check_login, known_hosts


class ClusterLogin:
    """The way into a cluster's machines. It reads the key only when a machine is first needed."""

    def __init__(self, cluster: ClusterConfig) -> None:
        self._cluster = cluster
        self.workdir: str = cluster.options.get("workdir", "/tmp")

    @cached_property
    def settings(self) -> SshSettings:
        options = self._cluster.options
        check_login(self._cluster)
        key = read_secrets([name])[name] if (name := options.get("key-secret")) else None
        return SshSettings(
            options.get("user"), options.get("port"), options.get("jump"), key, known_hosts(self._cluster)
        )

    def shell(self, host: str | None) -> Shell:
        """Returns the shell on this host, or else on the runner."""
        return shell_on(host, self.settings, self._cluster.options.get("init", ""))
