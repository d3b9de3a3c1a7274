"""Says where each metric is read and what it has to hold to, and finds the mistakes in that."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any


@dataclass(frozen=True)
class Rule:
    """One entry of `expect.metrics`. Its paths are normalised."""

    log: str = ""
    file: str = ""
    key: str = ""
    min: float | None = None
    max: float | None = None
    baseline: str = ""
    within: str = ""

    def room_in_bounds(self, value: float) -> Fraction | None:
        """Returns how far a value is from the nearer of `min` and `max`. It is negative beyond them."""
        rooms = [] if self.min is None else [_exact(value) - _exact(self.min)]
        rooms += [] if self.max is None else [_exact(self.max) - _exact(value)]
        return min(rooms, default=None)

    def room_in_tolerance(self, value: float, baseline: float) -> Fraction:
        """Returns how much further from the baseline a value could be. It is negative beyond `within`."""
        allowed = abs(_exact(baseline) * Fraction(self.within.removesuffix("%"))) / 100
        rise = _exact(value) - _exact(baseline)
        return allowed - {"-": -rise, "+": rise}.get(self.within[0], abs(rise))

    def baseline_for(self, lowest: float, highest: float) -> float:
        """Returns the baseline that suits ranks with these values: the worst, or the middle if both sides count."""
        middle = float((_exact(lowest) + _exact(highest)) / 2)
        return {"-": lowest, "+": highest}.get(self.within[0], middle)


def _exact(number: float) -> Fraction:
    # As it was written, so that 1.05 is within 5% of 1.
    return Fraction(repr(number))


def rules_of(expect: Mapping[str, Any]) -> dict[str, Rule]:
    """Returns the rules by name, from an `expect` that has passed the schema."""
    rules = {name: Rule(**keys) for name, keys in expect.get("metrics", {}).items()}
    return {
        name: replace(rule, file=_normal(rule.file), baseline=_normal(rule.baseline)) for name, rule in rules.items()
    }


def baseline_files(expect: Mapping[str, Any]) -> dict[str, str]:
    """Returns {metric: its baselines file}, for the metrics that have one."""
    return {name: rule.baseline for name, rule in rules_of(expect).items() if rule.baseline}


def _normal(path: str) -> str:
    return path and posixpath.normpath(path.replace("\\", "/"))


def rule_mistakes(rule: Rule) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields what the schema cannot see, each with the key that it is about, if it is about one."""
    if bool(rule.log) == bool(rule.file):
        yield (), "needs exactly one of `log` and `file`, to say where the number is"
    elif rule.key and rule.log:
        yield ("key",), "goes with `file`; in a log, the pattern's group is the number"
    if rule.log and (mistake := _pattern_mistake(rule.log)):
        yield ("log",), mistake
    for key, path in (("file", rule.file), ("baseline", rule.baseline)):
        if path.startswith(("/", "~/", "$")) or ".." in path.split("/"):
            start = "the repository's root" + (" or MUSTER_OUTPUT" if key == "file" else "")
            yield (key,), f"give the path relative to {start}, without `..`"
        elif "*" in path or "\0" in path or path == ".":
            yield (key,), "name one file, not a pattern or a folder"
    yield from _limit_mistakes(rule)


def _limit_mistakes(rule: Rule) -> Iterator[tuple[tuple[str, ...], str]]:
    if rule.baseline and not rule.baseline.endswith(".json"):
        yield ("baseline",), "names the JSON file that `muster record` writes, as in ci/baselines.json"
    elif rule.baseline and rule.baseline == rule.file:
        yield ("baseline",), "is the file that the job writes; name another, as in ci/baselines.json"
    if rule.baseline and not rule.within:
        yield (), "needs `within` beside `baseline`: -5% limits a fall, +5% a rise, and 5% both"
    elif rule.within and not rule.baseline:
        yield ("within",), "needs `baseline`, the file with the number to compare with, as in ci/baselines.json"
    elif rule.min is None and rule.max is None and not rule.baseline:
        yield (), "any number would pass; add `min`, `max`, or `baseline` with `within`"
    if rule.min is not None and rule.max is not None and rule.min > rule.max:
        yield ("min",), "must not be above `max`"


def _pattern_mistake(pattern: str) -> str | None:
    try:
        groups = re.compile(pattern).groups
    except (re.error, OverflowError, RecursionError) as error:
        return f"not a regular expression ({error}); put a backslash before a character that stands for itself"
    if groups == 0:
        return r"has no group; put the number in parentheses, as in 'loss (\S+)'"
    if groups > 1:
        return rf"has {groups} groups, and only the number may be one; write the others as (?:...), or as \( and \)"
    return None
