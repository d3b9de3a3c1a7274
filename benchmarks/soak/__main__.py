"""Many two-node runs on a lab, each with a random fault at a random moment. Needs root.

    python -m benchmarks.soak [--on kubernetes] [--runs 100] [--seed 1] [--workers 5]

Exits 1 after a wrong verdict, a hang, a lost line or anything left behind. `--only N...` repeats runs, and
`--faults NAME...` keeps only the runs that have one of those.
"""

import argparse
import queue
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.on_lab import clocks, enter_sandbox
from benchmarks.soak.containers import DockerTrial, PodmanTrial
from benchmarks.soak.kubernetes import KubernetesTrial
from benchmarks.soak.slurm import SlurmTrial
from benchmarks.soak.ssh import SshTrial

TRIALS = {each.platform: each for each in (KubernetesTrial, SshTrial, SlurmTrial, DockerTrial, PodmanTrial)}


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--on", choices=TRIALS, default="kubernetes")
    for name, default in {"runs": 100, "seed": 1, "workers": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--only", type=int, nargs="+", metavar="N")
    parser.add_argument("--faults", nargs="+", metavar="NAME")
    options = parser.parse_args()
    known = TRIALS[options.on].faults
    if unknown := set(options.faults or ()) - set(known):
        parser.error(f"{options.on} has no fault {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    return options


def main():
    options = read_options()
    kind, folder = TRIALS[options.on], enter_sandbox("soak")
    trials = [
        kind(folder / f"run-{number}", f"{options.seed}-{number}") for number in options.only or range(options.runs)
    ]
    trials = [trial for trial in trials if trial.fault in (options.faults or kind.faults)]
    idle = queue.SimpleQueue()
    for lab in kind.start_labs(folder, options.workers):
        idle.put(lab)
    began = clocks()

    def attempt(trial):
        lab = idle.get()
        try:
            trial.play(lab)
            said = f"{'/'.join(trial.outcome)} after {trial.seconds:.1f} s, gone {trial.leaving:.1f} s later"
        except (AssertionError, OSError, subprocess.TimeoutExpired) as error:
            trial.is_wrong, said = True, f"WRONG, see {trial.folder}: {error}"
        finally:
            trial.close()
            idle.put(lab)
        print(f"{trial}: {said}", flush=True)

    with ThreadPoolExecutor(options.workers) as workers:
        list(workers.map(attempt, trials))
    print_times(kind.faults, trials)
    wrong = sum(trial.is_wrong for trial in trials)
    print(f"{len(trials)} runs on {options.on} with seed {options.seed} in {clocks() - began}, {wrong} wrong")
    if not wrong:
        shutil.rmtree(folder, ignore_errors=True)
    sys.exit(bool(wrong))


def print_times(faults, trials):
    print("\n| fault | runs | wrong | median s to the verdict | longest |\n|---|---|---|---|---|")
    for fault in faults:
        if runs := [trial for trial in trials if trial.fault == fault]:
            good = [trial.seconds for trial in runs if not trial.is_wrong]
            spread = f"{statistics.median(good):.1f} | {max(good):.1f}" if good else " | "
            print(f"| {fault} | {len(runs)} | {len(runs) - len(good)} | {spread} |")
    print()
    for what in dict.fromkeys(what for trial in trials for what in trial.timed):
        times = [trial.timed[what] for trial in trials if what in trial.timed]
        print(f"{what}: median {statistics.median(times):.1f} s, longest {max(times):.1f} s")


if __name__ == "__main__":
    main()
