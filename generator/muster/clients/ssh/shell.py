"""Runs scripts in a login shell of bash: on another machine, over one shared connection, or on this one."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache
from pathlib import Path

from muster.agent.reasons import Reason
from muster.clients.ssh.command import MARKER, Command
from muster.clients.ssh.config import CONNECT_SECONDS, SshSettings, write_config
from muster.clients.ssh.session import Finished, Session
from muster.core.console.screen import has_terminal
from muster.core.errors import BadInput, InfrastructureError, TryAgain
from muster.core.files import private_folder
from muster.core.threads import Stop

_SSH_FAILED, _INIT_FAILED = 255, 97
_USUAL_SILENCE = 60
# What `bash -l` would read. Here it gets none of the script's streams, which it could eat, or leave to a child.
_PROFILE = """\
set --
{ . /etc/profile; for profile in ~/.bash_profile ~/.bash_login ~/.profile; do
  if [ -r "$profile" ]; then . "$profile"; break; fi
done; } </dev/null &>/dev/null
set +eu
"""
# What sshd would give a login. The rest of the runner's environment holds its secrets.
_LOGIN_VARIABLES = ("HOME", "USER", "LOGNAME", "SHELL", "PATH", "LANG", "TERM", "SLURM_CONF", "SLURM_CONF_SERVER")
# The connection lasts for as long as its input is open, so not even SIGKILL of muster leaves it, or the key, behind.
_SHARED_CONNECTION = f"""\
trap : TERM; exec 3>&2 2>/dev/null
{{ cat; kill 0; }} | {{ ssh -M "$@" "echo {MARKER}; cat" 2>&3; kill 0; }}
rm -rf "$0"
"""
# {what ssh prints: the fix}
_REFUSALS = {
    "Host key verification failed": "Check the host's key, and put it into the cluster's `known-hosts` file",
    "Load key": "`key-secret` has to hold a whole private key, without a passphrase",
    "Permission denied (": "Check the cluster's `user`, and that its public key is in that user's authorized_keys",
    "Name or service not known": "Check how the host is spelt",
    "Too many authentication failures": "Give the cluster a `key-secret`",
}


class Shell(ABC):
    """Runs scripts on one machine, each after the lines of `init`."""

    def __init__(self, host: str, init: str) -> None:
        self.host, self._init = host, init

    @abstractmethod
    def _invocation(self, script: str, terminal: bool) -> tuple[list[str], dict[str, str], Path]:
        """Returns the command that runs the script, with its environment and its folder."""

    def dial(self) -> None:  # noqa: B027 (only a login has anything to do)
        """Begins the login without waiting for it. If that fails, the first script finds out."""

    @contextmanager
    def start(self, script: str, *, silence: float, stop: Stop | None = None) -> Iterator[Command]:
        """Starts a script, and ends it with the block or when `stop` is set."""
        argv, env, cwd = self._invocation(f"{self._preamble()}echo {MARKER}\n{script}", terminal=False)
        with ExitStack() as stack:
            try:
                command = stack.enter_context(closing(Command(argv, self.host, env, cwd, silence)))
            except FileNotFoundError as error:
                raise TryAgain(f"the connection to {self.host} has just ended") from error
            stack.enter_context((stop or Stop()).interrupting(command.interrupt))
            yield command

    def run(self, script: str, given: bytes = b"") -> Finished:
        """Runs a script with `given` as its input. Raises TryAgain if the connection fails, when it may have run."""
        return self.run_alone(script, given, silence=_USUAL_SILENCE)

    def run_alone(self, script: str, given: bytes, *, silence: float) -> Finished:
        """Does the same in a shell that no other script shares, which may be silent for this many seconds."""
        # The exit code that ssh keeps for itself is also sbatch's for an unknown option.
        with self.start(f"(\n{script}\n); exit $(($? == {_SSH_FAILED} ? 1 : $?))", silence=silence) as command:
            command.write(given)
            command.close_input()
            output = b"".join(command.output()).decode(errors="replace")
            self.check_login(command)
            return Finished(command.exit_code or 0, output, command.errors)

    def check_login(self, ended: Command) -> None:
        """Raises InfrastructureError if it was the connection or `init` that ended a command, and not its script."""
        assert ended.exit_code is not None
        if ended.exit_code == _SSH_FAILED or ended.exit_code < 0:
            raise TryAgain(f"the connection to {self.host} was lost. {ended.errors}".strip())
        if not ended.began and ended.exit_code == _INIT_FAILED:
            raise InfrastructureError(Reason.PROVIDER, f"`init` failed on {self.host}: {ended.errors}")
        if not ended.began:
            fix = "Neither `init` nor the user's profile may `exit`, or `exec` another shell unless it is interactive"
            said = f"the shell on {self.host} ended before muster's command ran. {fix}. {ended.errors}"
            raise InfrastructureError(Reason.PROVIDER, said.strip())

    def interact(self, script: str) -> int:
        """Runs a script that is attached to this process's terminal, and returns its exit code."""
        argv, env, cwd = self._invocation(self._preamble() + script, has_terminal())
        return subprocess.run(argv, env=env, cwd=cwd).returncode

    def _preamble(self) -> str:
        # Unlike `set -e`, the trap does not reach into functions such as `module`, which are not written for it.
        init = f"trap 'exit {_INIT_FAILED}' ERR\n{{\n{self._init}\n:\n}} </dev/null >&2\ntrap - ERR; set +eu\n"
        return self._profile() + (init if self._init else "") + "shopt -u expand_aliases\n"

    def _profile(self) -> str:
        return _PROFILE


