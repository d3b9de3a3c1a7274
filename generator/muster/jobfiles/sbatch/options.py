"""Knows sbatch's options, from Slurm 22.05 on: how each is spelt, and what muster does with it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """One option of a script, under its long name. `value` is None if it was given none."""

    name: str
    value: str | None
    line: int

    def __str__(self) -> str:
        """Returns it as one argument for sbatch, which no value can turn into two."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"


# In these tables, `name=` needs a value, `name?` may have one attached, and a bare name takes none.

# They shape the allocation, or set srun's defaults.
_PASSED_ON = """
    account= acctg-freq= batch= bb= consolidate-segments constraint= container= container-id= container-type= context=
    contiguous core-spec= cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task= delay-boot= distribution= exclude=
    exclusive? extra= extra-node-info= gpu-bind= gpu-freq= gpus= gpus-per-node= gpus-per-socket= gpus-per-task= gres=
    gres-flags= hint= licenses= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mem-update= mincpus= network= nice?
    nodelist= nodes= ntasks= ntasks-per-core= ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= ntasks-per-tres=
    oom-kill-step? overcommit oversubscribe partition= power= prefer= priority= profile= propagate? qos= reboot
    reservation= resources= resv-ports? runtime= segment= sockets-per-node= spread-job spread-segments stepmgr switches=
    tasks-per-node= thread-spec= threads-per-core= time= tmp= tres-bind= tres-per-task= use-min-nodes wait-all-nodes=
    wckey=
"""
_DROPPED = {
    "job-name= comment=": "muster names and tags the allocation, to find it again",
    "output= error= open-mode= input=": "muster follows the job's output, and gives it no input",
    "chdir=": "the job runs in the checkout",
    "export= export-file= get-user-env?": "muster sets the job's environment",
    "requeue? no-requeue no-kill?": "muster decides when a job is tried again",
    "begin= deadline= time-min= signal= kill-on-invalid-dep=": "muster decides when the allocation starts and ends",
    "mail-type= mail-user=": "muster reports the result",
    "parsable quiet verbose wait ignore-pbs": "muster calls sbatch itself",
}
_REFUSED = {
    "array=": "an array is many jobs. Remove the line, and give the suite a `matrix` with a cell for each task",
    "dependency=": "the job would wait for others, which are no part of this run. Remove the line",
    "hold": "the job would never start. Remove the line",
    "clusters= cluster= cluster-constraint=": "muster follows a job only on the cluster that it logs in to. "
    "Remove the line, and name that cluster's login host under `clusters`",
    "wrap=": "a script cannot also be a command. Remove the line, and put the command into the script",
    "uid= gid=": "muster runs and removes only the jobs of the user that it logs in as. Remove the line",
    "nodefile=": "sbatch would look for that file before the checkout is there. Name the nodes with --nodelist",
    "bbf=": "sbatch would look for that file before the checkout is there. Give its content with --bb",
    "test-only help usage version autocomplete= external": "sbatch would not run the script. Remove the line",
}
# Of those two kinds, what a node type may still ask for.
_HARMLESS = ("mail-type", "mail-user", "gid", "nodefile", "bbf")
# What 22.05 does not have.
_NEWER = """
    autocomplete consolidate-segments container-id container-type external extra mem-update oom-kill-step resources
    resv-ports runtime segment spread-segments stepmgr tres-bind tres-per-task
"""
_SHORT = """
    A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error F:nodefile
    G:gpus H:hold h:help i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes n:ntasks
    O:overcommit o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time V:version v:verbose W:wait
    w:nodelist x:exclude
"""


def _by_name(reasons: dict[str, str]) -> dict[str, str]:
    return {each.rstrip("=?"): reason for names, reason in reasons.items() for each in names.split()}


_SPELLINGS = " ".join([_PASSED_ON, *_DROPPED, *_REFUSED]).split()
KNOWN = frozenset(each.rstrip("=?") for each in _SPELLINGS)
NEEDS_VALUE = frozenset(each[:-1] for each in _SPELLINGS if each.endswith("="))
TAKES_NO_VALUE = KNOWN.intersection(_SPELLINGS)
LONG_NAMES = {each[0]: each[2:] for each in _SHORT.split()}
ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_WHY_DROPPED, _WHY_REFUSED = _by_name(_DROPPED), _by_name(_REFUSED)


def completions(start: str) -> list[str]:
    """Returns the options that a name can stand for. An abbreviation that a later Slurm made ambiguous still holds."""
    if start in KNOWN:
        return [start]
    found = sorted(name for name in KNOWN if name.startswith(start))
    return [name for name in found if name not in _NEWER.split()] or found


def split_argument(argument: str) -> tuple[str, str | None]:
    """Returns the full name and the value of an argument in the long form, such as `--part=ci`."""
    start, equals, value = argument.removeprefix("--").partition("=")
    name = found[0] if len(found := completions(start)) == 1 else start
    return ALIASES.get(name, name), value if equals else None


def is_beyond_a_pool(name: str) -> bool:
    """Says whether an allocation with this option might not be found, bounded or alone."""
    return name not in _HARMLESS and (name in _WHY_DROPPED or name in _WHY_REFUSED)


def why_dropped(option: Option) -> str | None:
    """Returns the reason if this is muster's own to decide."""
    if (option.name, (option.value or "").lower()) == ("dependency", "singleton"):
        return "muster gives each allocation a name of its own"
    return _WHY_DROPPED.get(option.name)


def why_refused(option: Option) -> str | None:
    """Returns the reason and the fix if a script with this option cannot be run as one job."""
    return None if why_dropped(option) else _WHY_REFUSED.get(option.name)
