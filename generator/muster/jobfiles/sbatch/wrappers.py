"""Tells whether a shell script submits other jobs, and whether it does anything else, by its commands' names."""

from __future__ import annotations

import re
from collections.abc import Iterator

_HERE_DOCUMENT = re.compile(
    r"""(?<!<)<<-?[ \t]*\\?["']?([^\s"'<>;|&()\d][^\s"'<>;|&()]*)["']?(.*\n)((?:.*\n)*?\t*\1$)""", re.M
)
_TEXT = re.compile(
    r"""\\\n|\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<!\S)#[^\n]*|\$\(\([^\n]*?\)\)|\$\{[^}\n]*\}|[<>]&""", re.DOTALL
)
_SUBSTITUTED = re.compile(r"(?:\$\(|`)\s*([\w/.-]+)")
_COMMAND = re.compile(
    r"(?:^|[;&|(`])[ \t]*(?:(?:if|then|elif|else|do|while|until|exec|eval|[!{]|\w+=[^\s;&|(`]*)[ \t]+)*([^\s;&|()`]+)",
    re.M,
)
# What a wrapper does around its submissions.
_CHORES = """
    . : [ [[ { } awk basename break case cat cd chmod continue cp cut date declare dirname do done echo else esac exit
    export false fi for function grep head local ls mkdir mktemp module popd printf pushd pwd read readlink realpath
    return rm sbatch scontrol sed seq set shift sleep source squeue tail tee test then touch tr true unset wc
"""


def submitting_line(text: str) -> int | None:
    """Returns the number of the first line that calls sbatch, if one does."""
    return next((line for name, line in _commands(text) if name == "sbatch"), None)


def mentioning_line(text: str) -> int | None:
    """Returns the number of the first line that names sbatch outside a comment, in a script of any language."""
    found = re.search(r"^[^#\n]*\bsbatch\b", text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else None


def only_submits(text: str) -> bool:
    """Tells whether the script calls sbatch, and runs no program that could be its own work."""
    names = {name for name, _ in _commands(text) if not re.match(r"\w+\+?=", name)}
    return "sbatch" in names and names <= set(_CHORES.split())


def _commands(text: str) -> Iterator[tuple[str, int]]:
    """Yields each command's name and line. A carriage return stands in for a line's end that ends no command."""
    text = _HERE_DOCUMENT.sub(lambda found: found[2] + "\n" * found[3].count("\n"), text)
    text = _TEXT.sub(_blank_out, text)
    for found in _COMMAND.finditer(text):
        position = found.start(1)
        yield found[1].rpartition("/")[2], text.count("\n", 0, position) + text.count("\r", 0, position) + 1


def _blank_out(found: re.Match[str]) -> str:
    """Returns a stand-in for quoted text or a comment, which keeps only the commands in it and its number of lines."""
    text = found[0]
    if text.startswith("#"):
        return ""
    inner = "".join(f"({name})" for name in _SUBSTITUTED.findall(text)) if text.startswith('"') else ""
    return ("" if text == "\\\n" else f"_{inner}") + "\r" * text.count("\n")
