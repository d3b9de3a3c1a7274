"""Who gets which SSH hosts."""

from dataclasses import replace

import yaml

from tests.clouds.lane import Lane
from tests.hosts.sites import GATED, host_of, only
from tests.support.waiting import wait_for

pytestmark = only("ssh")


def start(site, name, **keys):
    env = {"MUSTER_RUN": name, "MUSTER_STATE": site.repo.temp / name}
    return site.write_job(**keys).start("run", "--out", f"muster-results-{name}", env=env)


def test_a_run_waits_without_holding_a_host_while_another_user_has_some(site):
    first = start(site, "first", run=GATED)
    host_of(first, 1)
    site.cluster["user"] = "other"
    second = start(site, "second", run="hostname")
    second.wait_for_line(f"other lanes have {site.hosts.address('n0')}, {site.hosts.address('n1')}$")

    site.cluster["user"] = "tester"
    assert "] n2" in start(site, "third", run="hostname", nodes=1).wait().stdout
    site.open_gate()

    first.wait(), second.wait()
    site.assert_nothing_left()


def test_a_host_that_is_down_is_passed_over_and_named(site):
    site.hosts.reboot("n0", sshd=False)

    done = site.write_job(run="hostname").muster("run")

    assert [site.log(0), site.log(1)] == ["n1\n", "n2\n"]
    assert done.stderr.count(f"cannot log in to {site.hosts.address('n0')}") == 1


def test_too_few_hosts_end_at_the_start_timeout_with_the_reason(site):
    site.hosts.reboot("n0", sshd=False)

    site.write_job(run="true", nodes=3, start_timeout="1s").muster("run", code=3)

    assert site.outcome() == ("infrastructure", "start-timeout")
    assert "Connection refused" in site.repo.result()["message"]
    site.assert_nothing_left()


def test_a_sweep_follows_no_link_and_kills_nothing_that_a_lease_names(site):
    """The lease is as its keeper's death would leave it, but for what a job has done to its folder."""
    site.repo.env["GITHUB_REPOSITORY_ID"] = "1"
    record = '{"tags": {"muster-v": "1", "muster-repo": "1", "muster-expires": "1"}, "members": ["elsewhere.test"]}'
    site.hosts.run(
        "n0",
        f"""mkdir -p precious/muster-job /tmp/muster-old.n0
        echo '{record}' | tee precious/pool.json > /tmp/muster-old.n0/pool.json
        ln -s ~/precious /tmp/muster-link.n0; ln -s ~/precious /tmp/muster-old.n0/muster-job
        setsid sleep 600 >/dev/null 2>&1 &""",
    )

    swept = site.write_job(run="true").muster("sweep")

    assert swept.stdout.count("pool") == 1 and "elsewhere" not in swept.output
    left = site.hosts.run("n0", "echo /tmp/muster-* precious/*; pgrep -c sleep -u tester")
    assert left == "/tmp/muster-link.n0 precious/muster-job precious/pool.json\n1\n"


def test_a_lease_ends_by_itself_at_its_expiry(site, tmp_path, monkeypatch):
    lane = Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path)
    lane.owner = replace(lane.owner, lifetime=6)
    lane.reopen().wait()
    assert len(lane.nodes()) == 2

    wait_for(lambda: not lane.pools.find(lane.run_tags), "the lease to end")

    site.log_out().assert_nothing_left()


def test_a_second_name_of_a_host_and_a_full_host_are_passed_over(site):
    site.cluster |= {"jump": site.hosts.address("login"), "workdir": "/var/tmp"}
    site.node_type["hosts"] = ["n0", site.hosts.address("n0"), "n1", "n2"]
    site.hosts.run("n1", "mount -t tmpfs -o size=1m tmpfs /var/tmp", "root")

    said = site.write_job(run="hostname").muster("doctor", code=3).stdout
    site.repo.muster("run")

    assert "is the same machine as n0" in said and "on n1, the `workdir` is full" in said
    assert [site.log(0), site.log(1)] == ["n0\n", "n2\n"]


def test_a_host_whose_workdir_cannot_be_written_in_is_passed_over_and_not_waited_for(site):
    site.cluster["workdir"] = "/var/tmp/ci"
    site.hosts.run("n0", "mkdir -m 755 /var/tmp/ci", "root")

    site.write_job(run="hostname").muster("run")
    assert [site.log(0), site.log(1)] == ["n1\n", "n2\n"]

    site.write_job(run="hostname", nodes=3).muster("run", code=3)
    assert site.outcome() == ("infrastructure", "provider")
    assert "/var/tmp/ci is no folder that this user can write in" in site.repo.result()["message"]


def test_a_lease_is_found_and_deleted_after_the_workdir_has_changed(site):
    site.cluster["workdir"], site.repo.env["MUSTER_RUN"] = "/var/tmp", "kept"
    site.write_job(run="exit 1", keep="10m").muster("run", code=1)
    del site.cluster["workdir"]

    assert "kept" in site.write_job(run="true").muster("pool", "list").stdout
    site.repo.muster("pool", "delete", "--force")

    assert site.hosts.run("n0", "find /var/tmp -name 'muster-*'") == ""
    site.assert_nothing_left()


def test_no_more_shards_start_at_once_than_the_hosts_have_room_for(site):
    def parallel_in_workflow(nodes, **suite):
        site.write_job({"shards": 2, **suite}, pytest="test_a.py", nodes=nodes).muster("generate")
        workflow = yaml.safe_load(next(site.repo.root.glob(".github/workflows/*-s.yml")).read_text())
        return workflow["jobs"]["test"]["strategy"]["max-parallel"]

    site.with_python().repo.write({"test_a.py": "def test_a(): pass\ndef test_b(): pass"})
    assert [parallel_in_workflow(1), parallel_in_workflow(2, **{"max-parallel": 2})] == [3, 2]
    assert parallel_in_workflow(2) == 1

    done = site.repo.muster("run")

    assert "2 cells passed" in done.stdout and "other lanes have" not in done.output
    site.assert_nothing_left()
