"""Takes a launcher's shell script apart: how many ranks its mpirun starts, and what each of them runs."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_WORD = r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\((?:[^()]|\([^()]*\))*\)|[^\s'"\\;&|<>()])+"""
_TOKEN = re.compile(rf"#[^\n]*|2>&1|{_WORD}|&&|\S|\n", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MPIRUN = re.compile(r"(mpirun|mpiexec)(\.\w+)?|orterun|prterun")

# Before mpirun: what each rank repeats, and what only passed the launcher's time.
_REPEATED = ("cd", "export", "unset", "source", ".", "ulimit")
_IDLE = ("set", "sleep", "echo", "date", "ldconfig", "env", "printenv")
# {an option: how many values it takes}. muster has its own way for these.
_DROPPED = {
    **dict.fromkeys(("allow-run-as-root", "oversubscribe", "tag-output", "timestamp-output", "display-map"), 0),
    **dict.fromkeys(("report-bindings", "v", "verbose", "q", "quiet", "l", "prepend-rank", "genvall", "envall"), 0),
    **dict.fromkeys(("hostfile", "machinefile", "f", "H", "host", "hosts", "prefix", "launcher", "bootstrap"), 1),
    "prtemca": 2,
}
_KEPT = {"bind-to": 1, "map-by": 1, "rank-by": 1, "use-hwthread-cpus": 0}
_AS_BY_DEFAULT = (["bind-to", "none"], ["map-by", "slot"])
# Parameters of Open MPI's launch, as against those of the library in each rank.
_OF_THE_LAUNCH = re.compile(r"(plm|orte|prte|oob|routed|rmaps)(_|$)")


@dataclass
class MpirunLine:
    """What a script's call of mpirun comes to. `ranks` and `per_node` are None where it does not say.

    `before` and `command` are shell text for each rank, and `forwarded` names the launcher's variables that they get.
    """

    program: str
    ranks: int | None = None
    per_node: int | None = None
    options: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    forwarded: set[str] = field(default_factory=set)
    command: str = ""


def read_mpirun_line(script: str, variables: Mapping[str, str]) -> MpirunLine:
    """Reads a script that ends with mpirun. Raises ValueError with the reason if each rank cannot do its part alone."""
    *earlier, last = _commands(script) or [[]]
    while last[:1] == ["exec"] or (last and _ASSIGNMENT.match(last[0])):
        earlier += [] if (word := last.pop(0)) == "exec" else [["export", word]]
    if not last or not _MPIRUN.fullmatch(PurePosixPath(last[0]).name):
        raise ValueError(f"its launcher ends with `{last[0] if last else ''}`, and not with mpirun")
    line, known = MpirunLine(last[0]), dict(variables)
    for words in earlier:
        if words[0] in _REPEATED or all(map(_ASSIGNMENT.match, words)):
            line.before.append(" ".join(words))
            for name, _, value in (each.partition("=") for each in words if _ASSIGNMENT.match(each)):
                known[name] = _value(value, known)
        elif words[0] not in _IDLE:
            raise ValueError(f"its launcher runs `{words[0]}` before mpirun")
    rest = last[1:]
    while rest and rest[0].startswith("-"):
        _take_option(line, rest, known)
    if not rest or ":" in rest:
        raise ValueError("its mpirun starts several programs" if rest else "its mpirun names no program")
    line.command = " ".join(rest)
    return line


def _commands(script: str) -> list[list[str]]:
    """Returns the words of each command, with their quotes. Raises ValueError for more than a list of commands."""
    commands: list[list[str]] = [[]]
    for token in _TOKEN.findall(script.replace("\\\n", " ")):
        if token in (";", "&&", "\n"):
            commands.append([])
        elif len(token) == 1 and token in "&|<>()'\"":
            raise ValueError(f"its launcher's script has a `{token}`, and is more than a list of commands")
        elif token != "2>&1" and not token.startswith("#"):
            commands[-1].append(token)
    return list(filter(None, commands))


def _take_option(line: MpirunLine, words: list[str], known: Mapping[str, str]) -> None:
    """Moves the first option, with its values, from `words` into the line."""
    written = words.pop(0)
    name, joined, value = written.lstrip("-").partition("=")
    words[:0] = [value] if joined else []

    def values(count: int) -> list[str]:
        if len(words) < count:
            raise ValueError(f"mpirun's `{written}` lacks its value")
        return [words.pop(0) for _ in range(count)]

    def number() -> int:
        if not (text := _value(values(1)[0], known)).isdecimal() or not int(text):
            raise ValueError(f"mpirun's `{written} {text}` is no number that muster can know beforehand")
        return int(text)

    if name in ("n", "np", "c"):
        line.ranks = number()
    elif name in ("N", "npernode", "ppn"):
        line.per_node = number()
    elif name == "x":
        (variable,) = values(1)
        if "=" in variable:
            line.before.append(f"export {variable}")
        else:
            line.forwarded.add(_value(variable, known))
    elif name in ("genv", "env"):
        line.before.append("export " + "=".join(values(1 if words and "=" in words[0] else 2)))
    elif name in ("mca", "gmca"):
        parameter, setting = values(2)
        line.before += [] if _OF_THE_LAUNCH.match(parameter) else [f"export OMPI_MCA_{parameter}={setting}"]
    elif name in ("wdir", "wd"):
        line.before.append(f"cd {values(1)[0]}")
    elif name in _KEPT:
        given = [_value(each, known) for each in values(_KEPT[name])]
        if each_node := re.match(r"ppr:(\d+):node", "".join(given)):
            line.per_node = int(each_node[1])
        line.options += [] if [name, *given] in _AS_BY_DEFAULT else [f"--{name}", *given]
    elif name in _DROPPED:
        values(_DROPPED[name])
    else:
        raise ValueError(f"muster does not know mpirun's `{written}`")


def _value(word: str, known: Mapping[str, str]) -> str:
    """Returns a shell word without its quotes, and with the variables that are known put in."""
    filled = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda found: known.get(found[1] or found[2], found[0]), word)
    return " ".join(shlex.split(filled))
