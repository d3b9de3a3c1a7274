"""What the judge returns."""

from __future__ import annotations

from dataclasses import dataclass, field

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.results.model import RankResult, TestResult


@dataclass(frozen=True)
class Cause:
    """`at_fault` holds every rank whose failure was its own; only a lone one is called the culprit."""

    reason: Reason
    message: str
    excerpt: str = ""
    at_fault: tuple[int, ...] = ()
    group: str | None = None

    @classmethod
    def of(cls, fault: Fault) -> Cause:
        return cls(fault.reason, fault.message, fault.excerpt)

    @property
    def culprit(self) -> int | None:
        return self.at_fault[0] if len(self.at_fault) == 1 else None


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    ranks: list[RankResult] = field(default_factory=list)
    tests: list[TestResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
