"""A suite of uneven tests in 4 shards, against its time without shards divided by 4.

The tests sleep, so that four shards fit on two cores. What is timed is each cell's `run` phase as its result.json has
it: from the start of the ranks to their end, with pytest's own start and collection. The first run has no shards, and
`muster record` takes the durations from it. No run loads the plugins of muster's own test environment, which the tests
do not use.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

SHARDS = 4
TARGET = 1.15
SECONDS = 48
FILES, TESTS_IN_A_FILE = 10, 8
PROGRAMS = Path(sys.executable).parent
CONFIG = f"""\
suites:
  whole:
    defaults: &job {{launcher: plain, pytest: tests, coverage: false, durations: .test_durations}}
  balanced: {{shards: {SHARDS}, defaults: *job}}
  even: {{shards: {SHARDS}, defaults: {{launcher: plain, pytest: tests, coverage: false}}}}
"""


def write_tests(folder: Path) -> None:
    """Writes tests whose times are log-normal, as real ones roughly are, in files of which some are slower."""
    chance = random.Random(0)
    files = [[chance.lognormvariate(number / 4, 1) for _ in range(TESTS_IN_A_FILE)] for number in range(FILES)]
    scale = SECONDS / sum(map(sum, files))
    folder.mkdir()
    for number, times in enumerate(files):
        tests = [f"def test_{index}(): time.sleep({time * scale:.3f})\n" for index, time in enumerate(times)]
        (folder / f"test_{number}.py").write_text("import time\n" + "".join(tests))


def muster(folder: Path, *arguments: str) -> None:
    env = {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": str(folder.parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(["muster", *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def slowest(folder: Path, suite: str) -> tuple[float, float]:
    """Runs the suite. Returns its cells' longest `run` phase, and their longest time within tests."""
    muster(folder, "run", suite)
    results = [json.loads(each.read_bytes()) for each in folder.glob(f"muster-results/{suite}*/result.json")]
    assert sum(len(each["tests"]) for each in results) == FILES * TESTS_IN_A_FILE
    in_tests = max(sum(test["seconds"] for test in each["tests"]) for each in results)
    return max(each["seconds"]["run"] for each in results), in_tests


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "project")
        folder.mkdir()
        write_tests(folder / "tests")
        (folder / "muster.yml").write_text(CONFIG)
        subprocess.run(["git", "init", "--quiet"], cwd=folder, check=True)
        share, share_of_tests = (each / SHARDS for each in slowest(folder, "whole"))
        muster(folder, "record")
        (balanced, in_tests), (even, _) = slowest(folder, "balanced"), slowest(folder, "even")
    figures = f"{balanced:.1f} s against {share:.1f} s"
    print(f"the slowest of {SHARDS} shards: {balanced / share:.2f}x (target: at most {TARGET}x); {figures}")
    print(f"its time within tests alone: {in_tests / share_of_tests:.2f}x; {in_tests:.1f} s")
    print(f"the slowest without durations: {even / share:.2f}x; {even:.1f} s")
    return int(balanced / share > TARGET)


if __name__ == "__main__":
    sys.exit(main())
