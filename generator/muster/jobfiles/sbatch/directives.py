"""Finds a script's #SBATCH lines and splits them into options, by the rules of sbatch and of its getopt."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from muster.core.errors import BadInput, Place, Problem
from muster.core.suggest import NO_BREAK_SPACE, ODD_SPACE, listed
from muster.jobfiles.sbatch.options import ALIASES, KNOWN, LONG_NAMES, NEEDS_VALUE, TAKES_NO_VALUE, Option, completions

_BLANKS = " \t\r\f\v"
_DIRECTIVE = re.compile("#SBATCH|#SLURM")
_NEXT_COMPONENT = re.compile(r"(hetjob|packjob)(\s|$)", re.IGNORECASE | re.ASCII)
_PIECE = re.compile(r"""\\(?P<escaped>.?)|(?P<quote>["'])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)|(?P<plain>.)""")
_HETEROGENEOUS = (
    "a heterogeneous job has parts of different shapes, and muster gives a job nodes of one type. "
    "Ask for all nodes in one part, and divide them with srun"
)


class Word(NamedTuple):
    text: str
    line: int


def refusal(file: str, line: int, message: str) -> BadInput:
    return BadInput(Problem(message, Place(file, line)))


def header_length(lines: Sequence[str]) -> int:
    """Returns how many lines come before the first command, where sbatch stops reading."""
    return next((index for index, line in enumerate(lines) if line.lstrip(_BLANKS)[:1] not in ("", "#")), len(lines))


def read_directives(file: str, header: Sequence[str]) -> list[Option]:
    """Returns the options in order. Raises BadInput where sbatch cannot make them out, or for a heterogeneous job."""
    # sbatch joins all lines into one command line, so that a value can even stand on the next one.
    words: deque[Word] = deque()
    for number, line in enumerate(header, 1):
        if found := _DIRECTIVE.match(line):
            rest = line[found.end() :].lstrip(_BLANKS)
            if _NEXT_COMPONENT.match(rest):
                raise refusal(file, number, _HETEROGENEOUS)
            words += split_words(file, number, rest)
    options: list[Option] = []
    while words:
        word = words.popleft()
        if word.text == "--" and not words:
            break
        if re.match(r"--[\w-]+(=|$)", word.text, re.ASCII) and word.text[2] != "-":
            options.append(_long_option(file, word, words))
        elif re.match("-[^-]", word.text):
            options += _short_options(file, word, words)
        else:
            raise refusal(file, word.line, _explain_stray(word, options))
    return options


def split_words(file: str, number: int, text: str) -> Iterator[Word]:
    """Splits a directive. Unlike in a shell, a backslash works in both kinds of quotes, and `#` also inside a word."""
    while (text := text.lstrip(_BLANKS)) and not _NEXT_COMPONENT.match(text):
        if text.startswith(":"):
            raise refusal(file, number, "sbatch takes no word that starts with `:`. Remove the colon")
        word, end = "", len(text)
        for piece in _PIECE.finditer(text):
            if (plain := piece["plain"]) and plain in "\"'":
                raise refusal(file, number, f"this line's {plain} is never closed. Close it, or write \\{plain}")
            if plain and plain in f"{_BLANKS}#":
                end = piece.start()
                break
            word += plain or piece["escaped"] or re.sub(r"\\(.)", r"\1", piece["quoted"] or "")
        if not word:  # A comment ends the line, and so do empty quotes.
            return
        yield Word(word, number)
        text = text[end:]


def take_value(file: str, word: Word, rest: deque[Word]) -> str:
    """Removes and returns the next word, as the value of the option in `word`."""
    if not rest:
        raise refusal(file, word.line, f"`{word.text}` needs a value. Give it one, or remove it")
    return rest.popleft().text


def _long_option(file: str, word: Word, rest: deque[Word]) -> Option:
    start, equals, attached = word.text[2:].partition("=")
    name, *others = completions(start) or [start]
    if others:
        choices = listed(f"--{each}" for each in (name, *others))
        raise refusal(file, word.line, f"`--{start}` could be any of {choices}. Write it out")
    if equals and name in TAKES_NO_VALUE:
        raise refusal(file, word.line, f"`--{name}` takes no value. Remove `={attached}`")
    value = attached if equals else None
    # Whether the option of a site's plugin takes a value shows only in what follows it.
    is_followed = rest and rest[0].line == word.line and not rest[0].text.startswith("-")
    if not equals and (name in NEEDS_VALUE or (name not in KNOWN and is_followed)):
        value = take_value(file, word, rest)
    return Option(ALIASES.get(name, name), value, word.line)


def _short_options(file: str, word: Word, rest: deque[Word]) -> Iterator[Option]:
    for end, letter in enumerate(word.text[1:], 2):
        if not (name := LONG_NAMES.get(letter)):
            message = f"sbatch has no option `-{letter}`. Remove it, or write two dashes before a long name"
            raise refusal(file, word.line, message)
        if name in TAKES_NO_VALUE:
            yield Option(name, None, word.line)
            continue
        value = word.text[end:] or (take_value(file, word, rest) if name in NEEDS_VALUE else None)
        yield Option(name, value, word.line)
        return


def _explain_stray(word: Word, before: Sequence[Option]) -> str:
    if ODD_SPACE.search(word.text):
        return f"this line {NO_BREAK_SPACE}"
    if re.match("-?[\u2010-\u2015\u2212]", word.text):
        fix = "It starts with a typographic dash: type `-` or `--` in its place"
    elif before and before[-1].line == word.line and before[-1].value is None and before[-1].name not in TAKES_NO_VALUE:
        fix = f"If it is a value, write `--{before[-1].name}={word.text}`"
    else:
        fix = "Fill in any placeholder, put quotes around a value with spaces, and put `#` before a comment"
    return f"sbatch would refuse `{word.text}`, which is no option. {fix}"
