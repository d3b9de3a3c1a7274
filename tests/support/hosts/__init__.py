"""Real SSH hosts and a real Slurm cluster with no Docker, inside the test run's sandbox.

    with Hosts(folder) as hosts:
        hosts.run("login", "sbatch --wrap hostname")

`login` has sshd and slurmctld, and each of `hosts.nodes` has sshd and slurmd. They share no files but /shared. Each
`Hosts` has a subnet of its own, which this process reaches by address; the hosts know each other by name too. There is
no accounting and there are no cgroups, and a GPU is only a number in CUDA_VISIBLE_DEVICES. The servers' logs are in
FOLDER/NAME/var/log.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.hosts import settings
from tests.support.hosts.settings import LOGIN, USERS
from tests.support.tools import HOST_PACKAGES, REPOSITORY, SSH_CLIENT, TOOLS
from tests.support.waiting import DEADLINE, wait_for

_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_MOUNTS = sorted(
    {str(REPOSITORY), str(TOOLS), sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)} - {"/usr"}
)
_RUNNER = 254
_NOBODYS_MAC = "02:00:00:00:ff:ff"
_LIST_LEFTOVERS = """
ps -ww -u tester -o stat=,pid=,args= | sed -n 's/^[^Z][^ ]* */process /p'
find /tmp /var/tmp /dev/shm -xdev -user tester -prune -printf 'file %p\\n'
find /home/tester -mindepth 1 -prune -printf 'file %p\\n'
"""


class Hosts:
    def __init__(self, folder, nodes=3):
        self.folder = Path(folder)
        self.nodes = [f"n{index}" for index in range(nodes)]
        self.shared = self.folder / "shared"
        self.python_init = f"export PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH"
        self._numbers = {name: number for number, name in enumerate([LOGIN, *self.nodes], 1)}
        self._subnet = None
        # By name: the `unshare` that waits for a live host, and the id of that host's first process.
        self._live = {}

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Returns once Slurm has all nodes. Also puts an ssh on this process's PATH, if there is none."""
        if not shutil.which("ssh"):
            os.environ["PATH"] += f"{os.pathsep}{SSH_CLIENT}"
        self.folder.mkdir(parents=True, exist_ok=True)
        # Only one process can make a bridge of a given name.
        self._subnet = next(n for n in range(256) if _ip(f"link add hosts{n} type bridge", check=False))
        try:
            _ip(
                f"link set {self._bridge} address {self._mac(_RUNNER)} up",
                f"address add {self.runner_address}/24 dev {self._bridge}",
            )
            settings.write_all(self.folder, {name: self.address(name) for name in self._numbers}, self.runner_address)
            self.key = (self.folder / "key").read_text()
            self.known_hosts = (self.folder / "known_hosts").read_text()
            self._boot(list(self._numbers))
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        for name in list(self._live):
            self.kill(name)
        _ip(*(f"link del {link}" for link in [*map(self._cable, self._numbers), self._bridge]), check=False)

    def address(self, name):
        return f"198.19.{self._subnet}.{self._numbers[name]}"

    @property
    def runner_address(self):
        """This machine's address as the hosts see it."""
        return f"198.19.{self._subnet}.{_RUNNER}"

    def ssh_command(self, name, user="tester"):
        return ["ssh", "-F", str(self.folder / "ssh_config"), f"{user}@{self.address(name)}"]

    def command(self, name, user="tester"):
        """What to put before a command to run it on a host, in the user's home, without SSH. `user` can be root."""
        assert name in self._live, f"{name} is not running"
        uid, home = (0, "/root") if user == "root" else (USERS[user], f"/home/{user}")
        enter = ["nsenter", f"--target={self._live[name][1]}", "--net", "--mount", "--pid", "--uts", "--ipc"]
        variables = [f"PATH={_PATH}", f"HOME={home}", f"USER={user}", f"LOGNAME={user}"]
        return [*enter, f"--setuid={uid}", f"--setgid={uid}", "/usr/bin/env", "-i", "-C", home, *variables]

    def run(self, name, script, user="tester", check=True, input=None):
        """Runs a bash script on a host, even one whose cable is out, and returns its stdout."""
        command = [*self.command(name, user), "bash", "-c", script]
        done = subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=DEADLINE)
        assert not (check and done.returncode), (
            f"{script} on {name} (exit {done.returncode})\n{done.stdout}{done.stderr}"
        )
        return done.stdout

    def kill(self, name):
        """Its processes die and their sockets close. Safe to repeat."""
        if name in self._live:
            waiter, pid = self._live.pop(name)
            if waiter.poll() is None:
                os.kill(pid, signal.SIGKILL)
            waiter.communicate(timeout=DEADLINE)

    def cut(self, name):
        """The same in silence, like a power cut: its peers are left waiting."""
        if name in self._live:
            self.unplug(name)
            self.kill(name)

    def reboot(self, name, sshd=True):
        """Starts a host anew, dead or alive. It keeps its homes and /var/tmp, and loses /tmp and /dev/shm."""
        self.kill(name)
        _ip(f"link del {self._cable(name)}", f"neighbour del {self.address(name)} dev {self._bridge}", check=False)
        self._boot([name], sshd)

    def unplug(self, name):
        """Pulls its cable, while it runs on."""
        _ip(f"link set {self._cable(name)} down")

    def plug(self, name):
        _ip(f"link set {self._cable(name)} up")

    def block_runner(self, name):
        """All packets between this machine and the host are lost, in silence. The hosts still reach each other."""
        self._set_neighbours(name, _NOBODYS_MAC, _NOBODYS_MAC, "permanent")

    def unblock_runner(self, name):
        self._set_neighbours(name, self._mac(self._numbers[name]), self._mac(_RUNNER), "stale")

    def drop_connections(self, name):
        """Kills the processes of sshd that serve connections. Their commands live on, and new logins work."""
        script = 'for pid in $(pgrep -P "$(cat /run/sshd.pid)"); do kill -KILL $(pgrep -P $pid) $pid; done'
        self.run(name, script, "root", check=False)

    def configure_slurm(self, *lines):
        """Adds lines to slurm.conf, and restarts all hosts, since not every setting can change while Slurm runs."""
        with open(self.folder / "etc/slurm/slurm.conf", "a") as file:
            file.writelines(f"{line}\n" for line in lines)
        for name in self._numbers:
            self.kill(name)
            _ip(f"link del {self._cable(name)}", check=False)
        self._boot(list(self._numbers))

    def preempt(self):
        """Has `other` take the nodes of the running jobs for a moment. Returns when they are free again."""
        nodes = ",".join(self.run(LOGIN, "squeue -h -t running -o %N", "root").split())
        assert nodes, "no job is running"
        self.run(LOGIN, f"srun --partition=urgent --exclusive --nodelist={shlex.quote(nodes)} true", "other")

    def slurm_jobs(self):
        """All users' jobs that have not ended. The values are text, and a missing comment is empty."""
        lines = self.run(LOGIN, "squeue -h -o '%i\t%j\t%u\t%T\t%k'", "root").splitlines()
        rows = (line.removesuffix("(null)").split("\t", 4) for line in lines)
        return [dict(zip(("id", "name", "user", "state", "comment"), row, strict=True)) for row in rows]

    def slurm_requests(self, user="tester"):
        """How many requests slurmctld has had from that user."""
        found = re.search(rf"^\s*{user}\s+\(\s*\d+\) count:(\d+)", self.run(LOGIN, "sdiag", "root"), re.MULTILINE)
        return int(found[1]) if found else 0

    def leftovers(self):
        """A line for each process, file and Slurm job that `tester` has on a live host. A folder counts as one."""
        found = [
            f"{name}: {line}"
            for name in self._live
            for line in self.run(name, _LIST_LEFTOVERS, "root", check=False).splitlines()
        ]
        mine = ["find", self.shared, "-uid", str(USERS["tester"]), "-prune", "-printf", "file /shared/%P\n"]
        found += subprocess.run(mine, capture_output=True, text=True).stdout.splitlines()
        jobs = self.slurm_jobs() if LOGIN in self._live else []
        return found + ["job {id} {name} {state}".format(**job) for job in jobs if job["user"] == "tester"]

    def assert_nothing_left(self, seconds=DEADLINE):
        wait_for(lambda: not self.leftovers(), lambda: "these to go:\n" + "\n".join(self.leftovers()), seconds)

    @property
    def _bridge(self):
        return f"hosts{self._subnet}"

    def _cable(self, name):
        return f"{self._bridge}-{self._numbers[name]}"

    def _mac(self, number):
        return f"02:00:00:01:{self._subnet:02x}:{number:02x}"

    def _set_neighbours(self, name, hosts_mac, runners_mac, state):
        _ip(f"neighbour replace {self.address(name)} dev {self._bridge} lladdr {hosts_mac} nud {state}")
        self.run(name, f"ip neighbour replace {self.runner_address} dev eth0 lladdr {runners_mac} nud {state}", "root")

    def _boot(self, names, sshd=True):
        for name in names:
            self._power_on(name, sshd)
        for name in names:
            said = self._live[name][0].stdout.readline()
            assert said == "ready\n", f"{name} did not start: {(self.folder / name / 'boot.log').read_text()}"
        if LOGIN in self._live and (nodes := ",".join(name for name in names if name != LOGIN)):

            def states():
                return set(self.run(LOGIN, f"sinfo -h -N -n {nodes} -o %t", "root", check=False).split())

            wait_for(lambda: set() < states() <= {"idle", "mix", "alloc", "comp"}, f"Slurm to have {nodes}")

    def _power_on(self, name, sshd):
        env = {
            "PATH": _PATH,
            "NAME": name,
            "ADDRESS": self.address(name),
            "LAYERS": ":".join(str(TOOLS / layer / "root") for layer in HOST_PACKAGES),
            "MOUNTS": ":".join(_MOUNTS),
            "SERVERS": ("slurmctld" if name == LOGIN else "slurmd") + (" sshd" if sshd else ""),
            "GPUS": str(settings.GPUS),
        }
        unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"]
        with open(self.folder / name / "boot.log", "w") as log:
            waiter = subprocess.Popen(
                [*unshare, "bash", Path(__file__).with_name("host.sh")],
                cwd=self.folder / name,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        pid = int(waiter.stdout.readline())
        self._live[name] = waiter, pid
        cable, mac = self._cable(name), self._mac(self._numbers[name])
        _ip(
            f"link add {cable} type veth peer name eth0 address {mac} netns {pid}",
            f"link set {cable} master {self._bridge} up",
        )
        print("plugged", file=waiter.stdin, flush=True)


def _ip(*commands, check=True):
    """Runs commands of `ip`, each whatever became of the others, and returns whether all succeeded."""
    batch = "\n".join(commands) + "\n"
    done = subprocess.run(
        ["ip", "-force", "-batch", "-"], input=batch, env={"PATH": _PATH}, capture_output=True, text=True
    )
    assert not (check and done.returncode), f"{batch}{done.stderr}"
    return not done.returncode
