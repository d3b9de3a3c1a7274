"""Converts an Azure ML command job into muster's own job. The spellings of Azure ML's preview are read too."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from typing import Any

from muster.agent.spec import Role
from muster.core.errors import BadInput, Place, Problem
from muster.jobfiles import documents, fields, unusable
from muster.jobfiles.fields import Document
from muster.model.job import AgentJob, Checkout, ForeignFile, Job, LauncherName, Nodes, Settings

_ON_THE_SERVICE = "run it on a cluster with `provider: azureml`"
_REFERENCE = re.compile(r"\$\{\{\s*(inputs|outputs)\.(\w+)\s*\}\}|(?<![${])\{(inputs|outputs)\.(\w+)\}")
_OPTIONAL_PART = re.compile(r"\$\[\[(.*?)\]\]", re.DOTALL)
_PATH_KEYS = ("path", "local_path", "directory", "file", "folder")


def read_azureml_command(source: ForeignFile, document: Document) -> Job:
    """Returns a Job that runs the document's command without Azure ML. Raises BadInput."""
    _check_type(source, document)
    problems: list[Problem] = []
    code = _code_folder(source, document, problems)
    image, settings, notes = read_environment(source, document.get("environment"), problems)
    command = _command(source, document, code, problems)
    count_in_preview = _count(source, document, "compute.instance_count", 1)
    count = _count(source, document, "resources.instance_count", count_in_preview)
    nodes = source.nodes or Nodes(count, count)
    launcher, processes, command = _distribute(source, document, nodes.max, command, problems)
    if problems:
        raise BadInput(*problems)

    variables = {name: _text(value) for name, value in (fields.get(document, "environment_variables") or {}).items()}
    limit = _count(source, document, "limits.timeout", 0)
    settings = replace(
        settings,
        checkout=settings.checkout or Checkout(),
        env={**variables, **settings.env},
        # Azure ML uploads this folder unasked.
        outputs=(*settings.outputs, posixpath.normpath(f"{code}/outputs/**/*")),
        timeout=limit if limit and "timeout" not in source.defaults else settings.timeout,
    )
    folders = "".join(f'mkdir -p "$MUSTER_OUTPUT"/{shlex.quote(name)}\n' for name in document.get("outputs") or {})
    script = f"cd {shlex.quote(f'./{code}')}\nmkdir -p outputs\n{folders}{command}"
    launcher, processes = source.defaults.get("launcher", launcher), source.defaults.get("processes", processes)
    workload = AgentJob((Role(nodes.max, script),), image, launcher, processes, mpirun=source.defaults.get("mpirun"))
    return Job(source.file, workload, nodes, settings, notes=notes)


def _check_type(source: ForeignFile, document: Document) -> None:
    schema = re.search(r"(\w+?)(Job|Component)\.schema", str(document.get("$schema", "")))
    kind = str(document.get("type") or (schema[1] if schema else "command")).removesuffix("_job")
    if schema and schema[2] == "Component":
        raise source.refusal("this is an Azure ML component, not a job. Use a command job with the same command")
    if kind in ("sweep", "pipeline", "automl", "spark", "parallel"):
        part = {"sweep": "its trial", "pipeline": "one of its steps"}.get(kind, "its code")
        raise source.refusal(
            f"this is an Azure ML {kind} job, which only the service can steer. Write {part} as a command job"
        )
    if kind != "command" or not isinstance(document.get("command"), str):
        raise source.refusal("this is neither a muster job file, a Kubernetes manifest nor an Azure ML command job")
    for key in ("inputs", "outputs", "environment_variables", "distribution"):
        if not isinstance(document.get(key) or {}, Mapping):
            raise source.refusal("must be a mapping", key)


def _count(source: ForeignFile, document: Document, path: str, default: int) -> int:
    value = fields.get(document, path, default)
    if not str(value).isdecimal() or int(value) < min(default, 1):
        raise source.refusal(f"must be a whole number of at least {min(default, 1)}, not {value!r}", path)
    return int(value)


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _location(value: Any) -> str:
    """Returns the path or address, from any of the forms that Azure ML has had for one."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in (*_PATH_KEYS, "data", "dataset") if key in value), None)
    return re.sub(r"^(file|folder):", "", _text(value))


def _is_remote(location: str) -> bool:
    return re.match(r"[\w+]+:", location) is not None


def _code_folder(source: ForeignFile, document: Document, problems: list[Problem]) -> str:
    """Returns the folder in which the command runs, relative to the repository's root."""
    location = _location(document.get("code"))
    place = Place(source.file, key="code")
    if _is_remote(location):
        problems.append(Problem(f"{location} is not in this repository. Name its folder: set: {{code: FOLDER}}", place))
        return "."
    folder = source.beside(location, "code") if location else "."
    if (source.root / folder).is_file():
        return posixpath.dirname(folder) or "."
    if not (source.root / folder).is_dir():
        problems.append(Problem(f"there is no folder {folder}; the path starts at the job file's own folder", place))
    return folder


