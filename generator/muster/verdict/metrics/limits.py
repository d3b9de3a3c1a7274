"""Holds a metric's readings to its bounds and its baseline. Every rank that has a value has to hold."""

from __future__ import annotations

from dataclasses import replace

from muster.model.result import Metric, State, in_full
from muster.verdict.metrics.readings import Readings
from muster.verdict.metrics.rules import Rule

# A baseline, or a sentence that says why there is none and what to do.
Baseline = float | str


def hold(name: str, rule: Rule, found: Readings, baseline: Baseline) -> tuple[Metric, bool]:
    """Returns the metric's result, and whether it is sound: nothing speaks against it, unless its baseline does."""
    known = None if isinstance(baseline, str) else baseline
    metric = Metric(min=rule.min, max=rule.max, baseline=known, within=rule.within, baseline_file=rule.baseline)
    if found.faults or found.doubts:
        state: State = "failed" if found.faults else "unproven"
        return replace(metric, state=state, detail=f"{name} {(found.faults or found.doubts)[0]}"), False

    values = found.values
    in_bounds = {place: room for place in values if (room := rule.room_in_bounds(values[place])) is not None}
    in_tolerance = {} if known is None else {place: rule.room_in_tolerance(values[place], known) for place in values}
    is_sound = all(room >= 0 for room in in_bounds.values())
    rooms = in_tolerance if is_sound and in_tolerance else in_bounds
    worst = min(values, key=lambda place: rooms.get(place, 0))
    metric = replace(metric, value=values[worst], lowest=min(values.values()), highest=max(values.values()))
    said = f"{name} is {in_full(values[worst])}" + (f" on {worst}" if metric.lowest != metric.highest else "")

    if not is_sound:
        is_high = rule.max is not None and values[worst] > rule.max
        bound = f"above its max of {in_full(rule.max)}" if is_high else f"below its min of {in_full(rule.min)}"
        return replace(metric, state="failed", detail=f"{said}, {bound}"), False
    if rule.baseline and known is None:
        return replace(metric, state="unproven", detail=f"{said}, and has no baseline: {baseline}"), True
    if in_tolerance and in_tolerance[worst] < 0:
        beyond = f"{metric.change()} from its baseline of {in_full(known)}, where {rule.within} is allowed"
        return replace(metric, state="failed", detail=f"{said}: {beyond}"), True
    return replace(metric, state="proven", detail=said), True
