"""Cell ids: readable, legal as artifact and folder names, and unchanged when other cells come or go."""

from __future__ import annotations

import json
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from muster.config.matrix import JOB, NODE_TYPE
from muster.config.model import AxisValue, Combination, Suite
from muster.ownership import digest, slug

MAX_LENGTH = 100


def label(value: AxisValue) -> str:
    """What stands for a value in ids, tables and `--only`: for an object, its `name` or `id`, else all its values."""
    if isinstance(value, str):
        return value
    named = value.get("name", value.get("id")) if isinstance(value, Mapping) else None
    parts: Any = value.values() if isinstance(value, Mapping) else value
    return named if isinstance(named, str) else "-".join(map(label, parts))


def cell_ids(suite: Suite, combinations: Sequence[Combination]) -> list[str]:
    """A slug has no underscore, so the ids of two suites never meet."""
    names = ["_".join([suite.slug, *_parts(suite, each)]) for each in combinations]
    uses = Counter(names)
    return [
        name
        if uses[name] == 1 and len(name) <= MAX_LENGTH
        else f"{name[: MAX_LENGTH - 9].rstrip('_.-')}_{digest(json.dumps(each, sort_keys=True))}"
        for name, each in zip(names, combinations, strict=True)
    ]


def _parts(suite: Suite, combination: Combination) -> list[str]:
    # What `include` adds to a cell of the axes does not make it another cell.
    axes = suite.matrix.axes
    of_axes = axes and all(combination.get(name) in values for name, values in axes.items())
    return [_part(name, label(value)) for name, value in combination.items() if name in axes or not of_axes]


def _part(axis: str, text: str) -> str:
    if axis == JOB:
        text = posixpath.splitext(posixpath.basename(text))[0]
    part = ".".join(filter(None, map(slug, text.split("."))))
    if part and axis in (JOB, NODE_TYPE):
        return part
    if part[:1].isdigit():
        return slug(axis) + part
    if not part or part in ("true", "false", "yes", "no", "on", "off", "none"):
        return f"{slug(axis)}-{part}".strip("-") or "x"
    return part
