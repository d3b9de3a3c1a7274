"""A job that prints 1 GB and has every kind of `expect` on its log, against the same job with 10 MB.

Each is a whole `muster run` with a secret to mask. The figure is the peak resident memory of muster's process, which
counts mapped files too. A third of the log is plain lines, a third a coloured progress bar, and a third one line.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 1.5
SMALL, LARGE = 10**7, 10**9
PROGRAMS = Path(sys.executable).parent
SECRET = "hunter2-0123456789"
PROGRAM = r"""
import os, sys
out, third = sys.stdout.buffer, int(os.environ["SIZE"]) // 3
out.write(f"begin with {os.environ['TOKEN']}\n".encode())
for piece in (
    b"step 1234 of the training has the loss 0.125, and took 12.5 ms on this device\n",
    b"\x1b[32m 45%|##########################            |\x1b[0m 1234/5678 [00:12<00:34, 99.9it/s]\r",
    b"0.125 0.25 0.5 1.0 2.0 4.0 8.0 ",
):
    for _ in range(third // (1000 * len(piece))):
        out.write(piece * 1000)
out.write("Größe: 7\nfinal \x1b[1mloss\x1b[0m 0.03\n".encode())
"""
EXPECT = {
    "logs": [
        {"contains": "final loss"},
        {"lacks": "NCCL WARN"},
        {"lacks": r"loss\s+nan"},
        {"matches": r"(?s)^begin.*final loss 0\.0\d+$"},
        {"matches": "Gr[öo]ße: 7"},
    ],
    "metrics": {"loss": {"log": r"final loss (\S+)", "max": 0.05}},
}


def measure(size: int) -> tuple[float, float]:
    """Returns the run's peak memory in MB, and its seconds."""
    job = {"run": "python main.py", "launcher": "none", "coverage": False, "secrets": ["TOKEN"], "expect": EXPECT}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "main.py").write_text(PROGRAM)
        (folder / "muster.yml").write_text(json.dumps({"suites": {"s": {"defaults": job}}}))
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": scratch, "TOKEN": SECRET, "SIZE": str(size)}
        start = time.perf_counter()
        run = subprocess.Popen(
            ["muster", "run"], cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        with run:
            assert run.stderr
            said = run.stderr.read().decode()
            _, status, usage = os.wait4(run.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0 and "proven: ranks, expect" in said, said
        log = folder / "muster-results/s/logs/rank-0.log"
        with log.open("rb") as saved:
            assert saved.readline() == b"begin with ***\n" and log.stat().st_size > 0.95 * size
    return usage.ru_maxrss * 1024 / 1e6, seconds


def main() -> int:
    (small, small_seconds), (large, large_seconds) = measure(SMALL), measure(LARGE)
    print(f"memory for a 1 GB log: {large / small:.2f}x that for 10 MB (target: at most {TARGET}x); ", end="")
    print(f"{large:.0f} MB against {small:.0f} MB")
    print(f"its time: {large_seconds / small_seconds:.0f}x; {large_seconds:.1f} s against {small_seconds:.1f} s")
    return int(large / small > TARGET)


if __name__ == "__main__":
    sys.exit(main())
