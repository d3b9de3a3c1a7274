"""Searching by windows finds what `re` finds in the whole text. Tiny windows make matches cross them."""

import random
import re

import pytest

from muster.core.console.text import CONTROL_SEQUENCE
from muster.verdict import large_texts

WORDS = [b"a", b"b", b"ab", b"12", b" ", b" ", b"\r", b"\r\n", b"\x1b[1;3m", b"\x1b", b"\xff", b"\xe2\x9c"]
WORDS += ["ö".encode(), "✓".encode()]
RARE = [b"start", b"end", b"END"]
PATTERNS = [
    *("start", "^end", "end$", r"\Aa", r"b\Z", r"\bend\b", "(?<=a)end", "end(?!a)", "start|end", r"end\s+\d+", "^$"),
    *("(?i)endb", "(?x) start a # comment", r"(a|b)end.*\1", "start[^E]*END", r"start(.|\n)*end", r"\d+start", ""),
    *("start.*end", "start.+end", "(?s)start.*end.*?END", r"start[\s\S]+end\w+", "^a.*end$", r"\d+.*2end", ".*end"),
    *("start.*", "start.*a|END", r"start\.*end", "(?i)start.*end.*end", r"start.*end[\s\S]*END", r"end\S.*\nstart"),
    *("[öä]end", "^✓", "ö$", r"\bö\w", "end.✓", "(?s)startö.*end.✓", "✓.*end.*ö", r"ö\s*end", "(?i)ÖEND", "✓[^E]*END"),
]


def texts():
    chance = random.Random(1)
    for number in range(150):
        words = [*WORDS * 3, *RARE, *[b"\n"] * (number % 3 * 4)]
        yield b"".join(chance.choices(words, k=chance.randrange(200)))


@pytest.fixture(autouse=True)
def tiny_windows(monkeypatch):
    monkeypatch.setattr(large_texts, "WINDOW_BYTES", 48)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_search_finds_the_first_match(pattern):
    for data in texts():
        at = large_texts.Text(data).search(pattern)
        if pattern.isascii():
            found = re.search(pattern.encode(), data, re.MULTILINE)
        else:
            found = re.search(pattern, data.decode(errors="replace"), re.MULTILINE)
            at = at and len(data[:at].decode(errors="replace"))
        assert at == (found and found.start()), data


@pytest.mark.parametrize("filler", [".", " ", "\n"])
@pytest.mark.parametrize("pattern", [r"^✓[.\s]+$", r"✓\.+\Z", r"✓\.+F", r"✓\s+F", r"✓ +(?![ F])", r"✓\S*\b", "✓\n+F"])
def test_the_edge_of_a_window_is_not_the_end_of_the_text(pattern, filler):
    text = "start\n✓" + filler * 300 + "F"
    assert (large_texts.Text(text.encode()).search(pattern) is None) == (re.search(pattern, text, re.M) is None)


@pytest.mark.parametrize("pattern", [r"\xc9CHEC", r"\xc3\x89CHEC", r"\u00c9C", r"[\u00c0-\u00ff]", r"(?u)^\wCHEC"])
def test_an_escape_finds_its_character(pattern):
    large_texts.check_pattern(pattern)
    assert large_texts.Text("ok\nÉCHEC".encode()).search(pattern) == 3
    assert large_texts.Text(b"ok\n-CHEC").search(pattern) is None


def test_a_mapped_file_is_found_in_and_shown_as_if_it_were_read_whole(tmp_path):
    for data in texts():
        (tmp_path / "log").write_bytes(data)
        with large_texts.opened(tmp_path / "log") as text:
            assert [text.find(each) for each in (*RARE, b"")] == [data.find(each) for each in (*RARE, b"")]
            assert b"".join(text.as_shown()) == re.sub(rb"\r+\n?", b"\n", re.sub(CONTROL_SEQUENCE.encode(), b"", data))
