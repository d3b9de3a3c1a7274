"""Takes a launcher's shell script apart: how many ranks its mpirun starts, and what each of them runs."""

from __future__ import annotations

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

_WORD = r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\((?:[^()]|\([^()]*\))*\)|[^\s'"\\;&|<>()])+"""
_TOKEN = re.compile(rf"#[^\n]*|2>&1|{_WORD}|&&|\S|\n", re.DOTALL)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# What would come out differently on each rank, where the launcher works it out once. Single quotes put it off anyway.
_QUOTED_OR_COMPUTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\(|`|\$\$|\$\{?(?:RANDOM|HOSTNAME)\b""")
_MPIRUN = re.compile(r"(mpirun|mpiexec)(\.\w+)?|orterun|prterun")

# Before mpirun: what each rank repeats, and what only passed the launcher's time.
_REPEATED = ("cd", "export", "unset", "source", ".", "ulimit")
_IDLE = ("sleep", "echo", "date", "ldconfig", "env", "printenv")
# {an option: how many values it takes}. muster has its own way for these.
_DROPPED = {
    **dict.fromkeys(("allow-run-as-root", "oversubscribe", "tag-output", "timestamp-output", "display-map"), 0),
    **dict.fromkeys(("report-bindings", "v", "verbose", "q", "quiet", "l", "prepend-rank", "genvall", "envall"), 0),
    **dict.fromkeys(("hostfile", "machinefile", "f", "prefix", "launcher", "bootstrap"), 1),
    "prtemca": 2,
}
_KEPT = {"bind-to": 1, "map-by": 1, "rank-by": 1, "use-hwthread-cpus": 0}
_AS_BY_DEFAULT = (["bind-to", "none"], ["map-by", "slot"])
# Parameters of Open MPI's launch, as against those of the library in each rank.
_OF_THE_LAUNCH = re.compile(r"(plm|orte|prte|oob|routed|rmaps)(_|$)")


@dataclass
class MpirunLine:
    """What a script's call of mpirun comes to. `ranks`, `per_node` and `hosts` are None where it does not say.

    `before`, `assignments` and `command` are shell text for each rank. `forwarded` names the launcher's variables that
    the ranks get.
    """

    program: str
    ranks: int | None = None
    per_node: int | None = None
    hosts: int | None = None
    options: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    assignments: list[str] = field(default_factory=list)
    forwarded: set[str] = field(default_factory=set)
    command: str = ""

    def rank_script(self) -> str:
        """Returns what each rank runs. `env` sets the variables after the shell has filled in the arguments."""
        setting = ["env", *self.assignments] if self.assignments else []
        return "\n".join([*self.before, " ".join(["exec", *setting, self.command])])


def read_mpirun_line(script: str, variables: Mapping[str, str]) -> MpirunLine:
    """Reads a script that ends with mpirun. Raises ValueError with the reason if each rank cannot do its part alone."""
    *earlier, (last, _) = _commands(script) or [([], False)]
    prefix = list(itertools.takewhile(lambda word: word == "exec" or _ASSIGNMENT.match(word), last))
    program, *rest = last[len(prefix) :] or [""]
    if not _MPIRUN.fullmatch(PurePosixPath(program).name):
        raise ValueError(f"its launcher ends with `{program}`, and not with mpirun")
    # muster's scripts stop at the first failure, and this one only where it says so.
    line = MpirunLine(program, before=["set +e"], assignments=[word for word in prefix if word != "exec"])
    known = dict(variables)
    for words, is_needed in earlier:
        if words[0] == "set":
            line.before += ["set -e"] if re.search(r" -[a-z]*e| errexit", " ".join(words)) else []
        elif words[0] in _REPEATED or all(map(_ASSIGNMENT.match, words)):
            line.before.append(" ".join(words) + (" || exit" if is_needed else ""))
            for name, _, value in (each.partition("=") for each in words if _ASSIGNMENT.match(each)):
                known[name] = _value(value, known)
        elif words[0] not in _IDLE:
            raise ValueError(f"its launcher runs `{words[0]}` before mpirun")
    while rest and rest[0].startswith("-"):
        _take_option(line, rest, known)
    if not rest or ":" in rest:
        raise ValueError("its mpirun starts several programs" if rest else "its mpirun names no program")
    line.command = " ".join(rest)
    if computed := _computed_in(line.rank_script()):
        raise ValueError(f"its launcher works out a value with {computed}, which would differ between the ranks")
    return line


def _computed_in(script: str) -> str:
    """Returns the first piece of the script that gives another value each time, or nothing."""
    for piece in _QUOTED_OR_COMPUTED.findall(script):
        if piece.startswith('"'):
            piece = _computed_in(piece[1:-1].replace("'", ""))
        if piece.startswith(("$", "`")):
            return str(piece)
    return ""


def _commands(script: str) -> list[tuple[list[str], bool]]:
    """Returns the words of each command, with their quotes, and whether `&&` follows it.

    Raises ValueError for more than a list of commands.
    """
    commands: list[tuple[list[str], bool]] = []
    words: list[str] = []
    for token in [*_TOKEN.findall(script.replace("\\\n", " ")), ";"]:
        if token in (";", "&&", "\n"):
            commands += [(words, token == "&&")] if words else []
            words = []
        elif len(token) == 1 and token in "&|<>()'\"":
            raise ValueError(f"its launcher's script has a `{token}`, and is more than a list of commands")
        elif token != "2>&1" and not token.startswith("#"):
            words.append(token)
    return commands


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
            line.assignments.append(variable)
        else:
            line.forwarded.add(_value(variable, known))
    elif name in ("genv", "env"):
        line.assignments.append("=".join(values(1 if words and "=" in words[0] else 2)))
    elif name in ("mca", "gmca"):
        parameter, setting = values(2)
        line.assignments += [] if _OF_THE_LAUNCH.match(parameter) else [f"OMPI_MCA_{parameter}={setting}"]
    elif name in ("H", "host", "hosts"):
        slots: Counter[str] = Counter()
        for host, _, count in (each.partition(":") for each in _value(values(1)[0], known).split(",")):
            slots[host] += int(count) if count.isdecimal() else 1
        if len(set(slots.values())) > 1 or "$" in "".join(slots):
            raise ValueError(f"mpirun's `{written}` does not give each host the same, known number of ranks")
        line.hosts, line.per_node = len(slots), line.per_node or max(slots.values())
    elif name in ("wdir", "wd"):
        line.before.append(f"cd {values(1)[0]} || exit")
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
