"""Defines what the checks and the judge return."""

from __future__ import annotations

from dataclasses import dataclass, field

from muster.agent.events import Fault
from muster.agent.reasons import Reason
from muster.model.result import Check, Metric, RankResult, State, TestResult


@dataclass(frozen=True)
class Cause:
    """Why a cell or a check ended as it did.

    `at_fault` holds every rank whose failure was its own; only a lone one is called the culprit.
    """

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
class Finding:
    """A check's state, and the cause that the cell gets if this check is what makes it red."""

    state: State
    cause: Cause

    @classmethod
    def proven(cls, detail: str) -> Finding:
        return cls("proven", Cause(Reason.OK, detail))

    @classmethod
    def failed(cls, reason: Reason, detail: str) -> Finding:
        return cls("failed", Cause(reason, detail))

    @classmethod
    def unproven(cls, detail: str, reason: Reason = Reason.UNPROVEN) -> Finding:
        return cls("unproven", Cause(reason, detail))


@dataclass(frozen=True)
class Verdict:
    """All that the judge concludes about one try."""

    cause: Cause
    ranks: list[RankResult] = field(default_factory=list)
    tests: list[TestResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checks: dict[str, Check] = field(default_factory=dict)
    # By the matrix's name for it, each version that the ranks ran on.
    versions: dict[str, str] = field(default_factory=dict)
    other_copies: list[str] = field(default_factory=list)
    metrics: dict[str, Metric] = field(default_factory=dict)
    # The try is red, and would be green with other baselines.
    only_baselines: bool = False
