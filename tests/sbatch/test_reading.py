"""A batch script is read as sbatch reads it, and what cannot be run as one job is refused."""

import pytest

from muster.core.errors import BadInput
from muster.jobfiles.sbatch.options import Option
from muster.jobfiles.sbatch.script import is_batch_script, read_batch_script
from tests.sbatch.lines import ACCEPTED, DEFAULTS, REFUSED, script

# The lab's Slurm cannot judge these: they need a later release, or a cluster with other resources.
ELSEWHERE = [
    (r"#SBATCH --comment=a\ b", {"comment": "a b"}),
    ("#SBATCH -N 2,4,8", {"nodes": (2, 8)}),
    ("#SBATCH -N 2-9:2", {"nodes": (2, 8)}),
    ("#SBATCH -N 1k", {"nodes": (1024, 1024)}),
    ("#SBATCH -w rack[1-2]-gpu[08-10],login", {"nodes": (7, 7)}),
    ("#SBATCH --gres=nvme:1,gpu:a100:2,gpu:1g.5gb:1,gpumem:9g", {"gpus": 3}),
    ("#SBATCH --gres=gpu:2080ti", {"gpus": 1}),
    ("#SBATCH --gres=none", {}),
    ("#SBATCH --gpus-per-node=h100:8", {"gpus": 8}),
    ("#SBATCH -N2 --ntasks-per-node=4 --tres-per-task=cpu=2,gres/gpu:a100=2", {"nodes": (2, 2), "gpus": 8}),
    ("#SBATCH -n16 --gpus-per-task=1 --gres=gpu:8", {"nodes": (2, 2), "gpus": 8}),
    ("#SBATCH --gpus-per-socket=2 --sockets-per-node=2", {"gpus": 4}),
    ("#SBATCH --res=course", {"reservation": "course"}),
    ("#SBATCH -N1-3 --gpus=2", {"nodes": (1, 2)}),
    # It depends on how large the nodes are.
    ("#SBATCH --ntasks=128", {"nodes": (1, 128)}),
    ("#SBATCH --gpus=8", {"nodes": (1, 8)}),
    # Slurm may give these nodes 3 GPUs and 1.
    ("#SBATCH -N2 --gpus=4", {"nodes": (2, 2)}),
    ("#SBATCH -N2 -n4 --gpus-per-task=1", {"nodes": (2, 2)}),
]
# The lab's sbatch takes these, and muster cannot run them.
UNUSABLE = [
    ("#SBATCH --gres=gpu:<n>", "such as gpu:4"),
    ("#SBATCH --gpus-per-node=${GPUS}", "expands no variables"),
    ("#SBATCH -A <account>", "the name that your cluster has"),
    ("#SBATCH -a 1-4", "`--array=1-4`: an array is many jobs"),
    ("#PBS -J 1-4", "an array is many jobs"),
    ("#SBATCH -N1\n#SBATCH HetJob", "a heterogeneous job"),
    ("#SBATCH -N1\n#SBATCH packjob -N1", "a heterogeneous job"),
    ("#SBATCH -d singleton,afterok:7", "would wait for others"),
    ("#SBATCH -H", "would never start"),
    ("#SBATCH --cluster=other", "only on the cluster that it logs in to"),
    ("#SBATCH --wrap hostname", "put the command into the script"),
    ("#SBATCH --test-only", "would not run the script"),
    ("set -e\n#SBATCH -N2", "Move it above line 2"),
    ("  #SBATCH -N2", "Remove the indentation"),
]


def read(lines, **options):
    return read_batch_script("ci/job", script(lines), **options)


def refusal(text):
    with pytest.raises(BadInput) as caught:
        read_batch_script("ci/job", text)
    return str(caught.value)


@pytest.mark.parametrize(("lines", "said"), ACCEPTED + ELSEWHERE)
def test_what_the_lines_mean(lines, said):
    found, expected = read(lines), DEFAULTS | said
    minutes = found.time_limit_seconds and found.time_limit_seconds / 60
    shape = {"nodes": (found.nodes.min, found.nodes.max), "gpus": found.gpus_per_node, "time": minutes}
    assert {name: found.value(name) for name in expected} | shape == expected


