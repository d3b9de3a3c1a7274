"""Reads a metric from a JSON file, by a key such as `train.loss` or `history.-1.loss`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muster.core.console.text import counted
from muster.core.errors import BadInput
from muster.core.files import read_text
from muster.core.suggest import hint
from muster.model.result import in_full
from muster.verdict.metrics.numbers import NoNumber, finite, quoted

MAX_JSON_BYTES = 64 << 20


def number_at(folder: Path, file: str, key: str) -> float:
    """Returns the number under the key, or without a key the number that is the whole file. Raises NoNumber."""
    document = _parsed(folder, file)
    steps = key.split(".") if key else []
    ends = list(_walks(document, steps))
    found = [value for value, rest in ends if not rest]
    if len(found) > 1:
        raise NoNumber(f"is ambiguous: {file} has `{key}` both as a name with a dot and nested; rename one")
    if not found:
        value, rest = min(ends, key=lambda end: len(end[1]))
        reached = ".".join(steps[: -len(rest)])
        where = f"`{reached}` in {file}" if reached else file
        raise NoNumber(f"is missing: {where} has no `{'.'.join(rest)}`; {_advice(value, rest)}")
    if not isinstance(found[0], float):
        where = f"`{key}` in {file}" if key else file
        raise NoNumber(f"is not a number: {where} is {_described(found[0])}")
    return finite(found[0], in_full(found[0]))


def _parsed(folder: Path, file: str) -> Any:
    try:
        return json.loads(read_text(folder, file, MAX_JSON_BYTES), parse_int=float)
    except BadInput as error:
        raise NoNumber(f"cannot be read: {error}") from error
    except RecursionError as error:
        raise NoNumber(f"cannot be read: {file} is nested too deeply") from error
    except json.JSONDecodeError as error:
        advice = "; for one record on each line, print it and use `log`" if error.msg == "Extra data" else ""
        raise NoNumber(f"cannot be read: {file} is not JSON (line {error.lineno}: {error.msg}){advice}") from error


def _walks(value: Any, steps: list[str]) -> Iterator[tuple[Any, list[str]]]:
    """Yields each value that the steps lead to, with the steps that are left. A name may hold dots."""
    yield value, steps
    if isinstance(value, dict):
        for count in range(1, len(steps) + 1):
            if (name := ".".join(steps[:count])) in value:
                yield from _walks(value[name], steps[count:])
    elif isinstance(value, list) and steps and re.fullmatch("-?[0-9]{1,9}", steps[0]):
        index = int(steps[0])
        if -len(value) <= index < len(value):
            yield from _walks(value[index], steps[1:])


def _advice(value: Any, rest: list[str]) -> str:
    if "[" in rest[0]:
        return "write an index between dots, as in history.-1.loss"
    return hint(rest[0], value) if isinstance(value, dict) and value else f"it is {_described(value)}"


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return f"a mapping, with {quoted(', '.join(value))}" if value else "an empty mapping"
    if isinstance(value, list):
        return f"a list of {counted(len(value), 'item')}, of which 0 is the first and -1 the last"
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    return "a number" if isinstance(value, float) else json.dumps(value)
