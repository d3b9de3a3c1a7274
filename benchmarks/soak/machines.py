"""What the soak adds on machines that have other users: retries, rival runs, bystanders and runs that are abandoned."""

import secrets
import signal
import time
from abc import abstractmethod

from benchmarks.soak.counting import check_logs
from benchmarks.soak.trial import CANCELLED, PASSED, Trial
from tests.kube.jobs import outcome
from tests.support.waiting import wait_for

COMMON_FAULTS = ("rank-fails", "hang", "signal", "muster-killed", "abandoned", "pool-deleted", "rivals")
# No verdict is right for a run whose muster never comes back.
ABANDONED = ("abandoned", "deleted")


class MachinesTrial(Trial):
    """A run on SSH hosts, on Slurm or in containers. With a retry, it has to pass in spite of a lost node."""

    early_moments = ("requested", "starting")
    # Less than the two minutes for which muster waits for a node of which nobody can tell it anything.
    hang_seconds = 100

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.retries = self.random.randrange(2)

    @abstractmethod
    def write_config(self, repo, user):
        """Writes muster.yml for a run as this one of the lab's users, and returns its new gate."""

    @abstractmethod
    def has_begun(self, level):
        """Says whether the run has asked for its nodes (0), or has begun to start on one (1)."""

    def new_repo(self, folder):
        repo = super().new_repo(folder)
        repo.env["MUSTER_RUN"] = str(secrets.randbelow(10**12))
        return repo

    def reach_early_moment(self):
        level = int(self.moment == "starting")
        wait_for(lambda: self.has_begun(level) or self.run.code is not None, "the run to begin")

    def length_of_moment(self):
        return 1 if self.moment == "running" else 0.5

    def await_verdict(self, expected):
        # Where the fault may have missed the job, or the job gets another try, it must be able to end.
        may_miss = self.moment in self.early_moments and expected[0] == "infrastructure"

        def is_over():
            if expected == PASSED or may_miss or "; trying again" in self.run.output:
                self.open_gate()
            return self.is_over()

        wait_for(is_over, lambda: f"a verdict, after: {self.run.stderr[-600:]}", self.hang_seconds)

    def allowed(self, expected):
        if expected[0] != "infrastructure":
            return super().allowed(expected)
        if self.retries:
            return {PASSED}
        # Before the ranks run, the pool can still be made of other nodes.
        return {expected} if self.moment == "running" else {expected, PASSED}

    def check(self, expected):
        self.timed["from a verdict to muster's exit"] = self.leaving
        if expected == ABANDONED:
            self.outcome = expected
            return
        super().check(expected)
        tries = self.repo.result()["earlier_tries"]
        due = [expected[1]] if self.retries and expected[0] == "infrastructure" else []
        assert tries == due or (not tries and self.moment != "running"), f"its earlier tries are {tries}, not {due}"

    def delete_from_elsewhere(self):
        """Runs `pool delete` with no state but the run's id."""
        self.repo.muster("pool", "delete", "--state", str(self.folder / "fresh"), "--out", str(self.folder / "out"))

    def fault_abandoned(self):
        self.run.signal(signal.SIGKILL).wait(None)
        time.sleep(self.random.uniform(0, 2))
        self.delete_from_elsewhere()
        return ABANDONED

    def fault_pool_deleted(self):
        wait_for(lambda: self.has_begun(1) or self.is_over(), "something to delete")
        self.delete_from_elsewhere()
        return CANCELLED

    def fault_rivals(self):
        """Starts one or two more runs on the same machines, and lets each run end a moment after it has begun."""
        runs = {self.run: self.gate}
        for number in range(self.random.choice([1, 2])):
            repo = self.new_repo(self.folder / f"rival-{number}")
            gate = self.write_config(repo, self.random.choice(["tester", "other"]))
            runs[repo.start("run")] = gate

        def all_have_ended():
            counting = [gate for run, gate in runs.items() if "tick 10\n" in run.output]
            for gate in counting:
                (gate / "open").touch()
            return all(run.code is not None for run in runs)

        wait_for(all_have_ended, lambda: f"all to end: {[run.stderr[-300:] for run in runs]}", self.hang_seconds)
        for repo, run in zip(self.repos, runs, strict=True):
            result = repo.result()
            assert (outcome(result), result["earlier_tries"], run.code) == (PASSED, [], 0), run.stderr[-600:]
            check_logs(repo)
        return PASSED
