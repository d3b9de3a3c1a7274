"""Builds a suite from its validated keys, and finds the mistakes in it that a schema cannot.

Much of that concerns the branch, tag and path filters of its triggers, which follow GitHub's rules.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from muster.config.placeholders import PLACEHOLDER
from muster.config.runner_keys import runners_of
from muster.core.errors import Place, Problem
from muster.core.paths import repository_files
from muster.core.suggest import hint
from muster.model.config import Codecov, Config, Input, Matrix, Suite, Triggers
from muster.model.source import Map, Text, items, locate, section, texts

_SCHEDULE_WORDS = ("hourly", "nightly", "weekly")
# Each field's least and greatest number, and the names that it takes.
_CRON_FIELDS = (
    (0, 59, ""),
    (0, 23, ""),
    (1, 31, ""),
    (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    (0, 6, "sun mon tue wed thu fri sat"),
)

_FILTER_KEY = re.compile(r"(branches|tags|paths)(-ignore)?")
_GLOB_PARTS = re.compile(r"\\[\[?*+\\!]|\[[^\]]*\]?|\*\*/?|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "?", "+": "+"}


def suite_problems(source: Map) -> Iterator[Problem]:
    """Yields the suite's mistakes that a schema cannot express."""
    triggers = section(source, "on")
    for entry in items(triggers.get("schedule")):
        line = entry.get("cron") if isinstance(entry, Map) else entry
        if isinstance(line, Text) and line not in _SCHEDULE_WORDS and not _is_cron(line):
            message = f'`{line}` is not a schedule; write hourly, nightly, weekly or a cron line such as "17 3 * * 1-5"'
            yield Problem(message, line.place)
    for event in ("push", "pull_request"):
        filters = section(triggers, event)
        for name in (name for name in filters if f"{name}-ignore" in filters):
            message = f"GitHub refuses this beside `{name}`; list it there with a ! in front"
            yield Problem(message, locate(filters, f"{name}-ignore"))
        yield from filter_problems(filters)
    if section(triggers, "pull_request").get("forks") == "reviewed":
        for name, patterns in _filters(section(triggers, "push")):
            if name.startswith("paths") and patterns:
                message = (
                    "GitHub would apply this to the pushes of `forks: reviewed` too, and leave a pull request that it "
                    "filters out without its check; remove it, or give the pushes a suite of their own"
                )
                yield Problem(message, locate(triggers, "push", name))
    yield from _unknown_axes(source)
    for text in texts(section(source, "steps")):
        for found in PLACEHOLDER.finditer(text):
            if found[1].strip() != "matrix.lane":
                message = "a step belongs to a lane, which may run several cells; it has only ${{ matrix.lane }}"
                yield Problem(f"{found[0]} has no value here: {message}", text.place)
    inputs = section(source, "inputs")
    for name in inputs:
        keys = section(inputs, name)
        default, options = keys.get("default"), items(keys.get("options"))
        if default is not None and options and default not in options:
            yield Problem("must be one of `options`", default.place)


def _unknown_axes(suite: Map) -> Iterator[Problem]:
    """Finds the placeholders in `defaults` that name no axis of the matrix.

    Planning would find these too, but only once the file's other mistakes are gone.
    """
    matrix = section(suite, "matrix")
    included = (name for entry in items(matrix.get("include")) if isinstance(entry, Map) for name in entry)
    known = [name for name in (*matrix, *included) if name not in ("include", "exclude")]
    for text in texts(section(suite, "defaults")):
        for found in PLACEHOLDER.finditer(text):
            if (axis := re.match(r"matrix\.([\w-]+)", found[1])) and axis[1] not in known:
                yield Problem(f"{found[0]}: matrix has no `{axis[1]}` here; {hint(axis[1], known)}", text.place)


def _is_cron(line: str) -> bool:
    fields = line.lower().split()
    return len(fields) == len(_CRON_FIELDS) and all(
        _is_cron_part(part, *limits)
        for field, limits in zip(fields, _CRON_FIELDS, strict=True)
        for part in field.split(",")
    )


def _is_cron_part(part: str, least: int, most: int, names: str) -> bool:
    match = re.fullmatch(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/[1-9][0-9]?)?", part, re.ASCII)
    if match is None:
        return False
    return all(
        end is None or end in names.split() or (end.isdigit() and least <= int(end) <= most) for end in match.groups()
    )


def build_suite(name: str, keys: Mapping[str, Any], matrix: Matrix, place: Place) -> Suite:
    """Returns the suite that these validated keys describe."""
    steps = keys.get("steps", {})
    return Suite(
        name=name,
        matrix=matrix,
        triggers=_triggers(keys.get("on", {})),
        inputs={name: _input(each) for name, each in keys.get("inputs", {}).items()},
        shards=keys.get("shards", 1),
        max_parallel=keys.get("max-parallel"),
        paths=tuple(keys["paths"]) if "paths" in keys else None,
        reuse=keys.get("reuse", False),
        budget=keys.get("budget"),
        codecov=_codecov(keys.get("codecov", False)),
        runs_on=runners_of(keys.get("runs-on")) or Suite.runs_on,
        runner_container=keys.get("runner-container"),
        checkout_secret=keys.get("checkout-secret"),
        environment=keys.get("environment"),
        cleanup_environment=keys.get("cleanup-environment"),
        steps_before=tuple(steps.get("before", ())),
        steps_after=tuple(steps.get("after", ())),
        place=place,
    )


