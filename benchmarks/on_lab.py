"""What the benchmarks on the lab share."""

import compileall
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support import sandbox
from tests.support.lab import Lab
from tests.support.tools import REPOSITORY


def enter_sandbox(name):
    """Moves into the namespaces that every lab needs, and returns a new folder."""
    sandbox.enter()
    if not sandbox.inside():
        sys.exit("the lab needs root on Linux")
    compileall.compile_dir(REPOSITORY / "generator", quiet=1)  # as an install does
    return Path(tempfile.mkdtemp(prefix=f"muster-{name}-"))


def start_lab(name):
    """Returns the Kubernetes lab, and a new folder that holds it."""
    folder = enter_sandbox(name)
    return Lab(folder / "lab").start(), folder


class Cost(NamedTuple):
    wall: float
    cpu: float

    def __sub__(self, other):
        return Cost(self.wall - other.wall, self.cpu - other.cpu)

    def __str__(self):
        return f"{self.wall:.1f} s ({self.cpu:.1f} s CPU)"

    def against(self, other, name):
        return f"{self}, {name} {other}: {self.wall / other.wall:.2f}x ({self.cpu / other.cpu:.2f}x CPU)"


def clocks():
    return Cost(time.monotonic(), cpu_by_program().total())


def cpu_by_program():
    """The sandbox's /proc shows only its own processes, and each counts the children that it has buried."""
    seconds = Counter()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            name, _, fields = Path("/proc", process, "stat").read_text().partition("(")[2].rpartition(")")
            seconds[name] += sum(map(int, fields.split()[11:15])) / os.sysconf("SC_CLK_TCK")
    return seconds
