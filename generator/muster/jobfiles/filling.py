"""Placeholders in job keys. Whoever starts a run chooses its inputs, so one is always text, and never code."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace

from muster.config.placeholders import Placeholders, is_risky
from muster.config.source import Map, Text, section
from muster.errors import BadInput, Problem

_SCRIPTS = ("setup", "run", "runner")
_ARGUMENTS = ("pytest", "pytest-args")
_QUOTING = re.compile(r"""\\.|(?<!\S)#[^\n]*|'[^']*(?:'|\Z)|"(?:\\.|[^"\\])*(?:"|\\?\Z)""", re.DOTALL)


def fill_job(source: Map, placeholders: Placeholders, problems: list[Problem]) -> Map:
    """Job keys with their placeholders replaced.

    A script reads an input that has special characters from a variable, which is added to `env`. Unlike quoting,
    that is safe in any context, here-documents included.
    """
    commands = {
        key: node
        for key, node in source.items()
        if key in (*_SCRIPTS, *_ARGUMENTS) and isinstance(node, Text) and "muster.inputs" in node
    }
    filled = placeholders.fill_map(Map(source.place, (e for e in source.items() if e[0] not in commands)), problems)
    # With no GPUs, as in a rehearsal, this means what the default does.
    if filled.get("processes") == "0" and "muster.gpus" in source["processes"]:
        del filled["processes"]
    variables: dict[str, str] = {}
    for key, text in commands.items():
        try:
            filled[key] = Text(_command(text, placeholders, variables if key in _SCRIPTS else None), text.place, True)
        except BadInput as error:
            problems += error.problems
            filled[key] = text
    guarded = replace(placeholders, guarded=True)
    guarded.fill_map(section(source, "set"), problems)
    for node in section(source, "replace").values():
        # It goes into a file's text before that is parsed, so it is never a value on its own.
        guarded.fill(Text(f"{node} ", node.place) if isinstance(node, Text) else node, problems)
    if variables and ("env" not in filled or isinstance(filled["env"], Map)):
        added = {name: Text(value, source.place, True) for name, value in variables.items()}
        filled["env"] = Map(section(filled, "env").place, {**section(filled, "env"), **added}.items())
    return filled


def _command(text: Text, placeholders: Placeholders, variables: dict[str, str] | None) -> str:
    def insert(match: re.Match[str], value: str) -> str:
        if not is_risky(match[1], value):
            return value
        quote = _open_quote(match.string[: match.start()])
        if variables is None:
            return f"{quote}{shlex.quote(value)}{quote}"
        name = "MUSTER_INPUT_" + match[1].removeprefix("muster.inputs.").strip().upper().replace("-", "_")
        variables[name] = value
        return f"${{{name}}}" if quote == '"' else f'{quote}"${{{name}}}"{quote}'

    return placeholders.within(text, text.place, insert)


def _open_quote(before: str) -> str:
    """The kind of quote that is still open at the end of this text, if any."""
    # The added letter keeps a closed quote from being the last thing in the text.
    last = [part for part in _QUOTING.finditer(before + "x") if part.end() > len(before)]
    return last[0][0][0] if last and last[0][0][0] in "'\"" else ""
