"""Durations as people write them: 90s, 30m, 1h30m."""

from __future__ import annotations

import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?([dhms]) ?"


def parse_duration(text: str) -> float:
    if not re.fullmatch(f"(?:{_PART})+", text.strip()):
        raise ValueError(f"{text!r} is not a duration; give it a unit, as in 90s, 30m or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))
