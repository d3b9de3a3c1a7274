"""A two-node all-reduce on the local backend, against two bare torchrun processes. Needs PyTorch.

Each figure is the median wall time of several rounds, and the three take turns within a round.
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7
TARGET = 1.15
PROGRAMS = Path(sys.executable).parent
PROGRAM = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""
CONFIG = """\
suites:
  plain: {defaults: {nodes: 2, run: python main.py, coverage: false}}
  measured: {defaults: {nodes: 2, run: python main.py}}
"""


def bare() -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--nnodes=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    return [["torchrun", *options, f"--node_rank={node}", "main.py"] for node in range(2)]


def seconds(commands: list[list[str]], folder: Path) -> float:
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    quiet = subprocess.DEVNULL
    start = time.perf_counter()
    processes = [subprocess.Popen(each, cwd=folder, env=env, stdout=quiet, stderr=quiet) for each in commands]
    assert {each.wait() for each in processes} == {0}, f"{commands} failed"
    return time.perf_counter() - start


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "main.py").write_text(PROGRAM)
        (folder / "muster.yml").write_text(CONFIG)
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        sides = [bare, lambda: [["muster", "run", "plain"]], lambda: [["muster", "run", "measured"]]]
        rounds = [[seconds(side(), folder) for side in sides] for _ in range(ROUNDS)]
    theirs, ours, measured = map(statistics.median, zip(*rounds, strict=True))
    print(f"local all-reduce: {ours / theirs:.2f}x (target: at most {TARGET}x); {ours:.2f} s against {theirs:.2f} s")
    print(f"the same with coverage and its reports: {measured / theirs:.2f}x; {measured:.2f} s")
    return int(ours / theirs > TARGET)


if __name__ == "__main__":
    sys.exit(main())
