"""Faults that the soak has shown to be hard, each at the moment that matters."""

import signal

from tests.hosts.sites import GATED, host_of, only
from tests.support.waiting import wait_for

CHATTY = 'echo "rank $RANK is on $(hostname)"; while :; do echo tick; sleep 0.1; done'
# Only a keeper has its pool's bell open for reading.
KEEPER = "find /proc/[0-9]*/fd -lname '*/bell' -perm -u+r 2>/dev/null | cut -d/ -f3 | head -1"


def kill_keeper(site, node):
    site.hosts.run(node, f"kill -KILL {wait_for(lambda: site.hosts.run(node, KEEPER, 'root'))}")


def test_a_killed_keeper_is_noticed_while_the_job_keeps_printing(site):
    run = site.write_job(run=CHATTY).start("run")

    kill_keeper(site, host_of(run, 1))

    run.wait(3)
    assert site.outcome() == ("infrastructure", "node-lost")
    site.hosts.assert_nothing_left()


@only("slurm")
def test_what_a_killed_keeper_leaves_goes_with_the_allocation_although_muster_is_gone(site):
    site.repo.env["MUSTER_RUN"] = "7"
    run = site.write_job(run=GATED).start("run")
    node = host_of(run, 1)
    run.signal(signal.SIGKILL).wait(None)
    wait_for(lambda: site.hosts.run("login", "squeue --steps --noheader --format=%j").split().count("muster") == 0)
    kill_keeper(site, node)

    site.hosts.run("login", "scancel --me")

    site.hosts.assert_nothing_left()