class LocalShell(Shell):
    """The shell that a login to this machine would get."""

    def __init__(self, init: str) -> None:
        super().__init__("this machine", init)

    def _invocation(self, script: str, terminal: bool) -> tuple[list[str], dict[str, str], Path]:
        env = {name: os.environ[name] for name in _LOGIN_VARIABLES if name in os.environ}
        return ["bash", "--norc", "-c", script, "muster"], env, Path("/")

    def _profile(self) -> str:
        # Some systems' profiles replace PATH.
        return f"runners_path=$PATH\n{_PROFILE}PATH=$PATH:$runners_path\n"


class RemoteShell(Shell):
    """The shell of a login over SSH. Its scripts share one connection, which is made again once it has been lost."""

    def __init__(self, host: str, settings: SshSettings, init: str) -> None:
        super().__init__(host, init)
        self._settings = settings
        self._connecting = threading.Lock()
        self._connection: Command | None = None
        self._folder = Path()
        self._idle_sessions: list[tuple[Session, ExitStack]] = []

    def run(self, script: str, given: bytes = b"") -> Finished:
        session, ending = self._take_session()
        with ending:
            if not (finished := session.run(script, given)):
                self.check_login(session.command)
                raise TryAgain(f"the shell on {self.host} has ended. {session.command.errors}".strip())
            self._idle_sessions.append((session, ending.pop_all()))
        return finished

    def _take_session(self) -> tuple[Session, ExitStack]:
        """Returns a session that no other thread is using, and what ends it."""
        with suppress(IndexError):
            while True:
                session, ending = self._idle_sessions.pop()
                if session.is_usable():
                    return session, ending
                ending.close()
        ending = ExitStack()
        return Session(ending.enter_context(self.start(Session.loop, silence=_USUAL_SILENCE))), ending

    def _invocation(self, script: str, terminal: bool) -> tuple[list[str], dict[str, str], Path]:
        with self._connecting:
            self._finish_login()
            if not (self._connection and self._connection.is_running()):
                self._begin_login()
                self._finish_login()
            # The user's own shell reads this line, and may be csh or fish.
            escaped = re.sub(r"['\\!\n]", lambda found: f"\\0{ord(found[0]):03o}", script)
            line = f"""exec bash --norc -c 'eval "$(printf %b "$1")"' muster '{escaped}'"""
            return ["ssh", "-t" if terminal else "-T", *self._options(), line], dict(os.environ), self._folder

    def dial(self) -> None:
        with self._connecting:
            if not self._connection:
                self._begin_login()

    def _options(self) -> list[str]:
        # The socket is named from within its folder, since its whole path may be too long for one.
        return ["-F", "ssh_config", "-S", "socket", "--", self.host]

    def _begin_login(self) -> None:
        if not shutil.which("ssh"):
            raise BadInput("there is no `ssh` on the PATH; install OpenSSH's client")
        if self._connection:
            self._connection.close()
        self._connection, self._folder = None, Path(tempfile.mkdtemp(prefix="ssh-", dir=private_folder()))
        write_config(self._settings, [self.host], self._folder)
        argv = ["sh", "-c", _SHARED_CONNECTION, str(self._folder), "-T", *self._options()]
        self._connection = Command(argv, self.host, os.environ, self._folder, silence=6 * CONNECT_SECONDS)

    def _finish_login(self) -> None:
        if not (connection := self._connection) or connection.began:
            return
        self._connection = None
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            if not connection.await_beginning():
                raise _why_no_login(self.host, connection.errors, has_key=bool(self._settings.key))
            on_failure.pop_all()
        self._connection = connection


def _why_no_login(host: str, errors: str, *, has_key: bool) -> InfrastructureError:
    lines = [line.rstrip(".") for line in errors.splitlines() if line and not line.startswith("@")]
    said = f"cannot log in to {host}: {'. '.join(lines[-3:]) or 'the connection was closed'}"
    if "Permission denied (" in errors and not has_key:
        said += ". ssh had only your own keys, since no `key-secret` names a variable that is set"
    for words, fix in _REFUSALS.items():
        if words in errors:
            return InfrastructureError(Reason.PERMISSION, f"{said}. {fix}")
    return TryAgain(said)


_opening = threading.Lock()
_remote_shell = cache(RemoteShell)


def shell_on(host: str | None, settings: SshSettings, init: str) -> Shell:
    """Returns the shell on a host, or else on this machine. All in this process who ask for the same one share it."""
    with _opening:
        return _remote_shell(host, settings, init) if host else LocalShell(init)
