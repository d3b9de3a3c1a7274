"""What a launch costs with `preload`: under `pytest-each`, and after a test that broke the ranks. Needs PyTorch."""

import itertools
import statistics
import sys

from benchmarks.timing import bare_torchrun, compare, medians, muster_seconds, project, seconds

SHORT = """\
import pytest, torch, torch.distributed as dist

@pytest.mark.parametrize("n", range(8))
def test_sum(n):
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    dist.destroy_process_group()
"""
# Rank 1 dies in each test but the last. It notes when it had its group, which is also when it died.
BREAKING = """\
import os, time, pytest, torch, torch.distributed as dist

@pytest.mark.parametrize("n", range(4))
def test_breaks(n):
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        with open(os.path.expanduser("~/times"), "a") as times:
            print(time.monotonic(), file=times)
        if n < 3:
            os._exit(1)
    dist.barrier()
    dist.destroy_process_group()
"""
TESTS = [f"test_it.py::test_sum[{n}]" for n in range(8)]


def each_test():
    job = {"nodes": 2, "pytest-each": TESTS, "preload": ["torch"]}
    with project({"test_it.py": SHORT}, measured=job, forked={**job, "coverage": False}) as folder:
        loop, ours, measured = medians(
            7,
            lambda: sum(seconds(bare_torchrun("-m", "pytest", test), folder) for test in TESTS),
            lambda: muster_seconds("forked", folder, passed=8),
            lambda: muster_seconds("measured", folder, passed=8),
        )
    missed = compare("pytest-each with preload, against a loop of torchrun", ours, loop, 0.25)
    missed |= compare("the same with coverage and its reports", measured, loop, 0.25)
    return missed


def going_on():
    def gap(suite):
        muster_seconds(suite, folder, passed=1, code=1)
        times = [float(line) for line in (folder / "times").read_text().split()]
        (folder / "times").unlink()
        return statistics.mean(later - earlier for earlier, later in itertools.pairwise(times))

    job = {"nodes": 2, "pytest": "test_it.py"}
    with project({"test_it.py": BREAKING}, fresh=job, forked={**job, "preload": ["torch"]}) as folder:
        fresh, forked = medians(2, lambda: gap("fresh"), lambda: gap("forked"))
    return compare("going on after a rank's death with preload, against a fresh launch", forked, fresh, 0.3)


if __name__ == "__main__":
    sys.exit(each_test() | going_on())
