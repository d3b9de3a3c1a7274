"""Hides secret values in text, in streams that are cut anywhere, and in files."""

from __future__ import annotations

import base64
import functools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

MASK = b"***"
_BREAKS = b"\r\n"
# Shorter parts and encodings of a secret, such as the "}" of a JSON key file, would match all over a log.
_MIN_DERIVED = 8
# The most line-break bytes in a row that may stand inside a secret.
_MAX_GAP = 8
# A live stream's finished line is not held back just because it ends in this few of a secret's first characters.
_HARMLESS_PREFIX = 3

# Without their line breaks: a secret is found however it was wrapped.
_needles: frozenset[bytes] = frozenset()


def mask(values: Iterable[str]) -> None:
    """From now on these values are hidden in all that is printed or copied."""
    global _needles
    forms = {form.translate(None, _BREAKS) for value in values if value.strip() for form in _forms(value)}
    _needles |= forms


def _forms(value: str) -> Iterator[bytes]:
    whole = _encode(value.strip())
    yield whole
    derived = [line.strip() for line in whole.splitlines()]
    derived += [_encode(each) for each in (json.dumps(value.strip())[1:-1], repr(value.strip())[1:-1])]
    derived.append(quote(whole, safe="").encode())
    for shift in range(3):
        # In base64 the characters at either end also depend on the neighbours, as in "user:SECRET".
        encoded = base64.b64encode(bytes(shift) + whole)
        derived.append(encoded[(shift * 4 + 2) // 3 : (shift + len(whole)) * 4 // 3])
    yield from (each for each in derived if len(each) >= _MIN_DERIVED)


def _encode(text: str) -> bytes:
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "replace")


def masked(text: str) -> str:
    if not _needles:
        return text
    return Masker().finish(_encode(text)).decode("utf-8", "surrogateescape")


def copy_masked(source: Path, target: Path) -> None:
    """Copies a file byte for byte, but for secrets. The two paths may be the same."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.masking")
    masker = Masker()
    with source.open("rb") as reader, draft.open("wb") as writer:
        while block := reader.read(1 << 20):
            writer.write(masker.feed(block))
        writer.write(masker.finish())
    draft.replace(target)


class Masker:
    """Masks one stream. It holds back only bytes that may be the start of a secret."""

    def __init__(self, *, live: bool = False) -> None:
        self._live = live
        self._tail = b""
        self._given = 0  # how much of the tail has been given out already

    def feed(self, data: bytes) -> bytes:
        if not _needles:
            return data
        buffer = self._tail + data
        start, length = _unfinished_secret(buffer)
        harmless = self._live and length <= _HARMLESS_PREFIX and buffer.endswith((b"\n", b"\r"))
        output, end = self._give(buffer, len(buffer) if harmless else start)
        self._tail, self._given = buffer[start:], end - start
        return output

    def finish(self, data: bytes = b"") -> bytes:
        buffer = self._tail + data
        output, _ = self._give(buffer, len(buffer))
        self._tail, self._given = b"", 0
        return output

    def _give(self, buffer: bytes, end: int) -> tuple[bytes, int]:
        parts: list[bytes] = []
        position = self._given
        for first, last in _spans(buffer):
            if first >= max(end, position):
                break
            if last > position:
                if first >= position or not parts:
                    parts += [buffer[position:first], MASK]
                position = last
        return b"".join([*parts, buffer[position:end]]), max(position, end)


def _spans(buffer: bytes) -> list[tuple[int, int]]:
    # A plain search is many times faster than a pattern, and nearly always finds nothing.
    flat = buffer.replace(b"\n", b"").replace(b"\r", b"")
    return sorted(found.span() for each in _needles if each in flat for found in _pattern(each).finditer(buffer))


@functools.cache
def _pattern(needle: bytes) -> re.Pattern[bytes]:
    gap = b"[\r\n]{0,%d}" % _MAX_GAP
    return re.compile(gap.join(re.escape(bytes([byte])) for byte in needle))


def _unfinished_secret(buffer: bytes) -> tuple[int, int]:
    """Where the longest beginning of a secret at the buffer's end starts, and its length without line breaks."""
    flat = buffer[-max(map(len, _needles)) * (_MAX_GAP + 1) :].translate(None, _BREAKS)
    length = 0
    for needle in _needles:
        at = flat.find(needle[0], max(0, len(flat) - len(needle) + 1))
        while at >= 0 and not needle.startswith(flat[at:]):
            at = flat.find(needle[0], at + 1)
        if at >= 0:
            length = max(length, len(flat) - at)
    start, left = len(buffer), length
    while left:
        start -= 1
        left -= buffer[start] not in _BREAKS
    return start, length
