"""What muster itself says. Data and job output go to stdout, everything else to stderr."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from muster.errors import Place

_secrets: set[str] = set()


def mask(values: Iterable[str]) -> None:
    """From now on these values are hidden in all that is printed."""
    _secrets.update(value for value in values if value)


def masked(text: str) -> str:
    for value in sorted(_secrets, key=len, reverse=True):
        text = text.replace(value, "***")
    return text


def data(text: str) -> None:
    print(masked(text), flush=True)


def info(message: str) -> None:
    print(masked(message), file=sys.stderr, flush=True)


def warning(message: str, place: Place | None = None) -> None:
    info(f"warning: {place}: {message}" if place else f"warning: {message}")


def error(message: str, place: Place | None = None) -> None:
    info(f"error: {place}: {message}" if place else f"error: {message}")
