"""Text files as editors and shells save them."""

from __future__ import annotations

import codecs
from pathlib import Path

from muster.errors import BadInput, Place, Problem

MAX_FILE_BYTES = 1 << 20

# UTF-32's marks come first, because UTF-16's little-endian mark is a prefix of one of them.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(root: Path, file: str, limit: int = MAX_FILE_BYTES) -> str:
    """The file's text with LF line ends and no byte-order mark."""
    try:
        with (root / file).open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise BadInput(Problem(f"cannot be read: {error.strerror}", Place(file))) from error
    if len(data) > limit:
        raise BadInput(Problem(f"is larger than {limit >> 20} MiB, the most that muster reads", Place(file)))
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        place = Place(file, data.count(b"\n", 0, error.start) + 1)
        raise BadInput(
            Problem(f"byte 0x{data[error.start]:02X} is not UTF-8; save the file as UTF-8", place)
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"
