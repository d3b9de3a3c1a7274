"""The table of awkward lines says what the real sbatch makes of them, and muster knows all of its options."""

import re

from muster.jobfiles.sbatch.options import KNOWN, LONG_NAMES
from muster.jobfiles.sbatch.script import read_batch_script
from tests.sbatch.lines import ACCEPTED, DEFAULTS, REFUSED, script

FIELDS = {"comment": "Comment", "job-name": "JobName", "partition": "Partition", "cpus-per-task": "CPUs/Task"}


def held(hosts, arguments="", text=None):
    """What Slurm shows of the job, or None if sbatch refuses it."""
    submit = f'id=$(sbatch --hold --parsable {arguments}) && scontrol show job "$id"'
    shown = hosts.run("login", submit, input=text, check=False)
    fields = dict(re.findall(r"(\S+?)=(\S*)", shown)) | dict(re.findall(r"(Comment)=(.*?) ?$", shown, re.MULTILINE))
    # Without --nodes, a held job has only a rough estimate. A trial shows the nodes that it would get.
    if fields and "-" not in fields["NumNodes"]:
        trial = f"sbatch --test-only {arguments} 2>&1 | sed -n 's/.* on nodes \\([^ ]*\\).*/\\1/p'"
        names = hosts.run("login", f'scontrol show hostnames "$({trial})"', input=text, check=False).split()
        fields["NumNodes"] = str(len(names) or fields["NumNodes"])
    return fields or None


def gpus_per_node(job, nodes):
    tasks = int(job["NtasksPerN:B:S:C"].partition(":")[0]) or int(job["NumTasks"]) / nodes
    for field, factor in {"TresPerNode": 1, "TresPerTask": tasks, "TresPerJob": 1 / nodes}.items():
        if found := re.search(r"gpu(?::[a-z]\w*)?(?:[:=](\d+))?", job.get(field, "")):
            return int(found[1] or 1) * factor
    return None


def meaning(job, keys):
    least, _, most = job["NumNodes"].partition("-")
    clock = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):00", job["TimeLimit"])
    return {
        "nodes": (int(least), int(most or least)),
        "gpus": gpus_per_node(job, int(least)),
        "time": clock and int(clock[1] or 0) * 1440 + int(clock[2]) * 60 + int(clock[3]),
        **{key: job.get(field) for key, field in FIELDS.items() if key in keys},
    }


def test_sbatch_agrees_with_the_table(hosts):
    expected = {lines: DEFAULTS | said for lines, said in ACCEPTED}
    jobs = {lines: held(hosts, text=script(lines)) for lines in expected}
    assert {lines: job and meaning(job, expected[lines]) for lines, job in jobs.items()} == expected
    assert [lines for lines, _ in REFUSED if held(hosts, text=script(lines))] == []

    for lines, job in jobs.items():
        passed_on = " ".join(f"'{each}'" for each in read_batch_script("job", script(lines)).passed_on)
        again = held(hosts, f"{passed_on} --wrap true")
        assert (meaning(again, ()), again["NumCPUs"]) == (meaning(job, ()), job["NumCPUs"]), lines

    listed = re.findall(r"^ +(?:-(\w),? +)?--([a-z][\w-]+)", hosts.run("login", "sbatch --help"), re.MULTILINE)
    assert len(listed) > 80
    assert [name for _, name in listed if name not in KNOWN] == []
    assert [name for letter, name in listed if letter and LONG_NAMES.get(letter) != name] == []
