"""Makes text from outside harmless to print, and lays text out."""

from __future__ import annotations

import re
from collections.abc import Sequence

from muster.core.console.masking import masked

_COLOUR = r"\x1b\[[0-9;]{0,40}m"
CONTROL_SEQUENCE = r"\x1b\[[0-?]*[ -/]*[@-~]"
_ESCAPES = CONTROL_SEQUENCE + r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[()][0-9A-B]"
# Controls, and invisible characters that could hide inside a workflow command or reorder a line.
_INVISIBLE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ufffe\uffff]"
_UNPRINTABLE = re.compile(f"{_ESCAPES}|{_INVISIBLE}")
_UNPRINTABLE_BUT_COLOUR = re.compile(f"(?!{_COLOUR})(?:{_ESCAPES}|{_INVISIBLE})")
_COLOURS = re.compile(_COLOUR)
_SURROGATES = re.compile(r"[\ud800-\udfff]")
_LINE_COMMAND = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
RESET = "\x1b[0m"


def printable(text: str, *, colours: bool = False) -> str:
    """Returns the text without secrets, escape sequences and control characters. It is also legal in XML."""
    hidden = masked(text)
    # A mask may have swallowed the code that ends a colour.
    colours = colours and hidden == text
    text = _SURROGATES.sub("\ufffd", hidden).replace("\r\n", "\n").replace("\r", "\n")
    plain = _UNPRINTABLE.sub("", text)
    if plain == text:
        return text
    # Highlighting can stand in the middle of a secret.
    hidden = masked(plain)
    return _UNPRINTABLE_BUT_COLOUR.sub("", text) if colours and hidden == plain else hidden


def defused(text: str) -> str:
    """Breaks up what GitHub's runner would obey: `::` at the start of a line and `##[` anywhere."""
    return _LINE_COMMAND.sub(r"\1: ", text).replace("##[", "## [")


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def clipped(text: str, limit: int) -> str:
    """Shortens a text to about `limit` characters. A traceback says most at its two ends, so the middle goes."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit // 3], text[len(text) - limit * 2 // 3 :]
    head, tail = head.rpartition("\n")[0] or head, tail.partition("\n")[2] or tail
    return f"{head}\n[... {len(text) - len(head) - len(tail):,} characters left out ...]\n{tail}"


def styled(text: str, style: str) -> str:
    """Colours a text. The colours are dropped again where it is printed without them."""
    return f"\x1b[{_STYLES[style]}m{text}{RESET}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], header: Sequence[str] = ()) -> str:
    """Lays rows out in aligned columns. A column that is empty in every row is left out."""
    lines = [header, *rows] if header else rows
    used = [index for index, column in enumerate(zip(*rows, strict=True)) if any(column)]
    widths = {index: max(_width(line[index]) for line in lines) for index in used}
    return "\n".join(
        "  ".join(line[index] + " " * (width - _width(line[index])) for index, width in widths.items()).rstrip()
        for line in lines
    )


def _width(text: str) -> int:
    return len(_COLOURS.sub("", text))
