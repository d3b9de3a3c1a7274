"""What is particular to Slurm: the request, the queue, preemption, and a runner on the login node."""

import json
import re
import shlex
import shutil
import sys
import time

import pytest

from muster.core.errors import InfrastructureError
from muster.platforms.slurm.site import SlurmSite
from tests.clouds.lane import Lane
from tests.hosts.sites import GATED, host_of, only
from tests.support.waiting import wait_for

pytestmark = only("slurm")


def shown(site):
    """What Slurm says of muster's job."""
    (job,) = (each for each in site.hosts.slurm_jobs() if each["name"].startswith("muster-"))
    return site.hosts.run("login", f"scontrol show job {job['id']}")


def put_on_path(site, name, script):
    (site.hosts.shared / name).write_text(script)
    (site.hosts.shared / name).chmod(0o755)
    site.cluster["init"] = "PATH=/shared:$PATH"


def test_the_node_type_shapes_the_allocation_whose_limit_the_partition_may_shorten(site):
    site.node_type |= {"partition": "short", "constraint": "lab", "gpus": 1, "cpu": 3, "memory": "1Gi"}
    site.node_type["sbatch-args"] = ["--nodelist=n1,n2", "--mail-user=a b --requeue"]
    keys = {"timeout": "1m", "checks": {"devices": "off"}}
    run = site.write_job(run=f"echo gpus $CUDA_VISIBLE_DEVICES; {GATED}", **keys).start("run")
    assert (host_of(run, 0), host_of(run, 1)) == ("n1", "n2")
    job, requests = shown(site), site.hosts.slurm_requests()
    site.repo.muster("plan")  # which only lets time pass
    assert site.hosts.slurm_requests() == requests, "a running job is not polled"
    site.open_gate()
    run.wait()

    for part in (
        "Requeue=0",
        "TimeLimit=00:05:00",
        "Features=lab",
        "cpu=6,mem=2G",
        "gres:gpu:1",
        "muster-lane=s-nodes",
    ):
        assert part in job
    assert site.log(0).startswith("gpus 0\n")


def test_the_queues_reason_is_shown_and_the_users_other_job_is_left_alone(site):
    site.hosts.run("login", "sbatch --nodes=2 --exclusive -o /dev/null --comment='muster-v=1' --wrap 'sleep 600'")
    wait_for(lambda: site.hosts.slurm_jobs()[0]["state"] == "RUNNING", "the other job to run")

    done = site.write_job(run="true", start_timeout="4s").muster("run", code=3)

    assert site.outcome() == ("infrastructure", "start-timeout")
    assert "is pending (Resources)" in done.output
    assert [job["name"] for job in site.hosts.slurm_jobs()] == ["wrap"]


REFUSALS = {
    "partition": ({"partition": "nowhere"}, {}, "Invalid partition name"),
    "gpus": ({"gpus": 3}, {}, "Requested node configuration is not available"),
    "nodes": ({}, {"nodes": 4}, "Slurm"),
    "time": ({"partition": "short"}, {"timeout": "10m"}, "The lane needs 12 minutes"),
}


@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_request_that_could_never_run_fails_at_once(site, mistake):
    node_type, keys, words = REFUSALS[mistake]
    site.node_type |= node_type

    site.write_job(run="true", **keys).muster("run", code=3)

    assert site.outcome() == ("infrastructure", "unschedulable")
    assert words in site.repo.result()["message"]
    site.assert_nothing_left()


def test_nodes_that_cannot_keep_a_pool_say_why(site):
    site.cluster["workdir"] = "/usr/ci"

    site.write_job(run="true", infra_retries=1).muster("run", code=3)

    assert "/usr/ci cannot be made" in site.repo.result()["message"]
    assert len(site.hosts.run("login", "squeue --me -h -t all -o %i").split()) == 1, "it is not tried again"
    site.assert_nothing_left()


def test_a_preempted_job_is_tried_again_in_a_new_allocation_and_never_requeued(site):
    run = site.write_job(run=GATED, infra_retries=1).start("run")
    host_of(run, 0), host_of(run, 1)

    site.hosts.preempt()
    host_of(run, 0, time=2), host_of(run, 1, time=2)
    site.open_gate()
    run.wait()

    assert site.repo.result()["earlier_tries"] == ["evicted"]
    states = site.hosts.run("login", "squeue --me -h -t all -S i -o %T")
    assert states.split() == ["PREEMPTED", "CANCELLED"]
    site.assert_nothing_left()


def test_keep_shortens_the_allocation(site):
    site.write_job(run="exit 1", keep="2m").muster("run", code=1)

    assert re.search(r"TimeLimit=(\S+)", shown(site))[1] in ("00:03:00", "00:04:00")


def test_on_the_login_node_none_of_the_runners_variables_reach_slurm(site):
    site.cluster = {"provider": "slurm"}
    site.write_job(run='echo "$(hostname) $TOKEN ${OF_THE_RUNNER:-clean}"', secrets=["TOKEN"])
    shutil.copytree(site.repo.root, site.hosts.shared / "repo")
    muster = shlex.join([sys.executable, "-m", "muster", "run"])

    result = site.hosts.run(
        "login",
        f"""cp -r /shared/repo . && cd repo && TOKEN=hunter2-hunter2 OF_THE_RUNNER=1 {muster} >&2
        cat muster-results/*/logs/rank-1.log muster-results/*/result.json""",
    )

    log, _, stored = result.partition("\n")
    assert (log, json.loads(stored)["verdict"]) == ("n1 *** clean", "passed")
    assert site.hosts.slurm_jobs() == []


