"""Awkward directives, with what they mean. Each is checked against muster, and against the real sbatch."""

# The lines after `#!/bin/bash`, and what is not as in DEFAULTS. `nodes` is the least and the most, and `time` is in
# minutes. The other keys are options.
DEFAULTS = {"nodes": (1, 1), "gpus": None, "time": None, "comment": None}
ACCEPTED = [
    # Which lines count.
    ("#SBATCH -N2\n\n  # text\n\t\n#SBATCH -t 3\ntrue\n#SBATCH -N3", {"nodes": (2, 2), "time": 3}),
    ("#SBATCH -N2\n##SBATCH -N3\n# SBATCH -N3\n #SBATCH -N3\n#sbatch -N3\n#!SBATCH -N3", {"nodes": (2, 2)}),
    ("#SBATCH--nodes=2\n#SBATCH\n#SBATCH\t-t\t4 \n#SBATCH # -N3", {"nodes": (2, 2), "time": 4}),
    ("#SLURM -N2", {"nodes": (2, 2)}),
    ("#SBATCH -N3 -t 1\n#SBATCH --nodes 2 --time=2", {"nodes": (2, 2), "time": 2}),
    ("#SBATCH --nodes\n#SBATCH 2 --", {"nodes": (2, 2)}),
    # Quotes, escapes and comments.
    ("#SBATCH -N 2 # it's not -N 3, naïve", {"nodes": (2, 2)}),
    ("#SBATCH --comment=a#b -N3", {"comment": "a"}),
    ('#SBATCH --comment=\'a # "b"\'c" d"', {"comment": 'a # "b"c d'}),
    (r"#SBATCH --comment=a\#b\\c\'d", {"comment": "a#b\\c'd"}),
    (r"#SBATCH --comment='a\'b\c'", {"comment": "a'bc"}),
    ("#SBATCH --comment=$HOME;`x` \\\n#SBATCH -N2", {"comment": "$HOME;`x`", "nodes": (2, 2)}),
    ('#SBATCH -N2 "" -N3', {"nodes": (2, 2)}),
    ("#SBATCH --comment --nodes=2", {"comment": "--nodes=2"}),
    # Spellings.
    ("#SBATCH -OvN2 -vt5 -Jname", {"nodes": (2, 2), "time": 5, "job-name": "name"}),
    ("#SBATCH -J=name", {"job-name": "=name"}),
    (
        "#SBATCH --job name --part=short --comm x -t1",
        {"job-name": "name", "partition": "short", "comment": "x", "time": 1},
    ),
    ("#SBATCH -n6 --tasks=2", {"nodes": (3, 3)}),
    ("#SBATCH --exclusive -k --nice -N2 -d singleton", {"nodes": (2, 2)}),
    # Times.
    ("#SBATCH -t 90", {"time": 90}),
    ("#SBATCH -t 2:01", {"time": 3}),
    ("#SBATCH -t 1:2:0", {"time": 62}),
    ("#SBATCH -t 1-2", {"time": 1560}),
    ("#SBATCH -t 1-", {"time": 1440}),
    ("#SBATCH -t 0-2:30", {"time": 150}),
    ("#SBATCH -t 00-00:10:01", {"time": 11}),
    ("#SBATCH -t 5 -t 0", {}),
    ("#SBATCH -t 5 -t Unlimited", {}),
    ("#SBATCH -t 5 -t -1", {}),
    # Nodes.
    ("#SBATCH --nodes=2-3", {"nodes": (2, 3)}),
    ("#SBATCH --nodes=-2", {"nodes": (1, 2)}),
    ("#SBATCH --nodes=02", {"nodes": (2, 2)}),
    ("#SBATCH -N3 -n2", {"nodes": (2, 2)}),
    ("#SBATCH -N1-3 -n2", {"nodes": (1, 2)}),
    ("#SBATCH -n5 --ntasks-per-node=4", {"nodes": (2, 2)}),
    ("#SBATCH --ntasks-per-node=4", {}),
    ("#SBATCH -n1 -c4", {}),
    ("#SBATCH -w n[0-1],n1", {"nodes": (2, 2)}),
    ("#SBATCH -w n[0,2] -n4", {"nodes": (2, 2)}),
    ("#SBATCH -w n[0-1] -N1-3", {"nodes": (2, 3)}),
    ("#SBATCH -w n[0-1] -n1", {}),
    # GPUs.
    ("#SBATCH -N2 --gres=gpu:2", {"nodes": (2, 2), "gpus": 2}),
    ("#SBATCH --gres=gpu:2 --gres gpu", {"gpus": 1}),
    ("#SBATCH -N3 --gpus-per-node 1", {"nodes": (3, 3), "gpus": 1}),
    ("#SBATCH -N2 -n2 --gpus-per-task=2", {"nodes": (2, 2), "gpus": 2}),
    ("#SBATCH -N2 --ntasks-per-node=2 --gpus-per-task=1", {"nodes": (2, 2), "gpus": 2}),
    ("#SBATCH -N1 -G2", {"gpus": 2}),
    ("#SBATCH --gpus=4 --gpus-per-node=2", {"nodes": (2, 2), "gpus": 2}),
    # Other schedulers' lines.
    ("#PBS -l nodes=2:ppn=2,walltime=00:07:00\n#PBS -VN name -j oe", {"nodes": (2, 2), "time": 7, "job-name": "name"}),
    ("#PBS -l select=3:ncpus=4:mpiprocs=2", {"nodes": (3, 3), "cpus-per-task": "2"}),
    ("#PBS -l nodes=2:gpus=2", {"nodes": (2, 2), "gpus": 2}),
    ("#SBATCH -N3\ntrue\n#PBS -l nodes=2", {"nodes": (2, 2)}),
    ("#SBATCH -N3 --ignore-pbs\n#PBS -l nodes=2 -X", {"nodes": (3, 3)}),
    ("#SBATCH -N2\n#PBS -l nodes=3\n#BSUB -W 9 -J name -n 1,2", {"nodes": (2, 2), "time": 9, "job-name": "name"}),
]

