"""Reads an Azure ML job file that goes to Azure ML itself, as written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.jobfiles import fields
from muster.model.job import ForeignFile, Job, Nodes, Workload

Document = dict[str, Any]

_TYPES = ("command", "sweep", "pipeline")
_USE_THE_ENVIRONMENT = "put that into the job's `environment` or `command`"
_KEYS_WITHOUT_EFFECT = {
    "checkout": "the job's `code` folder is what gets uploaded",
    "setup": _USE_THE_ENVIRONMENT,
    "python": _USE_THE_ENVIRONMENT,
    "packages": _USE_THE_ENVIRONMENT,
}


@dataclass(frozen=True)
class AzureMLJob(Workload):
    """An Azure ML job file, submitted as written. Its relative paths start from the folder of `file`."""

    document: Mapping[str, Any]
    file: Path  # absolute

    def can_be_rehearsed(self) -> bool:
        distribution = str(fields.get(self.document, "distribution.type", "")).lower()
        return self.document.get("type", "command") == "command" and distribution in (
            "",
            "pytorch",
            "mpi",
            "tensorflow",
        )


def read_service_job(source: ForeignFile, document: Document) -> Job:
    """Returns the Job that submits the document to Azure ML. Raises BadInput."""
    kind = document.get("type", "command")
    if kind not in _TYPES:
        raise source.refusal(f"muster runs Azure ML jobs of type command, sweep and pipeline, not {kind}", "type")
    for key, why in _KEYS_WITHOUT_EFFECT.items():
        if source.defaults.get(key):
            raise source.refusal(f"this job is submitted as written, so `{key}` in the defaults has no effect: {why}")
    for key in ("resources", "limits", "settings", "tags", "environment_variables"):
        if not isinstance(document.get(key) or {}, dict):
            raise source.refusal("must be a mapping", key)
    workload = AzureMLJob(document, source.root / source.file)
    if source.nodes and kind == "command":
        document["resources"] = {**(document.get("resources") or {}), "instance_count": source.nodes.max}
    coverage = source.settings.coverage if "coverage" in source.defaults else None
    settings = replace(source.settings, checkout=None, coverage=coverage)
    written_code = [str(each["code"]) for each in commands(document) if "code" in each]
    code = tuple(source.beside(each, "code") for each in written_code if (workload.file.parent / each).is_dir())
    if coverage and not code:
        raise source.refusal("coverage needs a command with a local `code` folder in this file; or leave it out")
    if "timeout" not in source.defaults and (written := _positive_number(document.get("limits"), "timeout", 0)):
        settings = replace(settings, timeout=written)
    count = _nodes(document)
    return Job(source.file, workload, source.nodes or Nodes(count, count), settings, code=code)


def steps(document: Document) -> list[Document]:
    """Returns a pipeline's steps. Any other job has none."""
    jobs = document.get("jobs")
    return [each for each in jobs.values() if isinstance(each, dict)] if isinstance(jobs, dict) else []


def commands(document: Document) -> Iterator[Document]:
    """Yields each part of a job that holds a `command`, but for those in component files."""
    if "command" in document:
        yield document
    for inner in (document.get("trial"), document.get("component"), *steps(document)):
        if isinstance(inner, dict):
            yield from commands(inner)


def _nodes(document: Document) -> int:
    """Returns how many nodes the job can use at once. A pipeline's steps may have to queue."""
    if document.get("type") == "sweep":
        limits, trial = document.get("limits"), document.get("trial")
        at_once = _positive_number(limits, "max_concurrent_trials", _positive_number(limits, "max_total_trials", 1))
        return at_once * (_nodes(trial) if isinstance(trial, dict) else 1)
    return max([_positive_number(document.get("resources"), "instance_count", 1), *map(_nodes, steps(document))])


def _positive_number(section: Any, key: str, default: int) -> int:
    value = str(section.get(key)) if isinstance(section, dict) else ""
    return int(value) if value.isdecimal() and int(value) else default
