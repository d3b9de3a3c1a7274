"""Divides tests into shares of about equal time. The ranks use it for `pytest`, and the runner for `pytest-each`.

Every shard works the shares out for itself, so they depend on nothing but the set of tests and their durations: not on
the tests' order, and not on how a Python rounds a sum. Times are whole microseconds.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MICROSECONDS = 1_000_000
# What a test costs beyond its recorded time.
_BETWEEN_TESTS = 2_000
# Shares are even enough when they differ by less than this part of their mean.
_TOLERANCE = 0.02
# How many of a share's bundles are tried in an exchange.
_CANDIDATES = 24


class _Bundle(NamedTuple):
    """Tests of one file that stay together."""

    time: int
    tests: tuple[str, ...]


def estimate(tests: Iterable[str], seconds: Mapping[str, float]) -> dict[str, int]:
    """Returns each test's time. One without a duration gets the mean of its function, else of its file, else of all."""
    families = {test: (test.partition("[")[0], test.partition("::")[0], "") for test in tests}
    known = {test: round(seconds[test] * MICROSECONDS) for test in families if test in seconds}
    samples = defaultdict(list)
    for test, time in known.items():
        for family in set(families[test]):
            samples[family].append(time)
    means = {family: sum(times) // len(times) for family, times in samples.items()}
    guesses = {test: next((means[e] for e in each if e in means), MICROSECONDS) for test, each in families.items()}
    return {test: known.get(test, guess) + _BETWEEN_TESTS for test, guess in guesses.items()}


def divide(times: Mapping[str, int], count: int) -> list[set[str]]:
    """Returns `count` shares that have each test once.

    Each part of a file pays for the file's fixtures again, so files are cut only as far as the balance needs it.
    """
    files = defaultdict(list)
    for test in sorted(times):
        files[test.partition("::")[0]].append(test)
    bundles = [_bundle(tests, times) for tests in files.values()]
    tolerance = int(sum(times.values()) / count * _TOLERANCE)
    best: list[list[_Bundle]] = []
    for turn in itertools.count():
        bundles.sort(reverse=True)
        shares = _deal(bundles, count)
        # The longest share ends with this bundle, and cutting a smaller one would not change that.
        last = min((each.time for each in _longest_divisible(shares)), default=0)
        _exchange(shares, tolerance)
        if not best or _unevenness(shares) < _unevenness(best):
            best = shares
        divisible = [each for each in bundles if each.tests[1:] and each.time >= last]
        if _unevenness(best)[1] <= tolerance or not divisible:
            break
        for bundle in divisible[: 1 + turn * count // 16]:
            bundles.remove(bundle)
            bundles += _halves(bundle, times)
    return [{test for bundle in share for test in bundle.tests} for share in best]


def _bundle(tests: Sequence[str], times: Mapping[str, int]) -> _Bundle:
    return _Bundle(sum(times[test] for test in tests), tuple(tests))


def _time(share: Iterable[_Bundle]) -> int:
    return sum(bundle.time for bundle in share)


def _longest_divisible(shares: Sequence[list[_Bundle]]) -> list[_Bundle]:
    """Returns the longest share that has several tests. Nothing can shorten one that is a single test."""
    return max((share for share in shares if share[1:] or (share and share[0].tests[1:])), key=_time, default=[])


def _unevenness(shares: Sequence[list[_Bundle]]) -> tuple[int, int]:
    """Returns the longest share's time, and how far apart the shares are that could be closer."""
    times = [_time(share) for share in shares]
    return max(times), _time(_longest_divisible(shares)) - min(times)


def _deal(bundles: Iterable[_Bundle], count: int) -> list[list[_Bundle]]:
    """Gives each bundle in turn to the shortest share."""
    shares: list[list[_Bundle]] = [[] for _ in range(count)]
    shortest = [(0, number) for number in range(count)]
    for bundle in bundles:
        time, number = shortest[0]
        shares[number].append(bundle)
        heapq.heapreplace(shortest, (time + bundle.time, number))
    return shares


def _exchange(shares: list[list[_Bundle]], tolerance: int) -> None:
    """Shortens the longest share by exchanges with the others. Dealing alone can leave it a third too long."""
    for _ in range(4 * len(shares)):
        longest = _longest_divisible(shares)
        if not any(_exchanged(longest, other, tolerance) for other in sorted(shares, key=_time)[:_CANDIDATES]):
            return


def _exchanged(longer: list[_Bundle], shorter: list[_Bundle], tolerance: int) -> bool:
    """Exchanges the two bundles that bring these shares closest. Returns whether any bring them closer."""
    gap = _time(longer) - _time(shorter)
    if gap <= tolerance:
        return False
    nothing = _Bundle(0, ())
    pairs = itertools.product(longer[:_CANDIDATES], [nothing, *shorter[:_CANDIDATES]])
    left, given, taken = min((abs(gap - 2 * (one.time - other.time)), one, other) for one, other in pairs)
    if left >= gap:
        return False
    longer.remove(given)
    shorter.append(given)
    if taken is not nothing:
        shorter.remove(taken)
        longer.append(taken)
    return True


def _halves(bundle: _Bundle, times: Mapping[str, int]) -> list[_Bundle]:
    """Cuts a bundle near its middle: between classes or functions if it has several, and else within the one."""
    tests = bundle.tests
    scopes = [test.partition("[")[0].split("::") for test in tests]
    before = [0, *itertools.accumulate(times[test] for test in tests)]

    def harm(cut: int) -> tuple[int, int]:
        shared = itertools.takewhile(lambda names: names[0] == names[1], zip(scopes[cut - 1], scopes[cut]))
        return len(list(shared)), abs(bundle.time - 2 * before[cut])

    cut = min(range(1, len(tests)), key=harm)
    return [_bundle(tests[:cut], times), _bundle(tests[cut:], times)]
