"""The soak on Slurm, where a run needs two nodes out of three, and the same user has another job on each."""

from benchmarks.soak.hosts import HOST_FAULTS, HostsTrial
from benchmarks.soak.trial import CANCELLED, EVICTED, PASSED
from tests.support.hosts.settings import CPUS, LOGIN
from tests.support.waiting import wait_for

_BYSTANDER = "muster-bystander"
# As in any orderly shutdown, it first saves its state.
_STOP_CONTROLLER = "pid=$(pgrep -ox slurmctld) && kill $pid && while kill -0 $pid 2>/dev/null; do sleep 0.05; done"
_START_CONTROLLER = "setsid slurmctld -D </dev/null >>/var/log/slurmctld.log 2>&1 &"


class SlurmTrial(HostsTrial):
    platform = "slurm"
    faults = (*HOST_FAULTS, "login-reboot", "controller-away", "preemption", "scancel")

    def prepare(self, lab):
        super().prepare(lab)
        submit = f"sbatch --parsable -J {_BYSTANDER} -o /dev/null --wrap 'sleep 3600' -w"
        self.bystanders = {node: self.hosts.run(LOGIN, f"{submit} {node}").strip() for node in self.hosts.nodes}
        wait_for(lambda: {job["state"] for job in self.hosts.slurm_jobs()} == {"RUNNING"}, "the bystanders")

    def node_type_keys(self):
        """Fills the nodes, so that rivals have to wait."""
        return {"cpu": CPUS - 1}

    def _allocation(self):
        """Returns the id and the nodes of the run's Slurm job, while that is in the queue."""
        listed = self.hosts.run(LOGIN, "squeue -h -u tester -t PD,R -o '%j %i %N'", "root").splitlines()
        return next((line.split()[1:] for line in listed if not line.startswith(_BYSTANDER)), [])

    def victim(self):
        nodes = "".join(self._allocation()[1:]) or "n[0-1]"
        return self.hosts.run(LOGIN, f"scontrol show hostnames '{nodes}'", "root").split()[self.rank]

    def check_nothing_left(self):
        running = {job["id"] for job in self.hosts.slurm_jobs() if job["state"] == "RUNNING"}
        for node, job in self.bystanders.items():
            assert job in running or node in self.broken, f"the bystander's job on {node} is gone"
        self.hosts.run(LOGIN, f"scancel {' '.join(self.bystanders.values())}")
        if self.dead:  # Slurm lists a job that has ended until it has given up that node
            wait_for(lambda: all(job["state"] != "COMPLETING" for job in self.hosts.slurm_jobs()), "Slurm to give up")
        super().check_nothing_left()

    def fault_login_reboot(self):
        self.hosts.run(LOGIN, _STOP_CONTROLLER, "root")
        self.random.choice([self.hosts.kill, self.hosts.cut])(LOGIN)
        self.wait_out_outage()
        self.hosts.reboot(LOGIN)
        return PASSED

    def fault_controller_away(self):
        self.hosts.run(LOGIN, _STOP_CONTROLLER, "root")
        self.wait_out_outage()
        self.hosts.run(LOGIN, _START_CONTROLLER, "root")
        return PASSED

    def fault_preemption(self):
        wait_for(lambda: self._allocation()[1:] or self.is_over(), "the allocation to run")
        self.broken.add(node := self.victim())
        self.hosts.run(LOGIN, f"srun --partition=urgent --exclusive --nodelist={node} true", "other")
        return EVICTED

    def fault_scancel(self):
        wait_for(lambda: self._allocation() or self.is_over(), "the allocation")
        for job in self._allocation()[:1]:
            self.hosts.run(LOGIN, f"scancel {job}", self.random.choice(["root", "tester"]), check=False)
        return CANCELLED
