"""Writes the files that tell ssh how to log in. Unlike options on its command line, they also apply to a jump host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from muster.core.files import write_privately

CONNECT_SECONDS = 10
# ssh takes the first value that it finds, so the user's own configuration cannot undo these.
_FIXED = f"""\
IgnoreUnknown *
BatchMode yes
StdinNull no
SessionType default
ForkAfterAuthentication no
StrictHostKeyChecking yes
UpdateHostKeys no
ForwardAgent no
ForwardX11 no
ClearAllForwardings yes
PermitLocalCommand no
RemoteCommand none
ControlMaster no
ControlPath none
ControlPersist no
ConnectTimeout {CONNECT_SECONDS}
ServerAliveInterval 3
ServerAliveCountMax 4
LogLevel ERROR
"""


@dataclass(frozen=True)
class SshSettings:
    """How to log in. What is not given here is left to the user's own SSH configuration.

    `key` and `known_hosts` are the files' texts. No other value may hold white space or quotes.
    """

    user: str | None = None
    port: int | None = None
    jump: str | None = None
    key: str | None = field(default=None, repr=False)
    known_hosts: str | None = None


def write_config(settings: SshSettings, hosts: Sequence[str], folder: Path) -> Path:
    """Writes the configuration for these hosts into a private folder, and returns the file for `ssh -F`."""
    lines = [_FIXED]
    if settings.user:
        lines.append(f"User {settings.user}")
    if settings.key:
        # ssh refuses a key that has lost its last line break, as a pasted secret often has.
        key = write_privately(folder / "key", "\n".join(settings.key.strip().splitlines()) + "\n")
        lines += [f"IdentityFile {_quoted(key)}", "IdentitiesOnly yes"]
    if settings.known_hosts is not None:
        known = write_privately(folder / "known_hosts", settings.known_hosts)
        lines += [f"UserKnownHostsFile {_quoted(known)}", "GlobalKnownHostsFile /dev/null"]
    lines.append(f"Host {' '.join(hosts)}")
    lines += [f"{name} {value}" for name, value in (("Port", settings.port), ("ProxyJump", settings.jump)) if value]
    lines += ["Host *", "Include ~/.ssh/config /etc/ssh/ssh_config", ""]
    return write_privately(folder / "ssh_config", "\n".join(lines))


def _quoted(path: Path) -> str:
    return '"{}"'.format(str(path).replace("%", "%%"))