def _command(source: ForeignFile, document: Document, code: str, problems: list[Problem]) -> str:
    """Returns the command with its inputs and outputs filled in, less the optional parts that lack an input."""
    inputs, outputs = document.get("inputs") or {}, document.get("outputs") or {}

    def value(match: re.Match[str]) -> str:
        side, name = match[1] or match[3], match[2] or match[4]
        place = Place(source.file, key=f"{side}.{name}")
        if name not in (inputs if side == "inputs" else outputs):
            problems.append(
                Problem(f"the command uses it, and the file does not define it. Add it under {side}", place)
            )
        elif side == "outputs":
            return f"$MUSTER_OUTPUT/{name}"
        elif not isinstance(inputs[name], Mapping):
            return _text(inputs[name])
        elif not (location := _location(inputs[name])):
            return _text(inputs[name].get("value", inputs[name].get("default")))
        elif _is_remote(location):
            advice = f"set: {{inputs.{name}: PATH}} gives it a path on the nodes, or one relative to `code`"
            problems.append(Problem(f"{location} is data that only Azure ML can mount. In `defaults`, {advice}", place))
        elif location.startswith("/"):
            return shlex.quote(location)
        else:
            return shlex.quote(posixpath.relpath(f"/{source.beside(location, place.key)}", f"/{code}"))
        return ""

    def optional(match: re.Match[str]) -> str:
        given = (inputs.get(each[2] or each[4]) is not None for each in _REFERENCE.finditer(match[1]))
        return match[1] if all(given) else ""

    return _REFERENCE.sub(value, _OPTIONAL_PART.sub(optional, document["command"])).strip()


def _distribute(
    source: ForeignFile, document: Document, nodes: int, command: str, problems: list[Problem]
) -> tuple[LauncherName, int, str]:
    """Returns the launcher, the number of processes on each node, and what each of them runs."""
    kind = str(fields.get(document, "distribution.type", "")).lower()

    def per_node(path: str) -> int:
        total = _count(source, document, path, nodes)
        if total % nodes:
            message = f"{total} processes cannot be shared evenly among {nodes} nodes; change it, or `nodes`"
            problems.append(Problem(message, Place(source.file, key=path)))
        return total // nodes

    if kind == "pytorch":
        in_preview = per_node("distribution.process_count")
        return "plain", _count(source, document, "distribution.process_count_per_instance", in_preview or 1), command
    if kind == "mpi":
        return "mpi", _count(source, document, "distribution.process_count_per_instance", 1), command
    if kind == "tensorflow":
        servers = _count(source, document, "distribution.parameter_server_count", 0)
        program = resources.files(__package__).joinpath("tensorflow_task.py").read_text(encoding="utf-8")
        python = '"$(command -v python3 || command -v python)"'
        task = f"exec {python} -I -S -c {shlex.quote(program)} {servers} {shlex.quote(command)}"
        return "plain", per_node("distribution.worker_count"), task
    if kind:
        message = (
            f"muster has no launcher for `{kind}`. Use `pytorch`, `mpi`, `tensorflow` or none, or {_ON_THE_SERVICE}"
        )
        problems.append(Problem(message, Place(source.file, key="distribution.type")))
    return "none", 1, command


def read_environment(
    source: ForeignFile, environment: Any, problems: list[Problem]
) -> tuple[str | None, Settings, tuple[str, ...]]:
    """Returns the image, the settings with what has to be installed, and notes. The suite's own keys win."""
    folder = ""
    if isinstance(environment, str) and environment.startswith("file:"):
        path = environment.removeprefix("file:")
        folder, environment = posixpath.dirname(path), _load_document(source, path, "environment")
    image = source.defaults.get("image") or fields.get(environment, "image") or fields.get(environment, "docker.image")
    if not source.in_image:
        return None, source.settings, ("The job's `environment` is ignored: it runs in this machine's own.",)
    if isinstance(image, str) and "image" not in source.defaults:
        problems += unusable.image_template_problems(image, Place(source.file, key="environment"))
    if not image:
        why = _why_no_image(environment)
        message = f"{why}. Give `image`, and if need be `python` and `packages`, in the suite's `defaults`"
        problems.append(Problem(message, Place(source.file, key="environment")))
    conda = fields.get(environment, "conda_file")
    if conda is None or source.defaults.keys() & {"packages", "setup"}:
        return image, source.settings, ()
    if not isinstance(conda, Mapping):
        path = posixpath.join(folder, str(conda).removeprefix("file:"))
        conda = _load_document(source, path, "environment.conda_file")
    return image, _with_conda_file(source, conda, problems), ()


def _why_no_image(environment: Any) -> str:
    if not environment:
        return "there is none"
    if isinstance(environment, Mapping):
        return "it is built by Azure ML"
    name = environment if isinstance(environment, str) else "it"
    return f"{name} is known only to an Azure ML workspace"


def _load_document(source: ForeignFile, path: str, key: str) -> Any:
    file = source.beside(path, key)
    return next(iter(documents.read(source, file, source.read(file))), None)


def _with_conda_file(source: ForeignFile, conda: Any, problems: list[Problem]) -> Settings:
    """Returns the settings with a conda file's Python and pip requirements. Its other packages are reported."""
    python, packages, unconverted = None, [], []
    for _, entry in fields.find(conda, "dependencies.*"):
        if isinstance(entry, Mapping):
            requirements = [str(each) for _, each in fields.find(entry, "pip.*")]
            packages += [each for each in requirements if not each.startswith("-")]
            unconverted += [each for each in requirements if each.startswith("-")]
        elif version := re.match(r"python\s*=+\s*(\d+\.\d+)", str(entry)):
            python = version[1]
        elif not re.match(r"(pip|python)\s*($|[=<>])", str(entry)):
            unconverted.append(str(entry))
    if unconverted:
        message = (
            f"muster installs only its Python and its pip requirements, which leaves out {', '.join(unconverted)}. "
            "Give all that the job needs as `packages` or `setup` in the suite's `defaults`"
        )
        problems.append(Problem(message, Place(source.file, key="environment.conda_file")))
    return replace(source.settings, python=source.settings.python or python, packages=tuple(packages))