@pytest.mark.parametrize(("lines", "message"), REFUSED + UNUSABLE)
def test_a_refusal_names_the_line_and_the_fix(lines, message):
    said = refusal(script(lines))
    last_line = 2 + lines.count("\n")
    assert said.startswith(f"ci/job:{last_line}: ")
    assert message in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#SBATCH -N2\ntrue\n", "#!/bin/bash"),
        ("\n#!/bin/sh\n#SBATCH -N2\n", "first line"),
        ("#!\n#SBATCH -N2\n", "first line"),
    ],
)
def test_the_first_line_has_to_name_an_interpreter(text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "#!/bin/bash\nsbatch job.sh\n",
        "#!/bin/bash\n##SBATCH -N2\n# SBATCH -N2\n#SLURM is not needed\ntrue\n",
        "run: |\n  #SBATCH -N2\n  true\n",
        "TEMPLATE = '''\n#SBATCH -N2\n'''\n",
    ],
)
def test_other_files_are_no_batch_scripts(text):
    assert not is_batch_script(text)
    assert read_batch_script("job.sbatch", text) is None


def test_options_are_passed_on_or_left_out_with_a_note():
    found = read(
        "#SBATCH -p a -J name -o out --exclusive\n#SBATCH -e err -D /work --export=ALL,A=1 -p 'b --hold'\n"
        "#SBATCH --container-image a/b:1 --container-writable --ntask-per-node=2\n #SBATCH -N2"
    )
    assert found.options[:2] == (Option("partition", "a", 2), Option("job-name", "name", 2))
    assert list(map(str, found.passed_on)) == [
        *("--exclusive", "--partition=b --hold"),
        *("--container-image=a/b:1", "--container-writable", "--ntask-per-node=2"),
    ]
    kept = [found.value(name) for name in ("job-name", "output", "error", "chdir", "export")]
    assert kept == ["name", "out", "err", "/work", "ALL,A=1"]
    notes = "\n".join(found.notes)
    assert "ci/job:2: `--output`, `--error` are left out: muster follows the job's output" in notes
    assert "ci/job:4: `--container-image` is passed on, and needs a plugin on the cluster that knows it.\n" in notes
    assert "Did you mean `--ntasks-per-node`?" in notes
    assert "ci/job:5: sbatch reads no #SBATCH line that is indented" in notes


def test_all_bad_values_are_named_at_once():
    assert [line[:9] for line in refusal(script("#SBATCH -N x\n#SBATCH -a 1")).splitlines()] == [
        "ci/job:2:",
        "ci/job:3:",
    ]


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("python prepare.py\nsbatch <<EOF\n#!/bin/bash\n#SBATCH -N2\nsrun train\nEOF", 3),
        ("job = '''\n#SBATCH -N2\n'''\nsubprocess.run(['sbatch'], input=job)", 5),
        ("cat >job <<-'END'\n\t#SBATCH -N2\n\tsrun it's\n\tEND\n/usr/bin/sbatch job", 6),
        ('#SBATCH -N1\nfor n in 1 2; do\n  echo "size\n$n" 2>&1 # srun\n  A=1 sbatch \\\n  -N $n job\ndone', 6),
        ('#SBATCH -N1\nid="$(sbatch --parsable a)"\nif [ -n "$id" ]; then echo ok; fi', 3),
    ],
)
def test_a_wrapper_is_refused(body, line):
    assert refusal(f"#!/bin/bash\n{body}\n").startswith(f"ci/job:{line}: this script only submits other jobs")


def test_a_job_that_also_submits_others_gets_a_note():
    assert read("#SBATCH -N2\nsbatch next").notes == (
        "ci/job:3: muster neither follows nor removes the jobs that this script submits.",
    )
    assert read("#SBATCH -N2\n# sbatch job\necho 'use; sbatch job'\n: <<+++\nsbatch job\n+++").notes == ()
