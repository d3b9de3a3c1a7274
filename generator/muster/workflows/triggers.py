"""When a suite's workflow starts, and whether such a run counts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from muster.config.model import Suite
from muster.ownership import digest
from muster.workflows.document import given
from muster.workflows.expressions import all_of, expression, literal, plain
from muster.workflows.form import Form

# These also hold in a called workflow, whichever of the pull request events started its caller.
PULL_REQUEST = "github.event.pull_request"
SAME_REPOSITORY = f"{PULL_REQUEST}.head.repo.full_name == github.repository"

_CRON = {"hourly": "{minute} * * * *", "nightly": "{minute} 3 * * *", "weekly": "{minute} 3 * * 0"}


def cron(schedule: str, name: str) -> str:
    """GitHub delays and drops runs at the full hour, so a word gets a minute that follows from the name."""
    return _CRON[schedule].format(minute=5 + int(digest(name), 16) % 50) if schedule in _CRON else schedule


def events(suite: Suite, form: Form, secrets: Iterable[str]) -> dict[str, Any]:
    """The workflow's `on`."""
    triggers = suite.triggers
    on: dict[str, Any] = {}
    if triggers.push is not None:
        on["push"] = _filters(triggers.push, suite)
    if triggers.pull_request is not None:
        filters = dict(triggers.pull_request)
        if triggers.label:
            filters["types"] = (
                *dict.fromkeys([*filters.get("types", ("opened", "synchronize", "reopened")), "labeled"]),
            )
        on["pull_request"] = _filters(filters, suite)
    if triggers.merge_group:
        on["merge_group"] = None
    if triggers.schedules:
        on["schedule"] = [{"cron": cron(each, suite.slug)} for each in triggers.schedules]
    if triggers.workflow_call:
        passed = {name: {"required": False} for name in sorted(set(secrets) - {"GITHUB_TOKEN"})}
        on["workflow_call"] = given({"inputs": form.declaration(suite, choices=False), "secrets": passed})
    on["workflow_dispatch"] = {"inputs": form.declaration(suite, choices=True)}
    return on


def _filters(filters: Mapping[str, Sequence[str]], suite: Suite) -> dict[str, list[str]] | None:
    return {
        name: [plain(each, f"`{name}`", suite.place) for each in values] for name, values in filters.items()
    } or None


def admitted(suite: Suite) -> str:
    """The condition that this run gets nodes. Empty where no pull request can start it."""
    triggers = suite.triggers
    if triggers.pull_request is None and not triggers.workflow_call:
        return ""
    conditions = [SAME_REPOSITORY]
    if triggers.label:
        label = literal(plain(triggers.label, "the label", suite.place))
        conditions += [
            f"contains({PULL_REQUEST}.labels.*.name, {label})",
            f"!github.event.label || github.event.label.name == {label}",
        ]
    return f"!{PULL_REQUEST} || {all_of(*conditions)}"


def gate_name(suite: Suite, form: Form) -> str:
    """Only a run of the whole suite has the name that branch rules require.

    It depends on the event alone, so it is right even when no job has run.
    """
    name = f"muster {suite.name}"
    chosen = literal(name)
    if form.untouched():
        chosen = f"{all_of(form.untouched(), chosen)} || {literal(f'{name} (partial)')}"
    if admitted(suite):
        chosen = f"{all_of(admitted(suite), chosen)} || {literal(f'{name} (not run)')}"
    return name if chosen == literal(name) else expression(chosen)


def concurrency(suite: Suite, form: Form) -> dict[str, Any]:
    """A pull request's newer run replaces its older one, and pushes to a branch take turns.

    Every other run has a group of its own, so it cancels nothing and nothing cancels it.
    """
    pull_request = f"{PULL_REQUEST}.number"
    shared = f"{pull_request} || github.event_name == 'push' && github.ref"
    in_full = form.untouched() if suite.triggers.workflow_call else ""
    key = expression(f"{all_of(admitted(suite), in_full, shared)} || github.run_id")
    if suite.triggers.workflow_call:
        # This is the caller's name: two callers do not replace each other's runs.
        key = f"{expression('github.workflow')}-{key}"
    return {"group": f"muster-{suite.slug}-{key}", "cancel-in-progress": expression(f"{pull_request} > 0")}