# sbatch refuses these too. With each, a part of muster's message; the mistake is on the last line.
REFUSED = [
    ("#SBATCH --nodes=your_nodes", "a number of nodes above 0"),
    ("#SBATCH -N $NODES", "expands no variables"),
    ("#SBATCH -N {{ nodes }}", "`nodes`, which is no option"),
    ("#SBATCH -N=2", "`--nodes==2`"),
    ("#SBATCH -N 3-2", "a range such as 2-4"),
    ("#SBATCH -N 2-", "a range such as 2-4"),
    ("#SBATCH --nodes = 2", "`2`, which is no option"),
    ("#SBATCH -n x -n 1", "a whole number above 0"),
    ("#SBATCH -c 0", "a whole number above 0"),
    ("#SBATCH -t HH:MM:SS", "hours:minutes:seconds"),
    ("#SBATCH -t 1:2:3:4", "hours:minutes:seconds"),
    ("#SBATCH -t 2h", "hours:minutes:seconds"),
    ("#SBATCH -t 5:", "hours:minutes:seconds"),
    ("#SBATCH --mem=1.5G", "such as 16G"),
    ("#SBATCH --mem=1G\n#SBATCH --mem-per-cpu=1G", "Keep one of them"),
    ("#SBATCH -p <partition>", "the name that your cluster has"),
    ("#SBATCH -A <your account>", "Fill in any placeholder"),
    ("#SBATCH -J two words", "put quotes around"),
    ("#SBATCH -J it's", "' is never closed"),
    ("#SBATCH -N1 : -N1", "starts with `:`"),
    ("#SBATCH --node=2", "any of --nodefile, --nodelist, --nodes"),
    ("#SBATCH --contiguous=yes", "takes no value"),
    ("#SBATCH --exclusive user", "write `--exclusive=user`"),
    ("#SBATCH -N1\n#SBATCH --time", "needs a value"),
    ("#SBATCH -Z", "no option `-Z`"),
    ("#SBATCH \u2013N 2", "typographic dash"),
    ("#SBATCH\xa0-N 2", "no-break space"),
    ("#SBATCH --gres=gpu:2\xa0 # text", "no-break space"),
    ("#SBATCH -N1\n#SBATCH settings end here", "`settings`, which is no option"),
    ("#SBATCH -N1\n#BSUB -R span", "--ignore-pbs"),
]


def script(lines):
    return f"#!/bin/bash\n{lines}\nsrun hostname\n"
