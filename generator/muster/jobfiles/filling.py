"""Fills the placeholders in job keys. Whoever starts a run chooses its inputs, so each stays text, never code."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from muster.config.inputs import InputUse, could_run, is_plain_words, is_risky
from muster.config.placeholders import PLACEHOLDER, Placeholders
from muster.config.shell import find_script_index, script_problem
from muster.core.errors import BadInput, Place, Problem
from muster.jobfiles import fields
from muster.jobfiles.fields import Document
from muster.model.source import Map, Text, section

_SCRIPTS = ("setup", "run", "runner", "serve", "ready")
_ARGUMENTS = ("pytest", "pytest-args", "mpi-args")
_QUOTING = re.compile(r"""\\.|'[^']*(?:'|\Z)|"(?:\\.|[^"\\])*(?:"|\\?\Z)""", re.DOTALL)

_AS_CODE = "could be read as code here, so it may hold only letters, digits, spaces and @%+=:,./_-"
# Fields whose text a controller or Azure ML puts into a script.
_SCRIPT_FIELDS = {"command", "entrypoint", "source", "rayStartParams"}
_FREE_FORM = {"data", "stringData", "annotations", "environment_variables", "inputs"}
_KUBELET_SYNTAX = re.compile(r"\$[($]")
# How a variable of the job's own system starts, by `kind`. An Azure ML job has no kind.
_TEMPLATE_SYNTAX = {"Workflow": "{{", "WorkflowTemplate": "{{", "Experiment": "${trial", None: "${{"}


def fill_job(source: Map, placeholders: Placeholders, problems: list[Problem], variables: dict[str, str]) -> Map:
    """Returns the job keys with their placeholders replaced. Mistakes are added to `problems`.

    A script reads an input that has special characters from a variable, which is added to `variables` and to `env`.
    """
    commands = {
        key: node
        for key, node in source.items()
        if key in (*_SCRIPTS, *_ARGUMENTS) and isinstance(node, Text) and "muster.inputs" in node
    }
    others = Map(source.place, ((key, node) for key, node in source.items() if key not in commands))
    filled = placeholders.fill_map(others, problems)
    # With no GPUs, as in a rehearsal, this means what the default does.
    if filled.get("processes") == "0" and "muster.gpus" in source["processes"]:
        del filled["processes"]
    for key, text in commands.items():
        try:
            if key in _SCRIPTS:
                command = placeholders.in_script(text, variables)
            else:
                command = _fill_arguments(text, placeholders)
            filled[key] = Text(command, text.place, True)
        except BadInput as error:
            problems += error.problems
            filled[key] = text
    for script in (source[key] for key in (*_SCRIPTS, *_ARGUMENTS) if key in source):
        if isinstance(script, Text) and (pasted := script_problem(script)):
            problems.append(Problem(pasted, script.place))
    guarded = replace(placeholders, guarded=True)
    guarded.fill_map(section(source, "set"), problems)
    for node in section(source, "replace").values():
        # It goes into a file's text before that is parsed, so it is never a value on its own.
        guarded.fill(Text(f"{node} ", node.place) if isinstance(node, Text) else node, problems)
    for node in section(source, "env").values():
        if isinstance(node, Text) and "muster.inputs" in node:
            problems += _inputs_expanded_in_env(node, placeholders)
    problems += check_pod(section(source, "pod"), placeholders.risky_inputs())
    if variables and ("env" not in filled or isinstance(filled["env"], Map)):
        added = {name: Text(value, source.place, True) for name, value in variables.items()}
        filled["env"] = Map(section(filled, "env").place, {**section(filled, "env"), **added}.items())
    return filled


def _inputs_expanded_in_env(text: Text, placeholders: Placeholders) -> list[Problem]:
    """Finds the inputs in a value of `env` that name one of muster's own variables.

    The agent replaces those in `env`, and cannot tell which of them an input brought.
    """
    message = "an input holds `$MUSTER_...`, which `env` would expand; put the placeholder into the script"
    values = (value for name, value in placeholders.muster["inputs"].items() if f"inputs.{name}" in text)
    return [Problem(message, text.place) for value in values if re.search(r"\$\{?MUSTER_", str(value))]


def _fill_arguments(text: Text, placeholders: Placeholders) -> str:
    """Fills pytest's arguments, and quotes each risky input so that it stays as it is.

    No shell sees the arguments: they are split by its rules for quotes, after continued lines have been joined.
    """

    def insert(match: re.Match[str], value: str) -> str:
        if not is_risky(match[1], value):
            return value
        before = placeholders.within(match.string[: match.start()], text.place, _without_inputs)
        quote = _open_quote(before)
        backslashes = len(before) - len(before.rstrip("\\"))
        if backslashes % 2 and quote != "'":
            raise BadInput(Problem(f"{match[0]} follows a backslash, which would change it; remove that", text.place))
        return quote + shlex.quote(value).replace("\\\n", "\\''\n") + quote

    return placeholders.within(text, text.place, insert)


def _without_inputs(match: re.Match[str], value: str) -> str:
    """Puts a letter in place of a risky input, so that the quotes in it do not count."""
    return "x" if is_risky(match[1], value) else value


def _open_quote(before: str) -> str:
    """Returns the kind of quote that is still open at the end of this text, or ""."""
    # The added letter keeps a closed quote from being the last thing in the text.
    for part in _QUOTING.finditer(before + "x"):
        if part.end() > len(before):
            opening = part[0][0]
            return opening if opening in "'\"" else ""
    return ""


def keep_as_text(document: Document, risky: Mapping[str, str], file: str) -> None:
    """Escapes or refuses the `risky` inputs, {name: value}, where they are whole values. Raises BadInput."""
    uses = {value: InputUse(name, value) for name, value in risky.items()}
    if not uses:
        return
    template_start = _TEMPLATE_SYNTAX.get(str(document["kind"]) if "kind" in document else None)
    for keys, value in _strings(document):
        if value not in uses:
            continue
        if template_start and template_start in value:
            message = f"${{{{ muster.inputs.{uses[value].name} }}}} cannot hold `{template_start}` in this kind of job"
            raise BadInput(Problem(f"{message}, which would take it for a variable of its own", Place(file)))
        in_script_field = _SCRIPT_FIELDS.intersection(keys) and keys[-1] != "[]" and _FREE_FORM.isdisjoint(keys)
        if not is_plain_words(value) and (in_script_field or _runs_as_parameter(document, keys, value)):
            raise uses[value].refusal(_AS_CODE, Place(file, key=".".join(each for each in keys if each != "[]")))
    if "kind" not in document:
        return
    for holder, key, is_script in _expanded_by_kubelet(document):
        if use := uses.get(holder[key]):
            if is_script and not is_plain_words(use.value):
                raise use.refusal(_AS_CODE, Place(file, key="command"))
            if _KUBELET_SYNTAX.search(use.value):
                holder[key] = use.value.replace("$", "$$")


def check_pod(pod: Map, risky: Mapping[str, str]) -> Iterator[Problem]:
    """Finds the `risky` inputs that the containers under a job's `pod` key would run or change."""
    for holder, key, is_script in _expanded_by_kubelet(pod):
        text: Text = holder[key]
        for found in PLACEHOLDER.finditer(text):
            value = risky.get(found[1].strip().removeprefix("muster.inputs."), "")
            if is_script and not is_plain_words(value):
                yield Problem(f"{found[0]} {_AS_CODE}", text.place)
            elif _KUBELET_SYNTAX.search(value):
                yield Problem(f"{found[0]} cannot hold `$(` or `$$` here, which Kubernetes would replace", text.place)


def _runs_as_parameter(document: Document, keys: tuple[str, ...], value: str) -> bool:
    """Tells whether the value at `keys` could become code when the job's own system passes it on.

    Azure ML writes its `inputs` into the command as they are, and Argo its parameters into scripts.
    """
    if keys[0] == "inputs" and len(keys) > 1:
        return could_run(value, str(document.get("command")), rf"\$?\{{+\s*inputs\.{re.escape(keys[1])}\s*\}}+")
    if "parameters" not in keys:
        return False
    scripts = [holder[key] for holder, key, is_script in _expanded_by_kubelet(document) if is_script]
    scripts += [str(each) for _, each in fields.find(document, "spec.templates.*.script.source")]
    return any(could_run(value, each, r"\{\{\s*(workflow|inputs)\.parameters\.[^{}]*\}\}") for each in scripts)


def _strings(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each string, with the keys that lead to it. A list's item has the key []."""
    if isinstance(value, str):
        yield keys, value
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _strings(each, (*keys, key))
    elif isinstance(value, list):
        for each in value:
            yield from _strings(each, (*keys, "[]"))


def _expanded_by_kubelet(document: Document) -> Iterator[tuple[Any, Any, bool]]:
    """Yields each word of a container's command and each variable's value, in which the kubelet replaces $(NAME).

    Each comes as (holder, key, whether it is a script).
    """
    for key, mapping in fields.mappings(document):
        if key == "env" and isinstance(mapping.get("value"), str):
            yield mapping, "value", False
        lists = [mapping[name] for name in ("command", "args") if isinstance(mapping.get(name), list)]
        words = [(each, at) for each in lists for at in range(len(each))]
        script = find_script_index([str(each[at]) for each, at in words])
        for number, (each, at) in enumerate(words):
            # The kubelet passes a probe's or a hook's command on as it is.
            if isinstance(each[at], str) and (key != "exec" or number == script):
                yield each, at, number == script
