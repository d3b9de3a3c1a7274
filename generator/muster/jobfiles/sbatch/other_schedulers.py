"""Translates a script's #BSUB or #PBS lines into options, as sbatch does. They win over its #SBATCH lines."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence

from muster.jobfiles.sbatch.directives import Word, refusal, split_words, take_value
from muster.jobfiles.sbatch.options import Option

# For each letter, sbatch's option. It passes over those with an empty name.
_LETTERS = {
    "#BSUB": {"c": "chdir", "e": "error", "J": "job-name", "m": "nodelist", "M": "mem-per-cpu", "n": "ntasks"}
    | {"o": "output", "q": "partition", "W": "time", "x": "exclusive"},
    "#PBS": {"a": "begin", "A": "account", "d": "chdir", "e": "error", "h": "hold", "J": "array", "m": "mail-type"}
    | {"M": "mail-user", "N": "job-name", "o": "output", "p": "nice", "q": "partition", "t": "array", "v": "export"}
    | {"w": "chdir", **dict.fromkeys("cCIjklrSuVWz", "")},
}
_WITHOUT_VALUE = {"#BSUB": "x", "#PBS": "hIVz"}
_MOST_OTHER_LINES = 100
_RESOURCE = re.compile(
    r"(select|ncpus|mpiprocs)=([^:]*)|(accelerator)=(true)"
    r"|(arch|cput|file|host|mem|naccelerators|nice|nodes|opsys|other|pcput|pmem|proc|pvmem|software|vmem|walltime)=([^,]*)"
)
_RESOURCE_OPTIONS = {
    **dict.fromkeys(("cput", "pcput", "walltime"), "time"),
    "file": "tmp",
    "mem": "mem",
    "nice": "nice",
    "proc": "constraint",
    "select": "nodes",
    "ncpus": "mincpus",
    "mpiprocs": "ntasks-per-node",
}


def translate_other_directives(file: str, lines: Sequence[str], own: Sequence[Option]) -> list[Option]:
    """Returns the options that follow those of the #SBATCH lines, `own`. With #BSUB lines, #PBS lines do not count."""
    for mark in _LETTERS:
        if not (marked := list(_marked_lines(lines, mark))):
            continue
        words = deque(word for number, text in marked for word in split_words(file, number, text))
        options = list(own)
        for letter, value, line in _letters(file, mark, words):
            before = {each.name: each.value for each in options}
            options += [Option(name, text, line) for name, text in _translate(mark, letter, value, before)]
        return options[len(own) :]
    return []


def _marked_lines(lines: Sequence[str], mark: str) -> Iterator[tuple[int, str]]:
    """These do not end at the first command."""
    others = 0
    for number, line in enumerate(lines, 1):
        others += not line.startswith("#")
        if others <= _MOST_OTHER_LINES and line.startswith(mark):
            yield number, line.removeprefix(mark)


def _letters(file: str, mark: str, words: deque[Word]) -> Iterator[tuple[str, str, int]]:
    while words:
        word = words.popleft()
        text = "-c" if (mark, word.text) == ("#BSUB", "-cwd") else word.text
        for end, letter in enumerate(text[1:] or "-", 2):
            if text[0] != "-" or letter not in _LETTERS[mark]:
                fix = "Write it as an #SBATCH line, or add `#SBATCH --ignore-pbs`"
                raise refusal(file, word.line, f"sbatch reads {mark} lines too, and cannot translate `{text}`. {fix}")
            if letter in _WITHOUT_VALUE[mark]:
                yield letter, "", word.line
            else:
                yield letter, text[end:] or take_value(file, word, words), word.line
                break


def _translate(mark: str, letter: str, value: str, before: dict[str, str | None]) -> Iterator[tuple[str, str | None]]:
    name = _LETTERS[mark][letter]
    if (mark, letter) == ("#PBS", "l"):
        yield from _resources(value, before)
    elif (mark, letter) == ("#PBS", "W") and value.lower().startswith("depend="):
        yield "dependency", value.partition("=")[2]
    elif name == "nodelist":
        yield name, value.replace(" ", ",")
    elif name == "ntasks":
        yield name, value.rpartition(",")[2]
    elif name == "mem-per-cpu" and value.isdecimal():
        yield name, f"{value}K"
    elif name == "export" and before.get(name):
        yield name, f"{before[name]},{value}"
    elif name:
        yield name, value or None


def _resources(text: str, before: dict[str, str | None]) -> Iterator[tuple[str, str]]:
    """Translates a list such as `nodes=2:ppn=4,walltime=1:00:00` or `select=2:ncpus=8:mpiprocs=4`."""
    given = {}
    for found in _RESOURCE.finditer(text):
        key, value = (each for each in found.groups() if each is not None)
        given[key] = value
        if key == "nodes":
            yield from _nodes(value)
        elif key in _RESOURCE_OPTIONS:
            yield _RESOURCE_OPTIONS[key], re.sub("[bB]$", "", value) if key in ("file", "mem") else value
    cpus, tasks = given.get("ncpus", ""), given.get("mpiprocs", "")
    if "select" in given and cpus.isdecimal() and tasks.isdecimal() and int(cpus) > int(tasks) > 0:
        yield "cpus-per-task", str(int(cpus) // int(tasks))
    if gpus := given.get("naccelerators") or ("accelerator" in given and "1"):
        yield "gres", ",".join(filter(None, (before.get("gres"), f"gpu:{gpus}")))


def _nodes(text: str) -> Iterator[tuple[str, str]]:
    nodes, tasks_per_node, names = 0, 0, []
    for part in re.split("[+:]", text):
        if part.startswith("gpus="):
            yield "gpus-per-node", part.removeprefix("gpus=")
        elif found := re.match(r"ppn=(\d{0,9})", part):
            tasks_per_node += int(found[1] or 0)
        elif found := re.match(r"\d{1,9}", part):
            nodes += int(found[0])
        elif part:
            names.append(part)
    if nodes:
        yield "nodes", str(nodes)
    if tasks_per_node:
        yield "ntasks", str(tasks_per_node * (nodes or 1))
    if names:
        yield "nodelist", ",".join(names)
