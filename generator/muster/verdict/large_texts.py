"""Searches a file of any size as one text, with only a window of it in memory.

The file is mapped, so a match may begin in one window and end anywhere. The pages are given back after each window.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import mmap
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from muster.core.console.text import CONTROL_SEQUENCE

WINDOW_BYTES = 2 << 20

_ESCAPES = re.compile(CONTROL_SEQUENCE.encode())
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*)?\Z")
_MAX_ESCAPE_BYTES = 4096

_FLAGS = re.compile(r"(?:\(\?[aiLmsux]+\))*")
# What always takes the same number of characters, and no line break unless the flag `s` says so.
_ATOM = r"(?:[^\\\n()\[\]{}|?*+]|\\[dwSb]|\\[^\w\n])"
_BEFORE_A_GAP = re.compile(rf"({_ATOM}*?)\+?(\.|\[\\s\\S\])([*+])\??")
# What may repeat over the whole text, whatever its lines are like.
_FAR_REACHING = re.compile(r"(?:\)|\\[DW]|\[[^\]]*(?:\^|\\[nsDW])[^\]]*\])[*+{]")
_REPEAT = re.compile(r"(?<!\\)[*+{]")
# What only a pattern of characters can have, and an escape that may mean a byte or a character.
_OF_CHARACTERS = re.compile(r"[^\0-\x7f]|(?<!\\)(?:\\\\)*\\[uUN]|\(\?[imsx]*u")
_HIGH_ESCAPE = re.compile(r"\\x[89a-fA-F]|\\[23][0-7][0-7]")
_AS_CHARACTERS = "(?#é)"
_REPEATED_DOT = re.compile(r"(?<!\\)\.[*+{]")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Text]:
    with path.open("rb") as file:
        if path.stat().st_size <= WINDOW_BYTES:
            yield Text(file.read())
        else:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
                yield Text(mapped)


class Text:
    """A file's bytes. A pattern that is all ASCII is matched against them, and any other against their characters."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data

    def find(self, wanted: bytes, start: int = 0, end: int | None = None) -> int:
        """Returns where these bytes first begin between `start` and `end`, or -1."""
        for first, last in self._windows(start, end):
            if (at := self.data.find(wanted, first, last + len(wanted) - 1)) >= 0:
                return at
        return -1 if wanted else start

    def search(self, pattern: str, start: int = 0) -> int | None:
        """Returns where the first match from `start` on begins. `^` and `$` match at each line."""
        found = self._search(pattern, start)
        if found is None and _is_of_bytes(pattern) and _HIGH_ESCAPE.search(pattern):
            flags, rest = _flags_and_rest(pattern)
            return self._search(flags.replace("L", "a") + _AS_CHARACTERS + rest, start)
        return found

    def _search(self, pattern: str, start: int) -> int | None:
        chain = _Chain.of(pattern) if len(self.data) > WINDOW_BYTES else None
        if chain and (chain.crosses_lines or self._has_huge_line):
            return self._follow(chain, start)
        span = self._span(pattern, start)
        return span[0] if span else None

    def as_shown(self) -> Iterator[bytes]:
        """Yields the text without its colours, and with a line break for each run of carriage returns."""
        escape = returns = b""
        for first, last in self._windows():
            block = escape + self.data[first:last]
            # What the next window may go on with is held back.
            unfinished = _UNFINISHED_ESCAPE.search(block, max(len(block) - _MAX_ESCAPE_BYTES, 0))
            escape = unfinished[0] if unfinished and last < len(self.data) else b""
            block = returns + _ESCAPES.sub(b"", block[: len(block) - len(escape)])
            returns = b"\r" if block.endswith(b"\r") else b""
            block = block.rstrip(b"\r")
            while b"\r\r" in block:
                block = block.replace(b"\r\r", b"\r")
            yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield b"\n" if returns else b""

    def _windows(self, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
        end = len(self.data) if end is None else end
        for first in range(start, end, WINDOW_BYTES):
            try:
                yield first, min(first + WINDOW_BYTES, end)
            finally:
                if isinstance(self.data, mmap.mmap) and not self.data.closed:
                    self.data.madvise(mmap.MADV_DONTNEED)

    @functools.cached_property
    def _has_huge_line(self) -> bool:
        return any(end - at == WINDOW_BYTES and self.data.find(b"\n", at, end) < 0 for at, end in self._windows())

    def _has_run_of(self, size: int) -> bool:
        """Says whether a line, or a stretch of white space, may have twice this many bytes."""
        for first, last in self._windows():
            for at in range(first, last, size := max(size, 1)):
                block = self.data[at : at + size]
                if len(block) == size and (b"\n" not in block or block.isspace()):
                    return True
        return False

    def _follow(self, chain: _Chain, start: int) -> int | None:
        """Finds a chain's links one after the other. The regular expression would read all that lies between them."""
        while span := self._span(chain.links[0], start):
            begin, end = span
            for link in chain.links[1:]:
                if not (span := self._span(link, end)):
                    return None
                if not chain.crosses_lines and self.find(b"\n", end, span[0]) >= 0:
                    start = self._start_of_line(end, span[0])
                    break
                end = span[1]
            else:
                return begin
        return None

    def _start_of_line(self, earliest: int, position: int) -> int:
        return max(self.data.rfind(b"\n", first, last) for first, last in self._windows(earliest, position)) + 1

    def _span(self, pattern: str, start: int) -> tuple[int, int] | None:
        # As bytes, a class such as [äö] would match parts of characters.
        return (
            self._span_in_bytes(pattern, start) if _is_of_bytes(pattern) else self._span_in_characters(pattern, start)
        )

    def _span_in_bytes(self, pattern: str, start: int) -> tuple[int, int] | None:
        whole, data = _compiled(pattern), self.data
        for first, last in self._windows(start):
            if last < len(data):
                # A window's end may only look like the end of a match, or keep one from being seen.
                near = whole.search(data, first, last)
                is_match = near and whole.match(data, near.start())
                if not (is_match or _within_a_window(pattern, WINDOW_BYTES).match(data, first)):
                    continue
            start = first
            break
        found = whole.search(data, start)
        return found.span() if found else None

    def _span_in_characters(self, pattern: str, start: int) -> tuple[int, int] | None:
        """Decodes each window with half a window on either side, or all of the text if a match could be longer."""
        whole, size = re.compile(pattern, re.MULTILINE), len(self.data)
        reaches_far = _FAR_REACHING.search(pattern) or (_REPEATED_DOT.search(pattern) and whole.flags & re.DOTALL)
        repeats = len(_REPEAT.findall(pattern))
        # Each repeat then takes less than its share of the margin.
        at_once = (
            size <= WINDOW_BYTES or reaches_far or (repeats and self._has_run_of(WINDOW_BYTES // 4 // (repeats + 1)))
        )
        for first, last in [(start, size)] if at_once or start == size else self._windows(start):
            margin = WINDOW_BYTES // 2
            cuts = [self._between_characters(each) for each in (first - margin, first, last, last + margin)]
            before, own, after = (self._decoded(*cuts[index : index + 2]) for index in range(3))
            found = whole.search(before + own + after, len(before))
            if found and (found.start() < len(before) + len(own) or last == size):
                begin, end = (self._position(cuts[1], each - len(before)) for each in found.span())
                return begin, end
        return None

    def _decoded(self, start: int, end: int) -> str:
        return self.data[start:end].decode("utf-8", "replace")

    def _between_characters(self, position: int) -> int:
        """Returns the first place from here on where decoding could begin."""
        position = min(max(position, 0), len(self.data))
        following = self.data[position : position + 3] if position else b""
        return position + len(following) - len(following.lstrip(bytes(range(0x80, 0xC0))))

    def _position(self, start: int, characters: int) -> int:
        """Returns where the text is after this many characters from `start`."""
        while characters > 0:
            # A character has at least one byte, and at most four.
            block = self.data[start : start + min(characters, WINDOW_BYTES)]
            text, used = codecs.utf_8_decode(block, "replace", False)
            if not text:
                used = self._width(start)
            start, characters = start + used, characters - max(len(text), 1)
        return start

    def _width(self, position: int) -> int:
        try:
            return len(self.data[position : position + 4].decode()[0].encode())
        except UnicodeDecodeError as error:
            return len(error.object[: error.start].decode()[0].encode()) if error.start else error.end


@dataclass(frozen=True)
class _Chain:
    """A pattern such as `start.*end`, whose `links` may stand any distance apart."""

    links: list[str]
    crosses_lines: bool

    @classmethod
    def of(cls, pattern: str) -> _Chain | None:
        flags, rest = _flags_and_rest(pattern)
        links, gaps = [], set()
        while found := _BEFORE_A_GAP.match(rest):
            links.append(found[1] + (found[2] if found[3] == "+" else ""))
            gaps.add(found[2] != "." or "s" in flags)
            rest = rest[found.end() :]
        if len(gaps) != 1 or "x" in flags or "|" in rest or rest.startswith("+"):
            return None
        # Each link has to be read as the whole pattern is: as bytes, or as characters.
        tag = "" if _is_of_bytes(pattern) else _AS_CHARACTERS
        return cls([flags + link + tag for link in [*links, rest]], gaps.pop())


def check_pattern(pattern: str) -> None:
    """Raises re.error if it is no regular expression."""
    re.compile(pattern.encode() if _is_of_bytes(pattern) else pattern)


def _is_of_bytes(pattern: str) -> bool:
    return not _OF_CHARACTERS.search(pattern)


def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


def _flags_and_rest(pattern: str) -> tuple[str, str]:
    flags = _FLAGS.match(pattern)
    assert flags
    return flags[0], pattern[flags.end() :]


def _within_a_window(pattern: str, size: int) -> re.Pattern[bytes]:
    """Returns an expression that matches if a match of the pattern begins within the next `size` bytes."""
    flags, rest = _flags_and_rest(pattern)
    end_of_comment = "\n" if "x" in flags else ""
    try:
        return _compiled(f"{flags}(?s:.{{0,{size - 1}}})(?:{rest}{end_of_comment})")
    except re.error:
        return _compiled("")  # as for flags behind a comment; the pattern itself then decides
