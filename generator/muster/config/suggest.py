"""The nearest valid name, for messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_MOST_LISTED = 12


def nearest(name: str, known: Iterable[str]) -> str | None:
    by_spelling = {_spelling(each): each for each in known}
    close = difflib.get_close_matches(_spelling(name[:200]), by_spelling, n=1, cutoff=0.65)
    return by_spelling[close[0]] if close else None


def hint(name: str, known: Iterable[str]) -> str:
    """What to say after "there is no such name"."""
    names = list(dict.fromkeys(known))
    if close := nearest(name, names):
        return f"did you mean `{close}`?"
    if not names:
        return "there are none"
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"choose from {', '.join(names[:_MOST_LISTED])}{more}"


def _spelling(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
