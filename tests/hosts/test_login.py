"""Logging in over SSH: keys, jump hosts, start-up files, and what each mistake is told."""

import pytest

from tests.hosts.sites import GATED, host_of, only
from tests.support.waiting import wait_for


@only("ssh")
def test_hosts_are_reached_through_a_jump_host_with_a_key_that_was_pasted(site):
    """Only the jump host can resolve the nodes' names."""
    site.cluster["jump"] = f"other@{site.hosts.address('login')}:22"
    site.node_type["hosts"] = ["n1", {"name": "n0", "address": "n0"}]
    site.repo.env["LAB_KEY"] = site.hosts.key.strip().replace("\n", "\r\n")

    site.write_job(run="echo $MUSTER_HOSTS $GLOO_SOCKET_IFNAME").muster("run")

    assert site.log(0) == f"{site.hosts.address('n1')},n0 eth0\n"
    site.assert_nothing_left()


def test_start_up_files_may_print_and_init_prepares_the_job(site):
    for name in ("login", "n0"):
        noise = "printf 'welcome {\"busy\": true}'; export SQUEUE_PARTITION=urgent SBATCH_WAIT=1 SLURM_LABELIO=1"
        rude = "read -p 'Press enter' answer; sleep 300 & set -e"
        site.hosts.run(name, f'tee .bashrc .bash_profile; echo "; {rude}" >> .bash_profile', input=noise)
    site.cluster["init"] = "echo loading\nexport GREETING='it'\\''s \\n here!'"

    site.write_job(run='echo "$GREETING"', nodes=1).muster("run")

    assert site.log(0) == "it's \\n here!\n"


def test_no_secret_is_in_a_command_line_or_in_slurm_and_the_key_is_on_no_machine(site):
    run = site.write_job(run=GATED, secrets=["TOKEN"]).start("run", env={"TOKEN": "only-this-tests"})
    host_of(run, 0), host_of(run, 1)
    key = site.hosts.key.splitlines()[4]
    everywhere = site.repo.spawn("ps", "-eww", "-o", "args").wait().stdout
    everywhere += site.hosts.run("login", "scontrol show jobs; cat /var/spool/slurmctld/hash.*/*/* || true", "root")
    files = [f"grep -rlF -D skip -e '{key}' /tmp/muster-* /home /var/spool /proc/[0-9]*/environ || true"] * 3
    with_key = "".join(map(site.hosts.run, ("login", "n0", "n1"), files, ["root"] * 3))
    site.open_gate()
    run.wait()

    assert "muster_agent" in everywhere and (site.platform == "ssh" or "muster-keeper" in everywhere)
    assert "only-this-tests" not in everywhere and key not in everywhere
    assert with_key == ""


MISTAKES = {
    "host-key": ({"known-hosts": "no_hosts"}, "permission", "put it into the cluster's `known-hosts` file"),
    "user": ({"user": "nobody-here"}, "permission", "Check the cluster's `user`"),
    "key": ({"key-secret": "HALF_A_KEY"}, "permission", "has to hold a whole private key"),
    "init": ({"init": "no-such-command\ntrue"}, "provider", "no-such-command: command not found"),
    "exec": ({"init": "exec sh"}, "provider", "or `exec` another shell"),
    "no key": ({"key-secret": "UNSET"}, "permission", "no `key-secret` names a variable that is set"),
    "python": (
        {"init": "ln -sf /usr/bin/uname .; PATH=~"},
        "provider",
        "no Python 3.9",
    ),
    "workdir": ({"workdir": "/usr/ci"}, "provider", "/usr/ci cannot be made"),
    "variable": ({"workdir": "$SCRATCH/ci"}, "provider", "`workdir` $SCRATCH/ci has a variable that is not set"),
}


@only("ssh")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_login_is_told_with_its_fix_by_run_and_by_doctor(site, mistake):
    keys, reason, words = MISTAKES[mistake]
    site.cluster |= keys
    site.node_type["hosts"] = site.node_type["hosts"][:1]
    site.repo.env["HALF_A_KEY"] = site.hosts.key[:200]
    site.write_job(run="true", nodes=1).write({"no_hosts": ""})

    site.repo.muster("run", code=3)

    assert site.outcome() == ("infrastructure", reason)
    assert words in site.repo.result()["message"] and len(site.repo.result()["message"]) < 400
    assert words in site.repo.muster("doctor", code=3).output


def test_doctor_passes_and_creates_nothing(site):
    said = site.write_job(run="true").muster("doctor").stdout

    assert ("free, with Python 3" if site.platform == "ssh" else "sbatch would take a job") in said
    site.assert_nothing_left()


@only("slurm")
def test_a_prolog_that_prints_and_an_option_that_sbatch_lacks_hold_nothing_up(site):
    (prolog := site.hosts.shared / "prolog").write_text("#!/bin/sh\necho print Welcome\n")
    prolog.chmod(0o755)
    site.cluster["init"] = "export SLURM_TASK_PROLOG=/shared/prolog"
    site.write_job(run="true", nodes=1).muster("run")

    site.node_type["sbatch-args"] = ["--of-no-plugin=1"]
    site.write_job(run="true", nodes=1).muster("run", code=3)

    assert site.outcome() == ("infrastructure", "unschedulable")


@only("ssh")
def test_the_key_goes_with_muster_even_while_a_command_hangs_on_the_host(site):
    site.cluster["init"] = "touch /shared/hangs; sleep 600"
    run = site.write_job(run="true").start("run")
    wait_for((site.hosts.shared / "hangs").exists, "the login")
    assert list(site.repo.temp.glob("muster-*/ssh-*/key"))

    run.signal(9).wait(None)

    wait_for(lambda: not list(site.repo.temp.glob("muster-*/ssh-*")), "the key to go", 30)
