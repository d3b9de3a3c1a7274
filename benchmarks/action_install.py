"""An action's own install, cold and then warm, against `pip install` of the same packages.

usage: python -m benchmarks.action_install

Both sides install from the tests' wheelhouse with empty caches, so the network plays no part. The cold install has
no uv on PATH, as on GitHub's runners. pip compiles all bytecode at once and muster leaves that to the first import,
so a third line adds a first command to both sides.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.tools import OFFLINE, REPOSITORY

ROUNDS = 2
INSTALLER = REPOSITORY / "generator/muster/action/install.py"
INSTALL = [sys.executable, "-I", "-c", f"import runpy; runpy.run_path({str(INSTALLER)!r})['install']()"]
FIRST_USE = ["-m", "muster", "-C", REPOSITORY / "examples/ddp", "render"]


def seconds(command, env):
    start = time.perf_counter()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.perf_counter() - start


def one_round(folder):
    env = {**OFFLINE, "PATH": os.defpath, "HOME": str(folder), "RUNNER_TEMP": str(folder)}
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "pip"], check=True)
    python = folder / "pip/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "-r", REPOSITORY / "locks/base.txt"]
    baseline, cold, warm = seconds(pip, env), seconds(INSTALL, env), seconds(INSTALL, env)
    (private,) = folder.glob("muster-*/venv/bin/python")
    baseline_use = seconds([python, *FIRST_USE], env | {"PYTHONPATH": str(REPOSITORY / "generator")})
    return {
        "cold": (cold, baseline),
        "warm": (warm, baseline),
        "cold, and a first command": (cold + seconds([private, *FIRST_USE], env), baseline + baseline_use),
    }


def main():
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder)))
    for name in rounds[0]:
        ours, baseline = (statistics.median(each[name][side] for each in rounds) for side in (0, 1))
        print(f"action install, {name}: {ours:.2f} s, pip {baseline:.2f} s, ratio {ours / baseline:.3f}")


if __name__ == "__main__":
    main()
