"""`muster --help` and `muster generate`, against an empty start of the same Python.

Each figure is the least of several rounds, and the commands take turns within a round.
On a busy machine, go by CPU time.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 12
MUSTER = str(Path(sys.executable).with_name("muster"))

CONFIG = """\
action: example/muster@{commit}
clusters:
  ci: {{provider: eks, name: gpu-ci, region: us-east-2, role: "arn:aws:iam::111122223333:role/ci", namespace: ci}}
node-types:
  t4: {{cluster: ci, machine: [g4dn.xlarge], gpus: 1, price-per-hour: 0.53}}
suites:
  multi-node:
    on: {{push: {{branches: [main]}}, pull_request: {{label: gpu}}, schedule: nightly}}
    matrix:
      python: [3.10, 3.11, 3.12, 3.13, 3.14]
      torch: [2.5, 2.6, 2.7, 2.8, 2.9]
      node-type: [t4]
      job: [jobs/*.yml]
    defaults: {{timeout: 30m}}
"""
JOB = """\
image: pytorch/pytorch:${{ matrix.torch }}.0-cuda12.8-cudnn9-runtime
nodes: 2
python: ${{ matrix.python }}
packages: ["torch==${{ matrix.torch }}.*"]
setup: pip install -e .
pytest: tests/NAME -m gpu
env: {NCCL_DEBUG: WARN}
secrets: [HF_TOKEN]
coverage: {source: [mypkg], fail-under: 80}
outputs: ["metrics/*.json"]
"""


def repository(folder: Path, cells: int) -> Path:
    (folder / "jobs").mkdir(parents=True)
    (folder / "muster.yml").write_text(CONFIG.format(commit="1" * 40))
    for number in range(cells // 25):
        (folder / f"jobs/job-{number}.yml").write_text(JOB.replace("NAME", f"part_{number}"))
    return folder


def clocks() -> dict[str, float]:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"wall": time.perf_counter(), "CPU": used.ru_utime + used.ru_stime}


def seconds(command: list[str]) -> dict[str, float]:
    start = clocks()
    subprocess.run(command, check=True, capture_output=True)
    return {clock: now - start[clock] for clock, now in clocks().items()}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        # As after an install, every module is compiled once and not on each start.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch}/compiled"
        small, large = (repository(Path(scratch, str(cells)), cells) for cells in (25, 250))
        commands = {
            "python": [sys.executable, "-c", "pass"],
            "help": [MUSTER, "--help"],
            "25": [MUSTER, "-C", str(small), "generate"],
            "250": [MUSTER, "-C", str(large), "generate"],
        }
        rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(ROUNDS)]
        assert (large / ".github/workflows/muster-multi-node.yml").read_text().count("_job-9") >= 25
    rows = [
        ("muster --help", "help", "an empty Python start", "python", 8),
        ("generate, 250 cells", "250", "an empty Python start", "python", 40),
        ("generate, 250 cells", "250", "generate, 25 cells", "25", 10),
    ]
    missed = False
    for clock in clocks():
        best = {name: min(each[name][clock] for each in rounds) for name in commands}
        for work, measured, against, baseline, target in rows:
            ratio = best[measured] / best[baseline]
            times = f"{best[measured] * 1000:.0f} ms against {best[baseline] * 1000:.0f} ms for {against}"
            print(f"{work}, {clock} time: {ratio:.1f}x (target: at most {target}x); {times}")
            missed |= ratio > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
