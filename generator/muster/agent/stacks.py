"""Cuts faulthandler's stack dumps down to what a reader needs."""

from __future__ import annotations

import re

_NOISE = re.compile(
    r'File ".*(/_pytest/|/pluggy/|/pytest/__main__|runpy|/muster_pytest|/muster_fork_server)|^Extension modules: '
)
# The thread that answers the agent, and a rank that only waits for the next test.
_OUR_OWN = re.compile(r'muster_hook\.py|muster_pytest\.py", line \d+ in _meet')


def readable_stack(dump: str) -> str:
    """Returns a dump with the main thread first, and without muster's threads and the test runner's frames."""
    if not dump.startswith("Fatal"):
        dump = dump.replace("Current thread ", "Thread ")  # which one took the signal is chance
    threads = [block for block in dump.strip().split("\n\n") if not _OUR_OWN.search(block)]
    # The main thread comes last in a dump, and matters most.
    heading = threads[:1] if dump.startswith("Fatal") else []
    lines = "\n".join([*heading, *reversed(threads[len(heading) :])]).splitlines()
    return "\n".join(line for line in lines if not _NOISE.search(line))
