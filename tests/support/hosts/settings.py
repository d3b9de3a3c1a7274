"""Writes the hosts' files: users, names, keys, and the settings of sshd and Slurm."""

import os
import subprocess
from pathlib import Path

from tests.support.tools import SSH_CLIENT

USERS = {"tester": 42001, "other": 42002}
LOGIN = "login"
CPUS, GPUS = 4, 2

_SSHD = """\
HostKey /run/host_key
PidFile /run/sshd.pid
AuthorizedKeysFile /etc/ssh/lab_keys .ssh/authorized_keys
UsePAM no
PasswordAuthentication no
PermitRootLogin no
Subsystem sftp internal-sftp
# The default exchange, which is proof against quantum computers, takes most of a login's processor time.
KexAlgorithms curve25519-sha256
"""
# The times are far shorter than Slurm's defaults.
_SLURM = f"""\
ClusterName=lab
SlurmctldHost={LOGIN}
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
SlurmdParameters=config_overrides
ReturnToService=2
SlurmdTimeout=12
KillWait=5
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=5
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
NodeName=DEFAULT Sockets=1 CoresPerSocket={CPUS} ThreadsPerCore=1 RealMemory=4000 Feature=lab Gres=gpu:{GPUS}
"""


def write_all(folder, addresses, runner):
    """Fills the folder of a lab whose hosts have these addresses, by name."""
    public_key = _new_key(folder / "key")
    known = [f"{name},{address} {_make_disk(folder / name)}" for name, address in addresses.items()]
    (folder / "known_hosts").write_text("".join(known))
    (folder / "ssh_config").write_text(
        f'IdentityFile "{folder}/key"\nIdentitiesOnly yes\nUserKnownHostsFile "{folder}/known_hosts"\n'
        "StrictHostKeyChecking yes\nBatchMode yes\n"
    )
    _make_folder(folder / "shared", 0o1777)

    accounts = [f"{user}:*:{uid}:{uid}::/home/{user}:/bin/bash\n" for user, uid in USERS.items()]
    names = {"localhost": "127.0.0.1", "runner": runner, **addresses}
    files = {
        "passwd": "root:*:0:0::/root:/bin/bash\nsshd:*:42000:65534::/run/sshd:/usr/sbin/nologin\n"
        "nobody:*:65534:65534::/nonexistent:/usr/sbin/nologin\n" + "".join(accounts),
        "group": "root:x:0:\ntty:x:5:\nnogroup:x:65534:\n" + "".join(f"{u}:x:{uid}:\n" for u, uid in USERS.items()),
        "hosts": "".join(f"{address} {name}\n" for name, address in names.items()),
        "resolv.conf": "",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "ssh/lab_keys": public_key,
        "ssh/lab_sshd_config": _SSHD,
        "slurm/slurm.conf": _SLURM + "".join(f"NodeName={name}\n" for name in addresses if name != LOGIN),
        "slurm/gres.conf": f"Name=gpu File=/run/gpu[0-{GPUS - 1}]\n",
        "munge/munge.key": os.urandom(64).hex(),
    }
    for name, text in files.items():
        path = folder / "etc" / name
        _make_folder(path.parent, 0o755)
        path.write_text(text)
        path.chmod(0o600 if name.endswith(".key") else 0o644)


def _make_disk(folder):
    """Makes what a host keeps over a reboot, and returns its public key."""
    for name in ("root", "var", "var/log", "var/lib", "var/spool", "var/spool/slurmd", "var/spool/slurmctld"):
        _make_folder(folder / name, 0o755)
    _make_folder(folder / "var/tmp", 0o1777)
    (folder / "var/run").symlink_to("/run")
    (folder / "var/lock").symlink_to("/run/lock")
    for user, uid in USERS.items():
        _make_folder(folder / "home" / user, 0o700)
        os.chown(folder / "home" / user, uid, uid)
    return _new_key(folder / "key")


def _make_folder(path, mode):
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(mode)


def _new_key(path):
    subprocess.run([SSH_CLIENT / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip() + "\n"
