"""What the soaks on SSH hosts and on Slurm share. Each run has a lab of its own, which starts in a moment."""

import time
from abc import abstractmethod

from benchmarks.soak.machines import COMMON_FAULTS, MachinesTrial
from benchmarks.soak.trial import LOST, PASSED
from tests.hosts.sites import Site
from tests.support.hosts import Hosts
from tests.support.waiting import wait_for

HOST_FAULTS = (
    *COMMON_FAULTS,
    *("node-kill", "node-cut", "node-reboot", "agent-killed", "keeper-killed", "login-reset", "login-silent"),
)
# Both look as much like muster's as they can.
_START_BYSTANDER = """
folder={workdir}/muster-bystander.$(hostname)
mkdir "$folder" && echo mine >"$folder/file" && cd "$folder"
setsid sleep 3600 </dev/null >/dev/null 2>&1 &
echo $! >pid
"""
_END_BYSTANDER = """
folder={workdir}/muster-bystander.$(hostname)
[ -e "$folder/file" ] || echo folder
[ "$(ps -o comm= -p "$(cat "$folder/pid")")" = sleep ] && kill "$(cat "$folder/pid")" || echo process
rm -rf "$folder"
"""
# Only a keeper has its pool's bell open for reading.
_FIND_KEEPER = "find /proc/[0-9]*/fd -lname '*/bell' -perm -u+r 2>/dev/null | cut -d/ -f3 | head -1"
_OF_OTHER = "pgrep -a -u other -r D,R,S; find /tmp /var/tmp -xdev -user other -prune -print"


class HostsTrial(MachinesTrial):
    """`broken` holds the nodes whose bystanders the fault itself has ended, and `dead` those that are gone for good."""

    workdir = "/tmp"

    @classmethod
    def start_labs(cls, folder, workers):
        return [None] * workers

    @abstractmethod
    def victim(self):
        """Returns the node that has this run's `rank`, or is likeliest to get it."""

    def prepare(self, lab):
        self.hosts, self.broken, self.dead = Hosts(self.folder / "hosts"), set(), set()
        self.hosts.start()
        self.gate = self.write_config(self.repo, "tester")
        for node in self.hosts.nodes:
            self.hosts.run(node, _START_BYSTANDER.format(workdir=self.workdir))

    def write_config(self, repo, user):
        self.site = Site(self.platform, self.hosts, repo)
        self.site.cluster |= {"user": user, "workdir": self.workdir}
        self.site.node_type |= self.node_type_keys()
        gate = self.hosts.shared / f"gate-{len(self.repos)}"
        gate.mkdir()
        gate.chmod(0o755)
        self.site.write_job(**self.job_keys(f"/shared/{gate.name}"))
        return gate

    def node_type_keys(self):
        return {}

    def has_begun(self, level):
        if level == 0:
            return "requesting " in self.run.output
        return "is on" in self.run.output or self.hosts.run(self.victim(), _FIND_KEEPER, "root")

    def check_nothing_left(self):
        hosts, live = self.hosts, [node for node in self.hosts.nodes if node not in self.dead]
        for node in live:
            missing = hosts.run(node, _END_BYSTANDER.format(workdir=self.workdir)).split()
            assert not missing or node in self.broken, f"a bystander's {' and '.join(missing)} on {node} is gone"
        # After a signal, muster only asks for the deletion. Slurm may then take as long as its KillWait.
        hosts.assert_nothing_left(seconds=20)
        for node in live:
            wait_for(lambda node=node: not hosts.run(node, _OF_OTHER, "root"), f"the other user to leave {node}", 20)
        wait_for(lambda: not list(self.folder.glob("**/temp/**/key")), "the login's key to leave the runner", 20)

    def _break_node(self, how):
        self.broken.add(node := self.victim())
        self.dead.add(node)
        how(node)
        return LOST

    def fault_node_kill(self):
        return self._break_node(self.hosts.kill)

    def fault_node_cut(self):
        return self._break_node(self.hosts.cut)

    def fault_node_reboot(self):
        self._break_node(self.random.choice([self.hosts.kill, self.hosts.cut]))
        time.sleep(self.random.uniform(0, 4))
        self.hosts.reboot(self.dead.pop())
        return LOST

    def _kill_process(self, find):
        """Kills the process that this script finds on the victim, as soon as there is one."""
        script = f'pid=$({find}) && [ -n "$pid" ] && kill -KILL $pid && echo killed'
        wait_for(lambda: self.hosts.run(self.victim(), script, "root", check=False) or self.is_over(), "the process")
        return LOST

    def fault_agent_killed(self):
        return self._kill_process(f'pgrep -o -P "$({_FIND_KEEPER})"')

    def fault_keeper_killed(self):
        return self._kill_process(_FIND_KEEPER)

    def _doors(self):
        """Returns the way to one node, or the ways to all."""
        return {self.site.door_of(node) for node in self.random.choice([[self.victim()], self.hosts.nodes])}

    def fault_login_reset(self):
        for _ in range(self.random.randint(1, 3)):
            for door in self._doors():
                self.hosts.drop_connections(door)
            time.sleep(self.random.uniform(0, 1))
        return PASSED

    def fault_login_silent(self):
        doors = self._doors()
        for door in doors:
            self.hosts.block_runner(door)
        self.wait_out_outage()
        for door in doors:
            self.hosts.unblock_runner(door)
        return PASSED

    def wait_out_outage(self):
        """Waits for up to twice as long as ssh bears silence. The job may end meanwhile."""
        if self.random.randrange(2):
            self.open_gate()
        time.sleep(self.random.uniform(0, 25))

    def close(self):
        super().close()
        self.hosts.stop()