def _triggers(written: Any) -> Triggers:
    events = {name: {} for name in written} if isinstance(written, list) else written

    def filters(event: str) -> dict[str, tuple[str, ...]] | None:
        if event not in events:
            return None
        return {name: tuple(values) for name, values in events[event].items() if _FILTER_KEY.fullmatch(name) and values}

    lines = (each if isinstance(each, str) else each["cron"] for each in events.get("schedule", ()))
    return Triggers(
        push=filters("push"),
        pull_request=filters("pull_request"),
        label=events.get("pull_request", {}).get("label"),
        forks=events.get("pull_request", {}).get("forks", Triggers.forks),
        merge_group="merge_group" in events,
        workflow_call="workflow_call" in events,
        schedules=tuple(dict.fromkeys(" ".join(line.split()) for line in lines)),
    )


def _input(keys: Mapping[str, Any]) -> Input:
    options = tuple(keys.get("options", ()))
    return Input(keys.get("default", options[0] if options else ""), keys.get("description", ""), options)


def _codecov(written: Any) -> Codecov | None:
    if isinstance(written, bool):
        return Codecov() if written else None
    return Codecov(tuple(written.get("flags", ())), written.get("token-secret", Codecov.token_secret))


def filter_problems(event: Map) -> Iterator[Problem]:
    """Finds the patterns for which GitHub would reject the whole workflow, or that no name can match."""
    for name, patterns in _filters(event):
        for pattern in patterns:
            glob = pattern.removeprefix("!")
            name_fault = _path_fault if name.startswith("paths") else _ref_fault
            if pattern and (fault := _syntax_fault(glob) or name_fault(glob)):
                yield Problem(f"`{pattern}` is no filter for GitHub: {fault}", pattern.place)


def ineffective_filters(config: Config) -> Iterator[Problem]:
    """Finds the filters that GitHub takes, but that probably never start the workflow."""
    for suite in config.suites:
        events = section(section(section(config.source, "suites"), suite), "on")
        for event in events:
            for name, patterns in _filters(section(events, event)):
                yield from _ineffective_patterns(config, name, patterns)


def _ineffective_patterns(config: Config, name: str, patterns: list[Text]) -> Iterator[Problem]:
    if patterns and "-" not in name and all(each.startswith("!") and each.strip("!*") for each in patterns):
        message = f"a filter that only takes names out matches nothing; list them under `{name}-ignore`"
        yield Problem(message, patterns[0].place)
    files = repository_files(config.root) if name == "paths" else []
    for pattern in patterns:
        if re.search(r"\{.*,.*\}", pattern):
            yield Problem(f"GitHub does not expand the braces in `{pattern}`; list each form", pattern.place)
        elif not name.startswith("paths") and re.match("!?refs/(heads|tags)/", pattern):
            yield Problem(f"GitHub compares `{pattern}` with names that have no `refs/...`", pattern.place)
        elif name.endswith("-ignore") and pattern == "**" and name.startswith("paths"):
            yield Problem("`**` ignores every change", pattern.place)
        elif name == "paths" and pattern[0] != "!" and not any(map(_filter_regex(pattern).fullmatch, files)):
            message = f"`{pattern}` matches no file; to GitHub, all that is in a folder is FOLDER/**"
            yield Problem(message, pattern.place)


def _filters(event: Map) -> Iterator[tuple[str, list[Text]]]:
    """Yields the name and the patterns of each of the event's filters."""
    for name in filter(_FILTER_KEY.fullmatch, event):
        yield name, [each for each in items(event[name]) if isinstance(each, Text)]


def _syntax_fault(glob: str) -> str | None:
    """Says why GitHub cannot parse this pattern, or returns None."""
    if not glob:
        return "a pattern must follow the `!`"
    if re.search(r"[\r\n]", glob):
        return "it has a line break; make a list of the patterns"
    parts = _GLOB_PARTS.findall(glob)
    for before, part in zip(["*", *parts], parts, strict=False):
        if part in ("+", "?") and before in ("*", "**", "+", "?"):
            return f"`{part}` applies to the ordinary character before it; write `\\{part}` for the character itself"
        if part.startswith("[") and (part == "[]" or not part.endswith("]")):
            return "a `[` starts a list of characters, which a `]` ends; write `\\[` for the character itself"
        ranges = re.findall(r"(.)-(.?)", part[1:-1]) if part.startswith("[") else []
        if not all(re.fullmatch(r"[0-9]{2}|[A-Za-z]{2}", low + high) and low <= high for low, high in ranges):
            return f"the ranges in `{part}` must lie within a-z, A-Z or 0-9, and go upwards"
    return None


def _path_fault(glob: str) -> str | None:
    """Says why no file can match this pattern, or returns None."""
    if glob != glob.strip(" "):
        return "it starts or ends with a space; remove that"
    if re.match(r"\.\.?(/|$)", glob):
        return "paths start at the repository's root, without `./` or `../`"
    return None


def _ref_fault(glob: str) -> str | None:
    """Says why no branch or tag can match this pattern, or returns None."""
    for part in _GLOB_PARTS.findall(glob):
        if part in (" ", "\t", "~", "^", ":", "\\", "\\[", "\\?", "\\*"):
            advice = "make a list of the patterns" if part.isspace() else "a filter is a glob, not a regular expression"
            return f"no branch or tag has `{part[-1]}` in its name; {advice}"
    if glob.startswith("/") or glob.endswith(("/", ".")):
        return "no branch or tag starts with `/`, or ends with `/` or `.`; for all below a prefix, write PREFIX/**"
    return None


def _filter_regex(glob: str) -> re.Pattern[str]:
    """Translates one of GitHub's filter patterns into a regular expression."""

    def translated(part: str) -> str:
        if part.startswith("["):
            return "[" + "-".join(map(re.escape, part[1:-1].split("-"))) + "]"
        return _WILDCARDS.get(part) or re.escape(part[-1])

    return re.compile("".join(map(translated, _GLOB_PARTS.findall(glob))))
