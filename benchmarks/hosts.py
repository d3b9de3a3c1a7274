"""muster against ssh and sbatch by hand, on real sshd and a real Slurm. Needs root.

python -m benchmarks.hosts [ssh] [slurm]
"""

import shlex
import shutil
import statistics
import sys
import time

from benchmarks.cluster import cost
from benchmarks.on_lab import enter_sandbox
from tests.hosts.sites import PLATFORMS, Site
from tests.support.hosts import Hosts
from tests.support.repo import MUSTER, Repo

ROUNDS = 20
COMMAND = "python3 -c 'print(1)'"

# The checkout goes to both hosts at once, and each runs the command and removes its copy.
BY_SSH = """
for host in {hosts}; do
  git archive HEAD | {ssh} tester@$host 'mkdir /tmp/w$$ && cd /tmp/w$$ && tar -x && '{command}'; rm -r /tmp/w$$' &
done
wait
"""
# The nodes share a folder with the login node, and the poll runs there, so the whole takes one login.
BY_SBATCH = "git archive HEAD | {ssh} tester@{login} {on_login}"
ON_LOGIN = f"""
mkdir /shared/w && cd /shared/w && tar -x
job=$(sbatch --parsable --nodes=2 --output=log --wrap {shlex.quote(f"srun {COMMAND}")})
while [ -n "$(squeue --noheader --jobs=$job)" ]; do sleep 0.2; done
cat log; rm -r /shared/w
"""


def compare(site):
    hosts, repo = site.hosts, site.write_job(run=COMMAND)
    by_hand = (BY_SSH if site.platform == "ssh" else BY_SBATCH).format(
        ssh=shlex.join(hosts.ssh_command("login")[:-1]),
        hosts=" ".join(map(hosts.address, hosts.nodes[:2])),
        login=hosts.address("login"),
        command=shlex.quote(COMMAND),
        on_login=shlex.quote(ON_LOGIN),
    )

    def with_muster():
        repo.spawn(MUSTER, "run").popen.wait()
        assert site.log(0) == site.log(1) == "1\n" and site.outcome() == ("passed", "ok")

    def without():
        (process := repo.spawn("bash", "-c", by_hand)).popen.wait()
        assert process.stdout == "1\n1\n", str(process)

    def seconds(work, turn):
        # Slurm starts batch jobs once a second, so each side begins at evenly spread moments of one.
        time.sleep((turn / ROUNDS - time.monotonic()) % 1)
        return cost(work).wall

    pairs = [(seconds(with_muster, turn), seconds(without, turn)) for turn in range(ROUNDS)]
    ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
    return (
        f"two-node job on {site.platform}: {ours:.2f} s, by hand {theirs:.2f} s: "
        f"{ours / theirs:.2f}x, or {ours - theirs:.2f} s more; target: at most 1.5x or 1 s more"
    )


def main():
    chosen = sys.argv[1:] or PLATFORMS
    if set(chosen) - set(PLATFORMS):
        sys.exit(__doc__)
    folder = enter_sandbox("benchmark")
    with Hosts(folder / "hosts", nodes=2) as hosts:
        for platform in chosen:
            print(compare(Site(platform, hosts, Repo(folder / platform))), flush=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
