"""Machines, connections and muster itself fail while a job runs, on SSH hosts and on Slurm."""

import signal

from tests.hosts.sites import GATED, host_of, only
from tests.support.act import GITHUB_REPOSITORY
from tests.support.waiting import wait_for
from tests.workflows.rest_api import TOKEN, RestApi

COUNT = "for n in $(seq 100000); do echo $n; [ ! -e /shared/open ] || break; sleep 0.02; done; echo last $n"


def assert_counted_without_a_gap(log):
    *numbers, _, last = log.split()
    assert numbers == [str(number) for number in range(1, int(last) + 1)]


def test_a_dropped_connection_loses_no_line(site):
    run = site.write_job(run=COUNT).start("run")
    for _ in range(2):
        seen = int(run.wait_for_line(r"\[rank 1\] (\d+)$", count=run.stdout.count("[rank 1]") + 5)[1])
        site.hosts.drop_connections(site.door_of("n1"))
    run.wait_for_line(rf"\[rank 1\] {seen + 30}$")
    site.open_gate()

    run.wait()

    for rank in (0, 1):
        assert_counted_without_a_gap(site.log(rank))
    site.assert_nothing_left()


def test_a_job_whose_node_dies_is_tried_again_on_others(site):
    run = site.write_job(run=GATED, infra_retries=1).start("run")
    host_of(run, 0)
    site.hosts.kill(host_of(run, 1))

    assert {host_of(run, 0, time=2), host_of(run, 1, time=2)} == {"n0", "n2"}
    site.open_gate()
    run.wait()

    assert site.repo.result()["earlier_tries"] == ["node-lost"]
    site.assert_nothing_left()


@only("ssh")
def test_a_killed_agent_hands_in_its_log_and_is_no_fault_of_the_code(site):
    run = site.write_job(run=GATED, nodes=1).start("run")
    site.hosts.run(host_of(run, 0), "pkill -KILL -f 'muster_agent ru[n]'")

    run.wait(3)

    assert site.outcome() == ("infrastructure", "node-lost")
    assert "the agent of node 0 on n0 was killed by SIGKILL" in site.repo.result()["message"]
    assert site.log(0) == "rank 0 is on n0\n"
    site.assert_nothing_left()


def test_a_signal_cancels_the_job_and_frees_the_nodes(site):
    run = site.write_job(run=GATED).start("run")
    host_of(run, 1)

    run.signal(signal.SIGINT).wait(130)

    assert site.outcome() == ("cancelled", "cancelled")
    site.assert_nothing_left()


def test_a_pool_that_is_deleted_from_elsewhere_is_not_made_again(site):
    run = site.write_job(run=GATED, infra_retries=1).start("run", env={"MUSTER_RUN": "first"})
    host_of(run, 0), host_of(run, 1)

    site.repo.muster("pool", "delete", "--run", "first")
    run.wait(None)

    assert site.outcome() == ("cancelled", "cancelled")
    site.assert_nothing_left()


def test_a_sweep_takes_only_this_users_and_this_repositorys(site):
    """Each of three runs has a node, and only the first is both this user's and this repository's."""
    github = {"GITHUB_RUN_ATTEMPT": "1", "GITHUB_RUN_ID": "100", "GITHUB_REPOSITORY_ID": "1"}
    site.node_type |= {"exclusive": True} if site.platform == "slurm" else {}
    runs = []
    for number, (user, repository) in enumerate([("tester", "1"), ("tester", "2"), ("other", "1")]):
        site.cluster["user"] = user
        env = github | {"GITHUB_REPOSITORY_ID": repository, "MUSTER_STATE": site.repo.temp / f"state-{number}"}
        runs.append(site.write_job(run=GATED, nodes=1).start("run", "--out", f"muster-results-{number}", env=env))
        host_of(runs[-1], 0)
    runs[0].signal(signal.SIGKILL).wait(None)
    site.cluster["user"] = "tester"
    site.write_job(run=GATED, nodes=1)

    with RestApi() as api:
        api.add_run([], "")
        asking = {"GITHUB_API_URL": api.url, "GITHUB_TOKEN": TOKEN, "GITHUB_REPOSITORY": GITHUB_REPOSITORY}
        swept = site.repo.muster("sweep", env=github | asking)

    assert swept.stdout.count("pool muster-") == 1
    site.open_gate()
    for run in runs[1:]:
        run.wait()
    site.assert_nothing_left()


@only("ssh")
def test_a_kept_lease_ends_by_itself(site):
    site.write_job(run="exit 1", keep="3s").muster("run", code=1)

    assert site.repo.result()["cleanup"] == "kept"
    wait_for(lambda: not site.hosts.leftovers(), "the lease to end")


def test_an_elastic_job_goes_on_without_a_node_that_it_has_lost(site):
    run = 'echo "a world of $WORLD_SIZE"; [ "$WORLD_SIZE" = 1 ] && [ -e /shared/open ] || sleep 600'
    keys = {"nodes": {"min": 1, "max": 2}, "launcher": "torchrun", "restarts": 3}
    started = site.with_python().write_job(run=run, **keys).start("run")
    started.wait_for_line("a world of 2", count=2)
    site.open_gate()

    site.hosts.kill("n1")

    started.wait()
    assert site.log(0).endswith("a world of 1\n")
    site.assert_nothing_left()
