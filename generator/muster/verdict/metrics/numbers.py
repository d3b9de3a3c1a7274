"""Defines what the readers of logs and of files share: what counts as a number, and how to say that there is none."""

from __future__ import annotations

import math

from muster.core.console.masking import masked


class NoNumber(Exception):
    """What stands in the number's place cannot be used. The message reads well after the metric's name."""


def finite(value: float, written: str) -> float:
    """Returns the value. Raises NoNumber for NaN, an infinity, and a number that is one of the job's secrets."""
    if not math.isfinite(value):
        raise NoNumber(f"is {value}, which is not a finite number")
    if not masked(written).strip("*"):
        raise NoNumber("is the value of a secret, which no report may hold")
    return value


def quoted(text: str) -> str:
    """Quotes a job's text. It is masked before it is cut short, since half a secret would not be recognised."""
    text = masked(text)
    return repr(text[:60]) + ("..." if len(text) > 60 else "")
