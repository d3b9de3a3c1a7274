"""A cell's job: its file, of whatever kind, over the suite's defaults."""

from __future__ import annotations

from dataclasses import dataclass, replace

from muster.config.job_schema import COMMAND_KEYS, DEFAULTS, JOB
from muster.config.model import Config
from muster.config.parsing import parse_yaml
from muster.config.placeholders import Placeholders
from muster.config.source import Map, Node, Text, items
from muster.config.suggest import nearest
from muster.config.text import read_text
from muster.config.validation import conform
from muster.errors import BadInput, Problem
from muster.jobfiles.model import Job
from muster.jobfiles.native import contradictions, read_native
from muster.jobfiles.shell_inputs import fill_job

_MERGED_KEYS = ("env", "secrets", "checkout", "coverage", "expect", "pod")


@dataclass(frozen=True)
class _File:
    text: str
    # None: the file is another system's.
    source: Map | None
    problems: list[Problem]


class JobReader:
    """Parses each file once, however many cells name it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._files: dict[str, _File] = {}

    def read(self, file: str | None, defaults: Map, placeholders: Placeholders, provider: str) -> Job:
        # The number of nodes is both a placeholder and something that the job says, so the first reading finds it.
        job = self._read(file, defaults, _with_nodes(placeholders, 1), provider)
        if "muster.nodes" in placeholders.used and job.nodes.max != 1:
            return self._read(file, defaults, _with_nodes(placeholders, job.nodes.max), provider)
        return job

    def _read(self, file: str | None, defaults: Map, placeholders: Placeholders, provider: str) -> Job:
        parsed = self._file(file) if file else _File("", Map(defaults.place), [])
        if parsed.source is None:
            raise BadInput(*parsed.problems)
        problems = list(parsed.problems)
        own = fill_job(parsed.source, placeholders, problems)
        source = _over(fill_job(defaults, placeholders, problems), own)
        keys = conform(source, DEFAULTS, problems, unfilled=bool(problems))
        problems += contradictions(source, own if file else source)
        if not any(nearest(key, COMMAND_KEYS) for key in source if key in COMMAND_KEYS or key not in JOB["properties"]):
            advice = "add `run`, `pytest`, `pytest-each` or `runner`" + ("" if file else ", or a `job` to the matrix")
            problems.append(Problem(f"has nothing to run; {advice}", own.place))
        if problems:
            raise BadInput(*problems)
        return read_native(self._config.root, file, keys, source)

    def _file(self, file: str) -> _File:
        if file not in self._files:
            problems: list[Problem] = []
            try:
                text = read_text(self._config.root, file)
                self._files[file] = _File(text, parse_yaml(text, file, problems), problems)
            except BadInput as error:
                self._files[file] = _File("", None, error.problems)
        return self._files[file]


def _with_nodes(placeholders: Placeholders, nodes: int) -> Placeholders:
    return replace(placeholders, muster={**placeholders.muster, "nodes": str(nodes)})


def _over(defaults: Map, own: Map) -> Map:
    """The job's own keys win. Its command replaces any in the defaults, and some mappings are merged key by key."""
    replaced = COMMAND_KEYS if any(key in own for key in COMMAND_KEYS) else ()
    merged = Map(own.place, (entry for entry in defaults.items() if entry[0] not in replaced))
    for key, value in own.items():
        if key == "secrets" and key in merged:
            merged[key] = _deep(_by_variable(merged[key]), _by_variable(value))
        else:
            merged[key] = _deep(merged.get(key), value) if key in _MERGED_KEYS else value
    return merged


def _deep(under: Node | None, over: Node) -> Node:
    if not (isinstance(under, Map) and isinstance(over, Map)):
        return over
    return Map(over.place, {**under, **{key: _deep(under.get(key), value) for key, value in over.items()}}.items())


def _by_variable(secrets: Node) -> Node:
    if isinstance(secrets, Map) or not all(isinstance(name, Text) for name in items(secrets)):
        return secrets
    return Map(secrets.place, ((str(name), name) for name in items(secrets)))
