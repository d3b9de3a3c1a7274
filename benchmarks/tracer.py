"""A pure Python loop under coverage, on nodes whose Python is not the runner's and has no coverage of its own.

The loop times itself, so muster's start is not in it. Each figure is the best of several rounds, in which the sides
take turns. The baseline is `coverage run` with the coverage that pip installs in that Python. Needs scripts/setup,
and a package index.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.tools import MORE_PYTHONS, OFFLINE, OTHER_PYTHONS, TOOLS

ROUNDS = 12
TARGET = 1.2
MUSTER = str(Path(sys.executable).with_name("muster"))
PROGRAM = """\
import time

def loop():
    total = 0
    for number in range(2_000_000):
        if number % 3:
            total += number
        else:
            total -= 1

began = time.process_time()
loop()
print("seconds", time.process_time() - began)
"""
CONFIG = "suites: {loop: {defaults: {nodes: 1, launcher: plain, run: python main.py}}}\n"


def seconds(command: list[str], folder: Path, env: dict[str, str]) -> float:
    done = subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True, text=True)
    (found,) = re.findall(r"seconds ([\d.]+)", done.stdout)
    return float(found)


def compare(version: str, scratch: Path) -> float:
    """Prints the row for one Python, and returns its ratio to `coverage run`."""
    folder, installed = scratch / "project", scratch / version
    pip = [f"{TOOLS}/python{version}/env/bin/python", "-m", "pip", "install", "--quiet", "--root-user-action=ignore"]
    subprocess.run([*pip, "--disable-pip-version-check", "--target", installed, "coverage[toml]"], check=True)
    (theirs_is,) = (each.stem.partition("-")[2] for each in installed.glob("coverage-*.dist-info"))
    # Only the runner has wheels to take from, and its cache is empty at first.
    env = {"PATH": f"{TOOLS}/python{version}/env/bin:/usr/bin:/bin", "HOME": str(scratch), **OFFLINE}
    theirs = {"PYTHONPATH": str(installed), "COVERAGE_FILE": str(scratch / "data")}
    sides = [
        (["python", "main.py"], env),
        (["python", "-m", "coverage", "run", "--branch", "main.py"], env | theirs),
        ([MUSTER, "run"], env),
    ]
    rounds = [[seconds(command, folder, variables) for command, variables in sides] for _ in range(ROUNDS)]
    bare, plain, ours = map(min, zip(*rounds, strict=True))
    print(
        f"a pure Python loop under coverage on Python {version}: {ours / plain:.2f}x `coverage run` of {theirs_is} "
        f"(target: at most {TARGET}x), and {ours / bare:.1f}x no coverage; {ours:.2f} s against {plain:.2f} s and "
        f"{bare:.2f} s"
    )
    return ours / plain


def main() -> int:
    others = {*OTHER_PYTHONS, *MORE_PYTHONS} - {"{}.{}".format(*sys.version_info)}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "project")).mkdir()
        (folder / "main.py").write_text(PROGRAM)
        (folder / "muster.yml").write_text(CONFIG)
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        ratios = [compare(version, Path(scratch)) for version in sorted(others, key=lambda each: int(each[2:]))]
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
