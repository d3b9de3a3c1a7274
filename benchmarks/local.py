"""A two-node all-reduce on the local backend, against two bare torchrun processes. Needs PyTorch."""

import sys

from benchmarks.timing import bare_torchrun, compare, medians, project, seconds

PROGRAM = """\
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
dist.destroy_process_group()
"""


def main():
    job = {"nodes": 2, "run": "python main.py"}
    with project({"main.py": PROGRAM}, plain={**job, "coverage": False}, measured=job) as folder:
        theirs, ours, measured = medians(
            7,
            lambda: seconds(bare_torchrun("main.py"), folder),
            lambda: seconds([["muster", "run", "plain"]], folder),
            lambda: seconds([["muster", "run", "measured"]], folder),
        )
    missed = compare("local all-reduce", ours, theirs, 1.15)
    compare("the same with coverage and its reports", measured, theirs)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
