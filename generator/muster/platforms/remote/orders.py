"""Builds the script that runs a verb of agent/keeper on a node, and the input that brings it the code."""

from __future__ import annotations

import base64
import json
import marshal
import shlex
import zlib
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from muster import agent
from muster.agent.boot import FIND_PYTHON
from muster.agent.keeper import exit_codes
from muster.agent.reasons import Reason, signal_of
from muster.clients.ssh.command import Command
from muster.core.errors import InfrastructureError, TryAgain

_ALWAYS_USED = ("__init__", "follow", "layout", "process", "reasons", "receiver", "threads")
_SELDOM_USED = ("boot", "downloads", "events", "spec", "versions")
_PACKAGES = ("keeper", "containers")

_LOADER = """\
import binascii, json, marshal, sys, zlib
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER
sent = json.loads(sys.stdin.buffer.readline())
unpack = lambda key: zlib.decompress(binascii.a2b_base64(sent[key]))
sources = json.loads(unpack("code"))
compiled = marshal.loads(unpack("compiled")) if sent["magic"] == MAGIC_NUMBER.hex() else {}
code_of = lambda name: compiled.get(name) or compile(sources[name], name, "exec")
packages = {name.rpartition(".")[0] for name in sources}
class Sent:
    find_spec = lambda name, *_: ModuleSpec(name, Sent, is_package=name in packages) if name in sources else None
    create_module = lambda spec: None
    exec_module = lambda module: exec(code_of(module.__name__), vars(module))
sys.meta_path.insert(0, Sent)
from muster_agent.keeper.verbs import main
main(*json.loads(sys.stdin.buffer.readline()), *sys.argv[1:])
"""


@cache
def code_line() -> str:
    """Returns the sources, and the byte code that spares a node with the runner's Python from compiling them."""
    top = Path(agent.__file__).parent
    files = [top / f"{name}.py" for name in (*_ALWAYS_USED, *_SELDOM_USED)]
    files += [file for package in _PACKAGES for file in sorted((top / package).glob("*.py"))]
    sources, compiled = {}, {}
    for file in files:
        parts = file.relative_to(top).with_suffix("").parts
        name = ".".join(("muster_agent", *parts)).removesuffix(".__init__")
        sources[name] = file.read_text(encoding="utf-8")
        if parts[0] in (*_ALWAYS_USED, "keeper"):
            compiled[name] = SourceFileLoader(name, str(file)).get_code(name)
    packed = {"code": _packed(json.dumps(sources).encode()), "compiled": _packed(marshal.dumps(compiled))}
    return json.dumps({**packed, "magic": MAGIC_NUMBER.hex()})


def _packed(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def verb_line(verb: str, **arguments: object) -> str:
    return json.dumps([verb, arguments])


def order(verb: str, **arguments: object) -> bytes:
    """Returns the first lines of input for `verb_script`."""
    return f"{code_line()}\n{verb_line(verb, **arguments)}\n".encode()


def _whereabouts(workdir: str) -> str:
    """Returns lines for sh that set $machine and $workdir. The key's pattern admits nothing but variables to expand."""
    unset = shlex.quote(f"the `workdir` {workdir} has a variable that is not set. Set it in the cluster's `init`")
    is_set = f"(set -u; : {workdir}) 2>/dev/null || {{ echo {unset} >&2; exit {exit_codes.UNFIT}; }}"
    return f"machine=${{SLURMD_NODENAME:-`uname -n`}}\n{is_set}\nworkdir={workdir}\n"


def verb_script(workdir: str) -> str:
    """Returns the script for sh that carries out an `order`."""
    return f'{_whereabouts(workdir)}{FIND_PYTHON}exec "$python" -I -S -c {shlex.quote(_LOADER)} "$machine" "$workdir"'


def enter_script(workdir: str, pool: str, job: str, command: list[str]) -> str:
    """Returns the script for sh that runs a command, or a shell, as the job's ranks on that node are run."""
    return f'{_whereabouts(workdir)}exec sh "$workdir/{pool}.$machine/{job}/enter" {shlex.join(command)}'


def why_unfit(exit_code: int | None, errors: str, host: str) -> str | None:
    """Returns why a node cannot run any job, if that is what a verb's end says."""
    if exit_code == exit_codes.NO_PYTHON:
        return f"{host} has no Python 3.9 or later on its PATH. Put one there with the cluster's `init`"
    if exit_code == exit_codes.UNFIT:
        return f"on {host}, {last_words(errors)}"
    return None


def last_words(errors: str) -> str:
    """Returns the end of a command's stderr on one line, less srun's remark that a task has failed."""
    return "; ".join([line for line in errors.splitlines() if "Exited with exit code" not in line][-3:])


def failure_of(command: Command, host: str) -> InfrastructureError:
    """Returns the error for a verb that has ended without an answer."""
    if unfit := why_unfit(command.exit_code, command.errors, host):
        return InfrastructureError(Reason.PROVIDER, unfit)
    message = f"a command on {host} ended with {command.exit_code}: {last_words(command.errors)}"
    return TryAgain(message) if signal_of(command.exit_code or 0) else InfrastructureError(Reason.PROVIDER, message)
