"""Lets a person look into a job's pods: their state as text, and a shell in a container."""

from __future__ import annotations

import json
import os
import select
import shutil
import sys
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from muster.clients.kube.client import Client
from muster.clients.kube.execution import STDERR, STDOUT, Execution, execute
from muster.clients.kube.resources import EVENTS, JOBS, NODES, PODS, Object
from muster.core.console.screen import has_terminal
from muster.core.errors import MusterError
from muster.core.ownership import JOB
from muster.platforms.kubernetes.pods.boot import LAYOUT

_MOST_PODS = 16

_ENTER = f"""\
cd {LAYOUT.checkout} 2>/dev/null
[ ! -r {LAYOUT.rank_environment} ] || . {LAYOUT.rank_environment}
[ $# -eq 0 ] || exec "$@"
command -v bash >/dev/null && exec bash
exec sh
"""


def describe(client: Client, job: str, others: Sequence[Object] = ()) -> dict[str, str]:
    """Returns {file name: text} on all that is labelled with this job's name, and on its `others` objects."""
    try:
        pods = client.list(PODS, {JOB: job})
        jobs = [*client.list(JOBS, {JOB: job}), *others]
    except MusterError as error:
        return {"cluster.txt": f"{error}\n"}
    names = {each["metadata"]["name"] for each in (*pods, *jobs)}
    hosts = sorted({pod["spec"].get("nodeName") for pod in pods} - {None})[:_MOST_PODS]
    sections: dict[str, Callable[[], str]] = {
        "job.json": lambda: _dump(jobs),
        "pods.json": lambda: _dump(pods),
        "events.txt": lambda: _events(client, job, names | set(hosts)),
        "nodes.json": lambda: _dump([node for host in hosts if (node := client.get(NODES, host))]),
    }
    files = {}
    for name, section in sections.items():
        with suppress(MusterError):  # a Role cannot read nodes
            files[name] = section()
    return files


def log_tail(client: Client, pod: str, container: str) -> str:
    """Returns the last lines of a container's log, or nothing if they cannot be had."""
    try:
        chunks = client.stream(client.path(PODS, pod, "log"), {"container": container, "tailLines": 40}, silence=5)
        return b"".join(chunks)[-8000:].decode(errors="replace")
    except MusterError:
        return ""


def _dump(objects: Sequence[Object]) -> str:
    for each in objects:
        each["metadata"].pop("managedFields", None)
        each.get("status", {}).pop("images", None)
    return json.dumps(objects, indent=2) + "\n"


def _events(client: Client, job: str, names: set[str]) -> str:
    lines = []
    for event in client.list(EVENTS):
        subject = event["involvedObject"]
        if subject.get("name") in names or subject.get("name", "").startswith(job):
            when = event.get("lastTimestamp") or event.get("eventTime") or ""
            what = f"{event.get('type')} {event.get('reason')}: {event.get('message', '')}"
            lines.append(f"{when} {subject.get('kind')}/{subject['name']} {what}\n")
    return "".join(sorted(lines))


def enter(client: Client, pod: str, container: str, command: Sequence[str]) -> int:
    """Runs `command`, or a shell, in the ranks' environment, attached to this terminal. Returns its exit code."""
    terminal = has_terminal()
    script = ["sh", "-c", _ENTER, "muster", *command]
    with execute(client, pod, container, script, silence=None, terminal=terminal) as execution, _raw_mode(terminal):
        return _pass_through(execution, terminal)


def _pass_through(execution: Execution, terminal: bool) -> int:
    outputs = {STDOUT: sys.stdout.buffer, STDERR: sys.stderr.buffer}
    keyboard = sys.stdin.fileno()
    sources = [execution.fileno(), keyboard]
    size = None
    while execution.exit_code is None:
        if terminal and size != shutil.get_terminal_size():
            size = shutil.get_terminal_size()
            execution.resize(*size)
        ready = [execution.fileno()] if execution.has_buffered() else select.select(sources, [], [], 0.25)[0]
        if execution.fileno() in ready:
            channel, data = execution.receive()
            if channel in outputs:
                outputs[channel].write(data)
                outputs[channel].flush()
        elif keyboard in ready:
            if typed := os.read(keyboard, 1 << 14):
                execution.write(typed)
            else:
                sources.remove(keyboard)
                execution.close_stdin()
    return execution.exit_code


@contextmanager
def _raw_mode(terminal: bool) -> Iterator[None]:
    if not terminal:
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
