"""Whether the versions on a node are those that the matrix names."""

from __future__ import annotations

import re
from collections.abc import Mapping

_ALIASES = {"pytorch": "torch", "py": "python", "tf": "tensorflow"}


def package_of(axis: str) -> str:
    name = re.sub(r"[-_]version$", "", axis.lower())
    return _ALIASES.get(name, name)


def mismatches(wanted: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [
        f"{axis} is {found[axis]}, but the matrix says {value}"
        for axis, value in wanted.items()
        if axis in found and not _agrees(value, found[axis])
    ]


def _agrees(wanted: str, found: str) -> bool:
    """2.8 agrees with 2.8.1+cpu, and not with 2.80. A word such as `nightly` names no version."""
    named = re.fullmatch(r"(?:v|==)?(\d+(?:\.\d+)*)(?:\.[x*])?((?:\.?(?:a|b|rc|dev|post)\d+)?)(\+.+)?t?", wanted)
    if not named:
        return True
    release, stage, build = named.groups()
    digits = re.match(r"\d+(?:\.\d+)*", found)
    parts = [int(part) for part in release.split(".")]
    have = [int(part) for part in digits.group().split(".")] if digits else []
    return (have + [0] * len(parts))[: len(parts)] == parts and stage in found and found.endswith(build or "")
