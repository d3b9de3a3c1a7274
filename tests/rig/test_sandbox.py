"""The sandbox has no way out, and nothing outlives it."""

import fcntl
import signal
import sys
from pathlib import Path

import pytest

from tests.support import sandbox
from tests.support.tools import REPOSITORY
from tests.support.waiting import wait_for

LEAVES_A_DAEMON = """
import subprocess, time
from tests.support import sandbox
sandbox.enter()
print(open("/proc/net/route").read().splitlines()[1:], flush=True)
subprocess.Popen(["flock", "lock", "sh", "-c", "echo locked; sleep 600"], start_new_session=True)
time.sleep(600)
"""


def is_free(path: Path):
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_it_has_no_route_and_a_kill_ends_all_inside(repo):
    if not sandbox.inside():
        pytest.skip("the sandbox needs root on Linux")
    env = {"PYTHONPATH": REPOSITORY, "MUSTER_TEST_SANDBOX": None}
    run = repo.spawn(sys.executable, "-c", LEAVES_A_DAEMON, env=env)
    run.wait_for_line("^locked$")
    assert run.stdout.startswith("[]\n")
    assert not is_free(repo.root / "lock")

    run.signal(signal.SIGKILL)
    wait_for(lambda: is_free(repo.root / "lock"))
