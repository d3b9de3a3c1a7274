"""Decides on node 0 which of a pytest job's argument lists is launched next, and what a further try repeats of it."""

from __future__ import annotations

from .links import Message
from .pytest_rounds import Session

_TESTS_FAILED, _FOUND_NOTHING = 1, 5


class _Launch:
    """Hears whether one launch has failed, and whether its failed tests account for that."""

    def __init__(self) -> None:
        self.failed = False
        self._a_test_failed = False
        self._with_failures: set[int] = set()
        self._meant_codes: dict[int, int] = {}
        # {rank: what speaks against repeating only some tests}
        self._objections: dict[int, str] = {}

    def hear(self, message: Message, *, in_test: bool, stopping: bool) -> None:
        kind, rank = message["type"], message.get("rank", -1)
        if kind == "test-failed":
            self._with_failures.add(rank)
            self.failed = self._a_test_failed = True
        elif kind == "repeat-all":
            self._objections[rank] = message["why"]
        elif kind == "pytest-ended":
            self._meant_codes[rank] = message["exit_code"]
        elif kind == "rank-ended":
            self.failed |= in_test or not (message["passed"] or self._meant_codes.get(rank) == _FOUND_NOTHING)
            self._a_test_failed |= in_test
            if not (message["passed"] or stopping or self._ended_for_its_tests(rank, message, in_test)):
                self._objections[rank] = self._objections.get(rank) or f"rank {rank} failed outside any test"

    def _ended_for_its_tests(self, rank: int, end: Message, in_test: bool) -> bool:
        if rank not in self._meant_codes:
            return in_test
        codes = {self._meant_codes[rank], end["exit_code"]}
        return rank in self._with_failures and codes == {_TESTS_FAILED}

    def why_all(self) -> str:
        """Says why the failed tests alone could not make this launch good, or returns nothing if they could."""
        unexplained = "pytest failed outside any test" if self.failed and not self._a_test_failed else ""
        return next(filter(None, self._objections.values()), unexplained)


class Tries:
    """Leads through the argument lists in turn, and then up to `retries` times through those that failed.

    `session` is the one whose turn it is, in the retry of this `number`. `why_all` is as in `Retried`.
    """

    def __init__(self, sessions: int, retries: int) -> None:
        self._retries = retries
        self.number, self.session, self.why_all = 0, Session(0), ""
        self._waiting = [(Session(index), "") for index in range(1, sessions)]
        self._to_repeat: list[tuple[Session, str]] = []
        self._launches: list[_Launch] = []

    def begin_launch(self) -> None:
        self._launches.append(_Launch())

    def hear(self, message: Message, *, in_test: bool, stopping: bool) -> None:
        if self.number < self._retries:
            self._launches[-1].hear(message, in_test=in_test, stopping=stopping)

    def give_up(self) -> None:
        """Allows no further retry."""
        self._retries = self.number

    def advance(self) -> bool:
        """Moves on from a session that needs no further launch, and returns whether another follows."""
        ended, launches, self._launches = self.session, self._launches, []
        if ended.failed or any(each.failed for each in launches):
            # An earlier reason stays, since a crash may have kept this try from getting that far.
            why_all = next(filter(None, (each.why_all() for each in launches)), self.why_all)
            done = [] if why_all else [test for test in ended.done if test not in ended.failed]
            self._to_repeat.append((Session(ended.index, done), why_all))
        if not self._waiting and self._to_repeat and self.number < self._retries:
            self.number, self._waiting, self._to_repeat = self.number + 1, self._to_repeat, []
        if not self._waiting:
            return False
        self.session, self.why_all = self._waiting.pop(0)
        return True
