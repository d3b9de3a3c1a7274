"""Reads a metric from a log: the last match of its pattern, if that is a whole number and no part of one."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from muster.core.console.masking import masked
from muster.core.console.text import CONTROL_SEQUENCE
from muster.verdict.metrics.numbers import NoNumber, finite, quoted

BLOCK_BYTES = 1 << 20
# A line that is longer than a block is read in pieces, which share this much.
_OVERLAP = 4096

_ESCAPES = re.compile(CONTROL_SEQUENCE)
# A progress bar redraws its line after a return or, as Keras's does, after backspaces.
_BREAKS = bytes.maketrans(b"\r\b", b"\n\n")

_PLAIN = re.compile(
    r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII
)
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}(?:,[0-9]{3})+(?:\.[0-9]+)?")
_COMMA_IN_A_CLASS = re.compile(r"(?<!\\)\[(?!\^)[^\]]*,[^\]]*\]")
_ANY_NUMBER = r"\s{0,20}[-+]?(?:\.?[0-9][0-9.,]{0,40}(?:[eE][-+]?[0-9]+)?|\b(?i:nan|inf|infinity|none|null)\b)"


def last_number(log: Path, pattern: str) -> float | None:
    """Returns the number in the log's last match, or None if nothing matches. Raises NoNumber."""
    written, widened = re.compile(pattern), _widened(pattern)
    for line in _lines_from_the_end(log):
        if not widened.search(line):
            continue
        *_, last = widened.finditer(line)
        *_, found = None, *written.finditer(line)
        if found is None or (found.end() <= last.start(1) and found.span() != last.span()):
            raise NoNumber(
                f"was last printed as {_word(last)}, which /{pattern}/ does not match; "
                r"let the group take any number, as (\S+) does, or make the rest of the pattern more exact"
            )
        return _number(found)
    return None


@cache
def _widened(pattern: str) -> re.Pattern[str]:
    r"""Returns the pattern with a group that also takes any number.

    `loss ([\d.]+)` would pass over `loss nan`, and so find an earlier step's loss.
    """
    for opening in re.finditer(r"\((?:\?P<\w+>)?", pattern):
        before, after = pattern[: opening.start()], pattern[opening.end() :]
        with contextlib.suppress(re.error):
            if re.compile(f"{before}(?:{after}").groups == 0:
                return re.compile(f"{before}({_ANY_NUMBER}|{after}")
    return re.compile(pattern)


def _lines_from_the_end(log: Path) -> Iterator[str]:
    """Yields the lines without their colours, last first. It holds about two blocks in memory."""
    with log.open("rb") as file:
        position, rest = file.seek(0, os.SEEK_END), b""
        while position:
            size = min(position, BLOCK_BYTES)
            position = file.seek(position - size)
            block = file.read(size).translate(_BREAKS) + rest
            if position:
                rest, _, block = block.partition(b"\n")
            if position and len(rest) > BLOCK_BYTES:
                # At a space, so that the piece does not begin in a number.
                cut = rest.find(b" ", 0, _OVERLAP) + 1
                block, rest = rest[cut:] + b"\n" + block, rest[: cut + _OVERLAP]
            yield from filter(None, reversed(_ESCAPES.sub("", block.decode(errors="replace")).split("\n")))


def _number(found: re.Match[str]) -> float:
    text = (found[1] or "").strip()
    if not (_PLAIN.fullmatch(text) or _THOUSANDS.fullmatch(text)):
        raise NoNumber(
            f"is {_shown(text, found)}, which is not a number; "
            "leave brackets, units and punctuation outside the pattern's group"
        )
    if _is_part_of_more(found, text):
        raise NoNumber(
            f"is printed as {_word(found)}, of which the pattern's group takes only {_shown(text, found)}; "
            r"let it take the whole number, as (\S+) does"
        )
    if text.count(",") == 1 and "." not in text and not _COMMA_IN_A_CLASS.search(found.re.pattern):
        raise NoNumber(
            f"is {_shown(text, found)}, whose comma could be a decimal one; "
            r"if it separates thousands, say so with the group ([\d,.]+)"
        )
    return finite(float(text.replace(",", "")), text)


def _is_part_of_more(found: re.Match[str], text: str) -> bool:
    """Says whether the number goes on outside the group, as 1.5 does in -1.5, in 1.5e-3 and in 1.5k."""
    start = found.start(1) + found[1].index(text)
    end = start + len(text)
    before, after = found.string[max(0, start - 3) : start], found.string[end : end + 3]
    if re.search(r"(?:\d|(?<![A-Za-z.])\.|\d[eE][-+]?)$", before) or re.match(r"\.?\d|[eE][-+]?\d", after):
        return True
    # What the pattern spells out beside its group is meant as a separator or a unit, as in a row of CSV.
    if before.endswith(("-", "\N{MINUS SIGN}")) and "-(" not in found.re.pattern:
        return True
    if re.search(r"\d[,_]$", before) and not re.search(r"[,_]\(", found.re.pattern):
        return True
    goes_on = r"[kKMB]\b" if "." in text else r"[kKMB]\b|[,_]\d"
    return bool(re.match(goes_on, after)) and not re.search(rf"\)\[?{after[0]}", found.re.pattern)


def _word(found: re.Match[str]) -> str:
    """Quotes the group with what touches it on either side."""
    line, (start, end) = found.string, found.span(1) if found[1] else found.span()
    before = re.split(r"\s", line[max(0, start - 20) : start])[-1] if not line[start:end][:1].isspace() else ""
    return _shown((before + line[start:end] + re.split(r"\s", line[end : end + 20])[0]).strip(), found)


def _shown(text: str, found: re.Match[str]) -> str:
    # A piece of a secret is recognised only in its line.
    return quoted(text if text in masked(found.string) else "***")
