"""What the benchmarks on this machine's own processes share."""

import compileall
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PROGRAMS = Path(sys.executable).parent


@contextlib.contextmanager
def project(files, **suites):
    """Yields a repository with these files, and a suite for each of these jobs."""
    compileall.compile_dir(Path(__file__).parents[1] / "generator", quiet=1)  # as an install does
    config = json.dumps({"suites": {name: {"defaults": job} for name, job in suites.items()}})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in {**files, "muster.yml": config}.items():
            (folder / name).write_text(text)
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        yield folder


def bare_torchrun(*arguments):
    """Returns the commands that run a program on two nodes of this machine."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return [["torchrun", *options, f"--node_rank={node}", *arguments] for node in range(2)]


def seconds(commands, folder, code=0, **variables):
    """Runs the commands side by side, and returns the wall time."""
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": str(folder), "GLOO_SOCKET_IFNAME": "lo", **variables}
    quiet = subprocess.DEVNULL
    start = time.perf_counter()
    processes = [subprocess.Popen(each, cwd=folder, env=env, stdout=quiet, stderr=quiet) for each in commands]
    assert {each.wait() for each in processes} == {code}, f"{commands} did not exit with {code}"
    return time.perf_counter() - start


def muster_seconds(suite, folder, passed, code=0):
    """Runs a suite, which has to end with this many passed tests, and returns the wall time."""
    taken = seconds([["muster", "run", suite]], folder, code)
    (result,) = (folder / "muster-results").glob(f"**/{suite}/result.json")
    found = json.loads(result.read_text())
    assert sum(test["outcome"] == "passed" for test in found["tests"]) == passed
    assert not any("preload" in note for note in found["notes"]), found["notes"]
    return taken


def medians(rounds, *sides):
    """Lets the sides take turns, and returns the median of each one's figures."""
    return map(statistics.median, zip(*([side() for side in sides] for _ in range(rounds)), strict=True))


def compare(what, ours, theirs, target=None):
    """Prints one row, and returns whether it misses its target."""
    goal = f" (target: at most {target}x)" if target else ""
    print(f"{what}: {ours / theirs:.2f}x{goal}; {ours:.2f} s against {theirs:.2f} s", flush=True)
    return bool(target) and ours / theirs > target
