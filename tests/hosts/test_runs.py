"""Jobs that run to their own end, on SSH hosts and on Slurm."""


def test_a_job_runs_on_two_machines_and_leaves_nothing(site):
    site.write_job(run='echo "on $(hostname)"; touch "$(mktemp)"; setsid sleep 600 & echo hi > $MUSTER_OUTPUT/said')

    site.repo.muster("run")

    assert {site.log(0), site.log(1)} == {"on n0\n", "on n1\n"}
    site.hosts.assert_nothing_left()
