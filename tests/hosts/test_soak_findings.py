"""Faults that the soak has shown to be hard, each at the moment that matters."""

import signal

import pytest

from muster.agent import links
from muster.model.provider import Revoked
from muster.platforms.remote.site import Member
from muster.platforms.slurm.site import SlurmSite
from tests.clouds.lane import Lane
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


@only("ssh")
def test_a_lease_that_is_deleted_before_the_job_has_reached_it_is_not_taken_again(site):
    # This holds up each host's first login after the lease was taken.
    site.cluster["init"] = """if ls /tmp/muster-*/bell && mkdir /shared/held-$(hostname); then
        until [ -e /shared/deleted ]; do sleep 0.05; done; fi"""
    site.repo.env["MUSTER_RUN"] = "7"
    run = site.write_job(run=GATED, infra_retries=1).start("run")
    wait_for(lambda: len(list(site.hosts.shared.glob("held-*"))) == 2)

    site.repo.muster("pool", "delete", "--state", str(site.repo.temp / "fresh"))
    site.open_gate("deleted")

    run.wait(130)
    assert (site.outcome(), site.repo.result()["earlier_tries"]) == (("cancelled", "cancelled"), [])


@only("ssh")
def test_a_host_that_was_given_up_and_comes_back_is_cleared(site, tmp_path, monkeypatch):
    site.cluster["workdir"] = "/var/tmp"
    lane = Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path).wait()
    pool = lane.pool.request.name
    lane.pools.give_up_on(pool, lane.pools.members(pool)[1])
    site.hosts.reboot("n1")
    assert site.hosts.run("n1", "ls /var/tmp") == f"{pool}.n1\n"
    # The first question may still go to the connection that the reboot has ended.
    wait_for(lambda: all(line.passed for line in lane.reopen().provider.checks([lane.shape.node_type])))

    assert lane.remove(seconds=30) == "deleted"

    assert site.hosts.run("n1", "ls /var/tmp") == ""


def test_a_pool_that_is_hit_as_soon_as_it_is_ready_still_says_where_its_job_was_to_run(site, tmp_path, monkeypatch):
    lane = Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path).wait()
    pool = lane.pool.request.name

    if site.platform == "ssh":
        kill_keeper(site, "n1")
    else:
        slurm = SlurmSite(lane.cluster)
        assert slurm.loss(pool, Member("n1", "n1", "n1")) is None
        assert slurm.loss(pool, Member("n2", "n2", "n2")).reason == "node-lost", "as after a requeue"
        site.hosts.preempt()

    wait_for(lambda: not lane.pools.members(pool))
    assert [member.machine for member in lane.pools.granted(pool)] == ["n0", "n1"]


def test_a_node_without_a_route_to_node_0_does_not_wait_out_the_start_timeout(hosts, monkeypatch):
    monkeypatch.setattr(links, "_SECONDS_WITHOUT_ROUTE", 0.1)
    hosts.stop()

    with pytest.raises(OSError, match="Network is unreachable"):
        links.dial(hosts.address("n0"), [61_000], "token", seconds=3600)


@only("slurm")
def test_an_allocation_that_slurm_has_put_back_into_the_queue_is_given_up(site, tmp_path, monkeypatch):
    lane = Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path).wait()
    job = site.hosts.slurm_jobs()[0]["id"]

    site.hosts.run("login", f"scontrol update JobId={job} Requeue=1 && scontrol requeue {job}", "root")

    wait_for(lambda: isinstance(lane.pools.poll(lane.pool.request), Revoked), seconds=60)
