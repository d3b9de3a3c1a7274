"""Words the cells' metrics for the console and the summary: value, baseline, change and limits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from muster.agent.reasons import Reason
from muster.core.console.text import one_line
from muster.model.result import CellResult, Metric, in_full

COLUMNS = ("cell", "metric", "value", "baseline", "change", "limits", "state")
FIGURES = ("value", "baseline", "change")


def rows(results: Sequence[CellResult]) -> list[list[str]]:
    """Returns plain text under COLUMNS for each metric of these cells."""
    return [
        [result.cell, one_line(name), _value(each), _baseline(each), each.change(), _limits(each), each.state]
        for result in results
        for name, each in _worth_showing(result)
    ]


def lines(result: CellResult) -> Iterator[str]:
    """Yields a line for each of a cell's metrics, as in "speed 980, baseline 1000, change -2% (within -5%)"."""
    for name, each in _worth_showing(result):
        facts = [f"{one_line(name)} {_value(each)}"]
        facts += [f"baseline {_baseline(each)}"] if _baseline(each) else []
        facts += [f"change {each.change()}"] if each.change() else []
        yield f"{', '.join(facts)} ({_limits(each)})" + ("" if each.state == "proven" else f": {each.state}")


def _worth_showing(result: CellResult) -> list[tuple[str, Metric]]:
    """Returns the cell's metrics, unless its job failed: its last number may then be of any step."""
    return list(result.metrics.items()) if result.reason in (Reason.OK, Reason.EXPECTATION) else []


def _value(metric: Metric) -> str:
    spread = f" (of {_short(metric.lowest)} to {_short(metric.highest)})" if metric.lowest != metric.highest else ""
    return _short(metric.value) + spread


def _baseline(metric: Metric) -> str:
    return _short(metric.baseline) if metric.within else ""


def _limits(metric: Metric) -> str:
    limits = {"min": in_full(metric.min), "max": in_full(metric.max), "within": one_line(metric.within)}
    return ", ".join(f"{key} {limit}" for key, limit in limits.items() if limit)


def _short(number: float | None) -> str:
    if number is None:
        return "none"
    return f"{number:.0f}" if 1e5 <= abs(number) < 1e15 else f"{number:.6g}"
