"""Lays a node type's options over a batch script's. Each beats all that say the same thing in another way."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from muster.jobfiles.sbatch import values
from muster.jobfiles.sbatch.options import Option

GPUS = {"gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "ntasks-per-gpu", "ntasks-per-tres"}
_CPUS = {"cpus-per-task", "cpus-per-gpu", "mincpus"}
_KINDS = (GPUS, _CPUS, {"mem", "mem-per-cpu", "mem-per-gpu"}, {"exclusive", "oversubscribe"})
# These list resources of several kinds.
_LISTS = ("gres", "tres-per-task")

# {an option's long name: its value, or None if it has none}
Options = Mapping[str, str | None]


def beaten_by(winners: Options) -> set[str]:
    """Returns the names of the options that these leave without effect."""
    names = set(winners) - {"gres"}
    if values.gpus_among_resources(winners.get("gres") or "") is not None:
        names.add("gpus")
    return names.union(*(kind for kind in _KINDS if kind & names))


def remainder(option: Option, beaten: Collection[str]) -> Option | None:
    """Returns what is left of an option. A list of resources loses its GPUs or CPUs, where their kind is beaten."""
    kinds = "|".join(name for name, kind in (("gpu", GPUS), ("cpu", _CPUS)) if kind.issubset(beaten))
    if option.name in beaten or not (kinds and option.name in _LISTS):
        return None if option.name in beaten else option
    kept = [each for each in (option.value or "").split(",") if not re.match(rf"(gres[/:])?({kinds})([:=]|$)", each)]
    return replace(option, value=",".join(kept)) if kept else None


def overlay(script: Options, winners: Options, tasks_per_node: int | None) -> dict[str, str | None]:
    """Returns the script's remaining options with the winners, which are spelt so that its variables stay set."""
    beaten = beaten_by(winners)
    rest = {name: value for name, value in script.items() if name not in beaten}
    merged = rest | dict(winners)
    if "gpus-per-node" in script and (gpus := re.fullmatch("gpu:([^,]+)", winners.get("gres") or "")):
        merged["gpus-per-node"] = gpus[1]
        merged["gres"] = None
    if "gres" in merged:
        merged["gres"] = ",".join(dict.fromkeys(filter(None, (rest.get("gres"), merged["gres"]))))
    if (cpus := winners.get("mincpus") or "").isdecimal() and "cpus-per-task" not in winners:
        merged["cpus-per-task"] = str(max(1, int(cpus) // (tasks_per_node or int(cpus) or 1)))
    return {name: value for name, value in merged.items() if value or name != "gres"}


def as_arguments(options: Iterable[tuple[str, str | None]]) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options]
