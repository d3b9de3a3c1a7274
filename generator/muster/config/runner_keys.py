"""Declares and reads `runs-on`, with which a suite or a node type chooses GitHub's runners."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from muster.config.keys import WORDS, Schema, either, listing, record, text
from muster.model.config import RunsOn

_GROUP = {"group": text("A runner group."), "labels": listing("Labels within it.")}
_WINDOWS = re.compile(r"windows(-(latest|\d).*)?", re.IGNORECASE)


def runs_on_key(description: str, **more: Any) -> Schema:
    """Declares a key whose value is a label, a list of labels or a runner group."""
    labels = {"type": "array", "items": WORDS, "minItems": 1}
    return either(description, WORDS, labels, record("A group.", _GROUP), **more)


def runners_of(written: Any) -> RunsOn | None:
    """Returns the runners that a validated `runs-on` names, or None if it names none."""
    return (tuple(written) if isinstance(written, list) else written) or None


def windows_complaint(runs_on: RunsOn | None) -> str:
    """Returns what is wrong with runners whose labels plainly say Windows, and nothing for any others."""
    labels = runs_on.get("labels", ()) if isinstance(runs_on, Mapping) else runs_on or ()
    found = next(filter(_WINDOWS.fullmatch, [labels] if isinstance(labels, str) else labels), None)
    return f"`{found}` is a Windows runner, and muster runs only on Linux and macOS; choose another" if found else ""
