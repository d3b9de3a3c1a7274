"""One run of the soak: its course, the faults that every platform has, and what is checked at its end."""

import random
import signal
import time
from abc import ABC, abstractmethod

from benchmarks.soak.counting import PROGRAM, check_logs
from tests.kube.jobs import outcome
from tests.support.repo import Repo
from tests.support.waiting import wait_for

PASSED, CANCELLED = ("passed", "ok"), ("cancelled", "cancelled")
LOST, EVICTED = ("infrastructure", "node-lost"), ("infrastructure", "evicted")


class Trial(ABC):
    """One run. Each `fault_` method injects its fault, and returns the outcome that it must lead to.

    `gate` is the folder through which the ranks are steered. A subclass sets it in `prepare`.
    """

    platform: str
    faults: tuple[str, ...]
    # The two moments before the ranks run.
    early_moments: tuple[str, str]
    hang_seconds = 180

    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.fault = self.random.choice(self.faults)
        self.moment = self.random.choice([*self.early_moments, "running", "running", "ending"])
        self.rank = self.random.randrange(2)
        self.retries, self.is_wrong, self.repos = 0, False, []
        # {what: seconds}, for the faults whose handling has a promised time.
        self.timed = {}

    def __str__(self):
        retry = ", with a retry" if self.retries else ""
        return f"{self.folder.name.replace('-', ' ')}: {self.fault} when {self.moment}{retry}"

    @classmethod
    @abstractmethod
    def start_labs(cls, folder, workers):
        """Returns for each worker what its runs get in `prepare`."""

    @abstractmethod
    def prepare(self, lab):
        """Writes muster.yml, with a job that has the `job_keys`."""

    @abstractmethod
    def reach_early_moment(self):
        """Waits for the first of the `early_moments`, or for the second if that is this run's."""

    @abstractmethod
    def check_nothing_left(self):
        """Fails if the run has left anything, or has removed what was not its own."""

    def play(self, lab):
        """Does the run, and raises AssertionError if it is wrong.

        It sets `outcome`, the `seconds` from the fault to the verdict, and those from then to muster's `leaving`.
        """
        self.repo = self.new_repo(self.folder)
        self.prepare(lab)
        self.run = self.repo.start("run")
        self._reach_moment()
        self.struck = time.monotonic()
        expected = getattr(self, f"fault_{self.fault.replace('-', '_')}")()
        self.await_verdict(expected)
        self.seconds = time.monotonic() - self.struck
        self.time_the_promises()
        self.run.wait(None, self.hang_seconds)
        self.leaving = time.monotonic() - self.struck - self.seconds
        self.check(expected)
        if self.fault == "muster-killed":
            self.repo.muster("pool", "delete")
        self.check_nothing_left()

    def new_repo(self, folder):
        self.repos.append(repo := Repo(folder).write({"count.py": PROGRAM}))
        repo.env["MUSTER_STATE"] = folder / "state"
        return repo

    def job_keys(self, gate):
        """`gate` is the path by which the ranks know that folder."""
        return {
            "run": "python3 count.py",
            "env": {"GATE": gate},
            "infra-retries": self.retries,
            "grace": "2s",
            "silence-timeout": "5s" if self.fault == "hang" else "10m",
        }

    def _reach_moment(self):
        self.reach_early_moment()
        if self.moment not in self.early_moments:
            self.run.wait_for_line("tick 0$", count=2)
        if self.moment == "ending":
            self.open_gate()
        time.sleep(self.random.uniform(0, self.length_of_moment()))

    def length_of_moment(self):
        return 0.3 if self.moment == self.early_moments[0] else 1

    def open_gate(self):
        (self.gate / "open").touch()

    def is_over(self):
        return self.run.code is not None or bool(self.repo.results())

    def await_verdict(self, expected):
        if expected == PASSED:
            self.open_gate()
        wait_for(self.is_over, "a verdict", self.hang_seconds)

    def time_the_promises(self):  # noqa: B027
        """Adds to `timed`, at the moment of the verdict."""

    def allowed(self, expected):
        """Returns the outcomes that are right."""
        # A fault at the very end may come too late to matter.
        return {expected, PASSED} if self.moment == "ending" else {expected}

    def check(self, expected):
        result = self.repo.result()
        self.outcome = outcome(result)
        assert self.outcome in self.allowed(expected), f"{'/'.join(self.outcome)}: {result['message']}"
        code = {"passed": 0, "infrastructure": 3, "cancelled": 130}.get(result["verdict"], 1)
        signalled_while_leaving = self.fault in ("signal", "muster-killed") and self.moment == "ending"
        assert self.run.code == code or signalled_while_leaving, f"exit code {self.run.code}: {self.run.stderr[-600:]}"
        assert result["verdict"] != "failed" or result["culprit_rank"] == self.rank, "another rank is blamed"
        check_logs(self.repo)

    def fault_rank_fails(self):
        (self.gate / f"fail-{self.rank}").touch()
        return "failed", "exit-code"

    def fault_hang(self):
        (self.gate / f"hang-{self.rank}").touch()
        return "timed-out", "silence"

    def fault_signal(self):
        self.run.signal(self.random.choice([signal.SIGINT, signal.SIGTERM]))
        return CANCELLED

    def fault_muster_killed(self):
        self.run.signal(signal.SIGKILL).wait(None)
        if not self.repo.results():
            self.run = self.repo.start("job", "wait")
        return PASSED

    def close(self):
        """Leaves the lab fit for the next run."""
        for repo in self.repos:
            repo.close()
