"""The SSH hosts and their Slurm do what the other tests rely on."""

import socket
import subprocess

import pytest

from tests.support.waiting import wait_for


def ssh(hosts, name, script, user="tester"):
    return subprocess.run([*hosts.ssh_command(name, user), script], input="", capture_output=True, text=True)


def test_hosts_share_one_folder_and_what_is_left_on_them_is_found(hosts):
    assert ssh(hosts, "n1", "echo $USER $(hostname)", "other").stdout == "other n1\n"
    probe = "python3 -c \"import importlib.util as u; print([bool(u.find_spec(n)) for n in ('torch', 'muster')])\""
    assert ssh(hosts, "n0", f"{probe}; {hosts.python_init}; {probe}").stdout == "[False, False]\n[True, True]\n"
    hosts.assert_nothing_left()

    files = ["/tmp/a", "/var/tmp/a", "/dev/shm/a", "/home/tester/a"]
    hosts.run("n0", f"tee {' '.join(files)} /shared/a", input="text")
    assert hosts.run("login", f"ls {' '.join(files)} /shared/a", check=False) == "/shared/a\n"
    assert (hosts.shared / "a").read_text() == "text"
    pid = hosts.run("n2", "sleep 999 >/dev/null 2>&1 & echo $!").strip()
    job = hosts.run("login", "sbatch --parsable --hold -J held --comment='a b' --wrap true").strip()
    hosts.run("login", "touch /tmp/b; sbatch --hold --wrap true", "other")
    assert hosts.slurm_requests() == 1
    assert {"id": job, "name": "held", "user": "tester", "state": "PENDING", "comment": "a b"} in hosts.slurm_jobs()
    others = [f"n2: process {pid} sleep 999", "file /shared/a", f"job {job} held PENDING"]
    assert hosts.leftovers() == [f"n0: file {file}" for file in files] + others
    with pytest.raises(AssertionError, match="n0: file /tmp/a"):
        hosts.assert_nothing_left(seconds=0)

    hosts.cut("n0")
    assert hosts.leftovers() == others
    hosts.reboot("n0", sshd=False)
    assert hosts.run("n0", f"ls {' '.join(files)}", check=False).split() == ["/home/tester/a", "/var/tmp/a"]
    assert "Connection refused" in ssh(hosts, "n0", "true").stderr


def test_slurm_gives_out_gpus_and_preempts(hosts):
    lines = hosts.run("login", "srun -N3 --gpus-per-node=2 sh -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES'")
    assert sorted(lines.splitlines()) == [f"{name} 0,1" for name in hosts.nodes]
    job = hosts.run("login", "sbatch --parsable -N2 --no-requeue -o /shared/log --wrap 'echo up; sleep 999'").strip()
    wait_for(lambda: (hosts.shared / "log").exists() and (hosts.shared / "log").read_text())
    hosts.preempt()
    assert hosts.run("login", f"squeue -h -t all -j {job} -o %T") == "PREEMPTED\n"


def test_links_fail_in_each_way_and_come_back(hosts):
    def runner_reaches(name):
        with socket.socket() as client:
            client.settimeout(0.2)
            return client.connect_ex((hosts.address(name), 22)) == 0

    def peer_reaches(name):
        return hosts.run("n1", f"timeout 0.2 bash -c ': </dev/tcp/{name}/22' && echo yes", check=False)

    hosts.block_runner("n0")
    assert not runner_reaches("n0")
    wait_for(lambda: peer_reaches("n0") and runner_reaches("n1"))
    hosts.unblock_runner("n0")
    wait_for(lambda: runner_reaches("n0"))

    hosts.unplug("n0")
    assert not runner_reaches("n0")
    assert not peer_reaches("n0")
    hosts.plug("n0")
    wait_for(lambda: peer_reaches("n0") and runner_reaches("n0"))

    command = [*hosts.ssh_command("n0"), "echo up; sleep 999"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        assert client.stdout.readline() == b"up\n"
        hosts.drop_connections("n0")
        assert client.wait() == 255
    assert ssh(hosts, "n0", "pgrep -c -u tester sleep").stdout == "1\n"

    hosts.kill("login")
    assert not runner_reaches("login")
    hosts.reboot("login")
    assert ssh(hosts, "login", "srun -w n2 hostname").stdout == "n2\n"