LIGHTNING_AND_JAX = """
    import os
    from jax._src.clusters import SlurmCluster
    from lightning.fabric.plugins.environments import SLURMEnvironment

    assert not SLURMEnvironment.detect() and not SlurmCluster.is_env_present()
"""


def test_lightning_and_jax_do_not_take_slurms_tasks_for_the_ranks(site):
    site.repo.write({"look.py": LIGHTNING_AND_JAX})

    site.with_python().write_job(run="python look.py", nodes=1).muster("run")


def test_a_longer_jobs_files_go_before_its_allocation_since_slurm_would_cut_their_removal_short(site):
    """A `chmod` that takes longer than the lab's KillWait stands for a large folder on a network's file system."""
    slow = '#!/bin/sh\nsleep 6; exec /usr/bin/chmod "$@"\n'
    put_on_path(site, "chmod", slow)

    site.write_job(run="mkdir -p locked/in; /usr/bin/chmod a-w locked; sleep 2", nodes=1).muster("run")

    site.hosts.assert_nothing_left()


def test_a_site_that_enforces_its_limits_gets_a_request_that_fits_and_kills_for_memory(site):
    site.hosts.configure_slurm(
        "EnforcePartLimits=ALL",
        "JobAcctGatherType=jobacct_gather/linux",
        "JobAcctGatherFrequency=1",
        "JobAcctGatherParams=OverMemoryKill",
    )
    site.node_type |= {"partition": "short", "memory": "200M"}
    site.write_job(run="true", timeout="10m").muster("run", code=3)
    assert "The lane needs 12 minutes" in site.repo.result()["message"]
    site.cluster["workdir"] = "$SCRATCH/ci"
    said = site.write_job(run="true").muster("doctor", code=None).output
    assert "sbatch would take a job" in said and "$SCRATCH is not set on the login node" in said
    del site.cluster["workdir"]

    hog = """[ $RANK = 0 ] || python3 -c 'import time; held = b"x" * 300_000_000; time.sleep(60)'; sleep 60"""
    site.write_job(run=hog, timeout="1m", infra_retries=1).muster("run", code=None)

    assert (site.repo.result()["reason"], site.repo.result()["earlier_tries"]) == ("out-of-memory", [])
    site.assert_nothing_left()


def test_a_jobs_gpus_and_a_profiles_function_are_no_obstacle_and_a_shell_is_as_the_ranks(site):
    site.cluster["init"] = "squeue() { echo mine; }; shopt -s expand_aliases; alias scontrol=false"
    site.node_type["sbatch-args"] = ["--gpus=2"]

    site.write_job(run="echo gpus $CUDA_VISIBLE_DEVICES; exit 1", keep="2m").muster("run", code=1)

    assert site.log(0) == "gpus 0\n"
    variables = site.repo.muster("job", "shell", "1", "--", "env").stdout
    assert "CUDA_VISIBLE_DEVICES=0\n" in variables
    assert not re.findall("^SLURM.*", variables, re.MULTILINE)


def test_a_step_that_srun_refuses_for_good_ends_the_try(site):
    greedy = '#!/bin/bash\nexec /usr/bin/srun "${@/#--gres=none/--gres=gpu:9}"\n'
    put_on_path(site, "srun", greedy)

    site.write_job(run="true", infra_retries=1).muster("run", code=3)

    assert re.search("may not start its command on n.: srun: .*Invalid generic", site.repo.result()["message"])


def test_no_step_waits_for_a_suspended_job_whose_files_the_next_pool_removes(site, tmp_path, monkeypatch):
    monkeypatch.setattr("muster.platforms.slurm.site._SECONDS_FOR_A_STEP", 1)
    # Nor does a runner's slow clock end a pool.
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 36000)
    lane = Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path).wait()
    job, slurm, pool = site.hosts.slurm_jobs()[0]["id"], SlurmSite(lane.cluster), lane.pool.request.name
    shell, script = slurm.route(pool, slurm.pools.members(pool)[0], "true")
    (folder,) = wait_for(lambda: site.hosts.run("n0", "find /tmp -name pool.json -printf '%h\\n'", "root").split())

    site.hosts.run("login", f"scontrol suspend {job}", "root")

    assert "Unable to create step" in shell.run(script).errors
    site.hosts.run("login", f"scancel {job}")
    wait_for(lambda: not site.hosts.slurm_jobs())
    site.hosts.run("n0", f"test -e {folder}")
    lane.pool.replace()
    wait_for(lambda: not site.hosts.run("n0", f"ls {folder}", check=False))


def test_allocations_that_keep_coming_to_nothing_are_not_asked_for_without_end(site, tmp_path, monkeypatch):
    monkeypatch.setattr("muster.run.pool._PAUSES_AFTER_REVOCATION", (0, 0.1))
    put_on_path(site, "sbatch", '#!/bin/sh\nexec /usr/bin/sbatch "$@" --nodes=1\n')

    with pytest.raises(InfrastructureError, match=r"3 pools in a row .* has 1 of its 2 nodes"):
        Lane(site.as_cloud(tmp_path, monkeypatch), tmp_path).wait()
