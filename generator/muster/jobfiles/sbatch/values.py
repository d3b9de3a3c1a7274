"""Reads the values of sbatch's options: counts, times, nodes and GPUs. A reader raises ValueError for a bad one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from muster.core.suggest import NO_BREAK_SPACE, ODD_SPACE
from muster.jobfiles.sbatch.options import Option

_PLACEHOLDER = re.compile(r"\$[\w{(]|<[^>]*>|\{\{|^\{\w+\}$|%\(\w+\)s")


def _match(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text, re.ASCII | re.IGNORECASE)):
        raise ValueError(text)
    return found


def count(text: str) -> int:
    return int(_match(r"\s*\+?0*([1-9]\d{0,8})", text)[1])


def _scaled(text: str) -> int:
    digits, unit = _match(r"\s*\+?(\d{1,9})([km]?)\s*", text).groups()
    return int(digits) * {"": 1, "k": 1 << 10, "m": 1 << 20}[unit.lower()]


def node_range(text: str) -> tuple[int, int]:
    """Returns the least and the most of `2`, `2-4`, `2,4,8` or `2-8:2`."""
    sizes: list[int] = []
    for part in text.split(","):
        first, last, step = _match(r"([^-:]*)(?:-([^-:]+)(?::(\d+))?)?", part).groups()
        least = 1 if last and not first else _scaled(first)
        most = (last and _scaled(last)) or least
        if not 0 < least <= most:
            raise ValueError(text)
        sizes += least, most - (most - least) % count(step or "1")
    return min(sizes), max(sizes)


def seconds(text: str) -> int | None:
    """Returns a time limit, which Slurm rounds up to whole minutes, or None for no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return None
    days, clock = _match(r"(?:(\d{1,9})-(?!:))?(\d{1,9}(?::\d{1,9}){0,2}|(?<=-))", text).groups()
    parts = [int(each) for each in clock.split(":") if each]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    total = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(total / 60) * 60 or None


def gpus(text: str) -> int:
    """Adds up a list of `[type:]count`. A type alone stands for one."""
    return sum(_resource_count(each) for each in text.split(",") if each)


def gpus_among_resources(text: str) -> int | None:
    """Returns the GPUs in a list such as `gpu:a100:2,nvme:1` or `cpu=4,gres/gpu=2`, or None if it names none."""
    found = [re.fullmatch(r"(?:gres[/:])?gpu(?:[:=](.*))?", each) for each in text.split(",")]
    counts = [1 if each[1] is None else _resource_count(each[1].replace("=", ":")) for each in found if each]
    return sum(counts) if counts else None


def _resource_count(text: str) -> int:
    if re.fullmatch(r"\d*[a-z][\w.+-]*", text, re.IGNORECASE) and not re.fullmatch(r"\d+[kKmM]", text):
        return 1
    return _scaled(_match(r"(?:[\w.+-]+:)?([^:]+)", text)[1])


def host_count(text: str) -> int:
    """Returns how many different hosts a list such as `login,gpu[01-04,07]` names."""
    names = set()
    for entry in re.findall(r"(?:\[[^\]]*\]|[^,\s])+", text):
        spelt = [""]
        for index, part in enumerate(re.split(r"\[([^\]]*)\]", entry)):
            endings = _numbers(part) if index % 2 else [_match(r"[\w.-]*", part)[0]]
            if len(spelt) * len(endings) > 1 << 16:
                raise ValueError(text)
            spelt = [start + ending for start in spelt for ending in endings]
        names.update(spelt)
    return len(names)


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for each in ranges.split(","):
        first, last = _match(r"(\d+)(?:-(\d+))?", each).groups()
        if not 0 <= int(last or first) - int(first) < 1 << 16:
            raise ValueError(ranges)
        numbers += [str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1)]
    return numbers


def _memory(text: str) -> None:
    _match(r"\s*\+?\d+([kmgt](i?b)?)?", text)


def _name(text: str) -> None:
    if _PLACEHOLDER.search(text):
        raise ValueError(text)


_COUNTS = """ntasks ntasks-per-node ntasks-per-core ntasks-per-socket ntasks-per-gpu ntasks-per-tres cpus-per-task
    cpus-per-gpu mincpus sockets-per-node cores-per-socket threads-per-core"""
_FORMATS: dict[str, tuple[Callable[[str], object], str]] = {
    name: (read, wanted)
    for names, read, wanted in (
        ("nodes", node_range, "a number of nodes above 0, or a range such as 2-4"),
        (_COUNTS, count, "a whole number above 0"),
        ("time", seconds, "minutes, hours:minutes:seconds or days-hours"),
        ("mem mem-per-cpu mem-per-gpu tmp", _memory, "a whole number with K, M, G or T, such as 16G"),
        ("gpus gpus-per-node gpus-per-task gpus-per-socket", gpus, "a number, or a type and a number such as a100:4"),
        ("gres tres-per-task", gpus_among_resources, "resources and their numbers, such as gpu:4"),
        ("nodelist", host_count, "the nodes' names, such as gpu[01-04]"),
        (
            "account partition qos constraint reservation exclude licenses",
            _name,
            "the name that your cluster has for it",
        ),
    )
    for name in names.split()
}


def mistake_in(option: Option, is_last: bool) -> str | None:
    """Returns what is wrong with an option's value, and the fix. Only the cluster knows whether a name exists."""
    if option.name not in _FORMATS or option.value is None:
        return None
    read, wanted = _FORMATS[option.name]
    # sbatch checks each number as it meets it, but leaves the rest to the cluster, which sees only the last.
    if not is_last and read not in (node_range, count, seconds, _memory):
        return None
    try:
        read(option.value)
    except ValueError:
        if ODD_SPACE.search(option.value):
            return f"the value of `--{option.name}` {NO_BREAK_SPACE}"
        variables = " sbatch expands no variables in these lines." if "$" in option.value else ""
        return f"`{option}` is not a value that Slurm can use.{variables} Write {wanted}"
    return None
