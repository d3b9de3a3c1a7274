"""A command or a shell in a container, attached to this process's terminal."""

from __future__ import annotations

import os
import select
import shutil
import sys
import termios
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from muster.backends.kubernetes.boot import LAYOUT
from muster.kube.client import Client
from muster.kube.execution import STDERR, STDOUT, Execution, execute

_ENTER = f"""\
cd {LAYOUT.checkout} 2>/dev/null
[ ! -r {LAYOUT.rank_environment} ] || . {LAYOUT.rank_environment}
[ $# -eq 0 ] || exec "$@"
command -v bash >/dev/null && exec bash
exec sh
"""


def enter(client: Client, pod: str, container: str, command: Sequence[str]) -> int:
    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    script = ["sh", "-c", _ENTER, "muster", *command]
    with execute(client, pod, container, script, silence=None, terminal=terminal) as execution, _raw(terminal):
        return _relay(execution, terminal)


def _relay(execution: Execution, terminal: bool) -> int:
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
def _raw(terminal: bool) -> Iterator[None]:
    if not terminal:
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
