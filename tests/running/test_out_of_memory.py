"""The kernel's count of processes killed for memory is read from the rank's own cgroup."""

import pytest

from muster.agent.rank import oom_kills

V1, V2 = "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n", "oom 9\noom_kill {}\noom_group_kill 9\n"
# {where: (/proc/self/cgroup, {file under /sys/fs/cgroup: its text})}
MACHINES = {
    "container": ("0::/", {"memory.events": V2.format(2)}),
    "slurm": ("0::/slurm/job_7/task", {"slurm/job_7/memory.events": V2.format(2), "slurm/memory.events": V2.format(5)}),
    "container on v1": ("5:cpu:/docker/a\n4:memory:/docker/a\n0::/", {"memory/memory.oom_control": V1.format(2)}),
    "slurm on v1": (
        "4:memory:/slurm/job_7",
        {"memory/slurm/job_7/memory.oom_control": V1.format(2), "memory/memory.oom_control": V1.format(5)},
    ),
}


@pytest.mark.parametrize("machine", MACHINES)
def test_the_nearest_cgroup_that_counts_memory_is_read(tmp_path, machine):
    own, files = MACHINES[machine]
    for name, text in {"proc/self/cgroup": own, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert oom_kills(tmp_path) == 2
