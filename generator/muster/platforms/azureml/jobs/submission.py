"""Prepares a job for Azure ML, offline: checks it, renders its job file, and lays out the code that is uploaded."""

from __future__ import annotations

import copy
import shlex
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from muster.config.kubernetes_keys import POD_OPTIONS
from muster.core import console, ownership
from muster.core.errors import BadInput, Place, Problem
from muster.core.ownership import Tags
from muster.core.paths import DEFAULT_RESULTS
from muster.jobfiles.azureml.service import AzureMLJob, Document, commands, steps
from muster.model.backend import Launch, Payload
from muster.model.job import AgentJob, Job, RunnerScript
from muster.plan.worst_case import job_deadline
from muster.platforms.azureml import sdk
from muster.platforms.azureml.jobs import on_node
from muster.platforms.azureml.jobs.upload import IGNORE_FILE, files_to_upload
from muster.platforms.azureml.setup import Setup, pool_compute

_OF_A_POD = "is for Kubernetes pods, which Azure ML makes by itself; use an Azure ML job file or an instance type"

# The folder that muster adds to the uploaded code.
RUNTIME = "muster-runtime"
START = f"sh {RUNTIME}/start"


NO_PYTHON = "muster needs Python 3.9 or later in the job's image"
# A checkout's .git can hold the workflow's token.
_NEVER_UPLOADED = (".git", DEFAULT_RESULTS, RUNTIME)
# `python` comes first: an Azure ML environment's own conda environment may have no other name for it.
_START = f"""for python in python python3; do
  if "$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
    exec "$python" -I -S "$(dirname "$0")/on_node" "$@"
  fi
done
echo "{NO_PYTHON}" >&2
exit 127
"""


def check_job(job: Job) -> None:
    """Raises BadInput if Azure ML cannot run the job. Its own job files are validated by its SDK."""
    refuse_unfit(job)
    if not isinstance(job.workload, AzureMLJob):
        return
    if not all(map(find_spec, ("azure", "azure.ai", "azure.ai.ml"))):
        console.warning(f"{job.file} was not validated, because muster's `azureml` extra is not installed")
        return
    # For any fault in a step that says `type: command`, the SDK asks for a `component`. Otherwise it names the fault.
    document = copy.deepcopy(dict(job.workload.document))
    for step in steps(document):
        if step.get("type") == "command" and "command" in step:
            del step["type"]
    sdk.load(document, job.workload.file, job.file)


def refuse_unfit(job: Job) -> None:
    """Raises BadInput for what muster's jobs can do elsewhere, and not on Azure ML."""
    if isinstance(job.workload, RunnerScript):
        return
    settings = job.settings
    refusals = {}
    if settings.secrets:
        refusals["secrets"] = (
            "would stand in the job or its code, for all who can read the workspace. Keep them in a key vault, and "
            "read them in the job with its managed identity"
        )
    if job.nodes.elastic:
        refusals["nodes"] = "cannot be a range on Azure ML, which ends a job that loses a node; give one number"
    if settings.shared is not None:
        refusals["shared"] = "is not available on Azure ML; use a job file with `outputs`"
    refusals |= {key: _OF_A_POD for key in POD_OPTIONS if settings.options.get(key)}
    if refusals:
        file = job.file or "muster.yml"
        raise BadInput(*(Problem(why, Place(file, key=key)) for key, why in refusals.items()))


def render(launch: Launch, setup: Setup) -> Document:
    """Returns the job file that Azure ML is given for a launch. It makes no request."""
    workload = launch.cell.job.workload
    if isinstance(workload, AzureMLJob):
        document = copy.deepcopy(dict(workload.document))
        if launch.spec.env:
            for command in commands(document):
                command["environment_variables"] = {**(command.get("environment_variables") or {}), **launch.spec.env}
    else:
        assert isinstance(workload, AgentJob)
        document = _through_agent(launch, workload)
    listed = {listing_key(launch.tags): "1", listing_key({ownership.REPO: launch.tags[ownership.REPO]}): "1"}
    document.update(name=launch.name, tags={**(document.get("tags") or {}), **launch.tags, **listed})
    document.setdefault("display_name", launch.cell.id)
    document.setdefault("experiment_name", f"muster-{launch.tags[ownership.SUITE]}")
    if document.get("type") == "pipeline":
        _place_pipeline(document, launch, setup)
    else:
        _place(document, launch, setup)
    return document


def stage(document: Document, launch: Launch, payload: Payload, folder: Path) -> Path:
    """Points the document's `code` into `folder`. Returns the file from which its paths start."""
    workload = launch.cell.job.workload
    if not isinstance(workload, AzureMLJob):
        _add_runtime(folder, launch, payload)
        return folder / "job.yml"
    root = (launch.cell.cluster.root or workload.file.parent).resolve()
    for number, command in enumerate(commands(document)):
        code = (workload.file.parent / str(command.get("code"))).resolve()
        if "code" not in command or not code.is_dir():
            continue
        if code.is_relative_to(folder.resolve()):
            continue  # A YAML alias of a step that is staged already.
        staged = folder / str(number)
        staged.mkdir()
        command["code"] = str(staged)
        _link_uploaded_files(code, root, staged)
        if launch.spec.coverage:
            _add_runtime(staged, launch, payload)
            relative = code.relative_to(root).as_posix() if code.is_relative_to(root) else "."
            command["command"] = f'eval "$({START} measure {shlex.quote(relative)})"; {command["command"]}'
    return workload.file


def compute_for(launch: Launch, setup: Setup) -> str | None:
    """Returns the compute that the launch runs on, or None where the job's own file names it."""
    return pool_compute(launch.placement) or setup.compute_of(launch.cell.node_type)


def computes_in(document: Document) -> set[str]:
    """Returns the names of the workspace's computes that a job uses."""
    written = [document.get("compute"), (document.get("settings") or {}).get("default_compute")]
    references = [each for each in map(str, written) if each.startswith("azureml:") and "/" not in each]
    names = {each.removeprefix("azureml:") for each in references}
    return names.union(*map(computes_in, steps(document))) - {"serverless"}


def listing_key(tags: Tags) -> str:
    """Returns the tag key by which to list the jobs that have these tags.

    A workspace lists jobs by a tag's key alone, so each job has one key for its run and one for its repository.
    """
    key = ownership.RUN if ownership.RUN in tags else ownership.REPO
    return f"{key}-{tags[key]}" if key in tags else ownership.VERSION


def _through_agent(launch: Launch, workload: AgentJob) -> Document:
    image, nodes = workload.image or "", launch.cell.job.nodes.max
    document: Document = {
        "type": "command",
        "code": ".",
        "command": f"{START} agent",
        "environment": image if image.startswith("azureml:") else {"image": image},
        "resources": {"instance_count": nodes},
    }
    # One agent on each node. This distribution gives it its rank and node 0's address, and needs no PyTorch.
    if nodes > 1:
        document["distribution"] = {"type": "pytorch", "process_count_per_instance": 1}
    return document


def _place_pipeline(document: Document, launch: Launch, setup: Setup) -> None:
    settings = _section(document, "settings")
    # A step that is reused from an earlier run proves nothing about this one.
    settings.setdefault("force_rerun", True)
    if compute := compute_for(launch, setup):
        document.pop("compute", None)
        settings["default_compute"] = f"azureml:{compute}"
    for step in steps(document):
        if step.get("type", "command") in ("command", "sweep", "parallel"):
            _place(step, launch, setup)


def _place(job: Document, launch: Launch, setup: Setup) -> None:
    """Sets a job's or a step's compute, time limit and instance type."""
    if compute := compute_for(launch, setup):
        job["compute"] = f"azureml:{compute}"
    if job.get("type") != "parallel":
        # Azure ML ends the job by itself if muster never comes back.
        _section(job, "limits").setdefault("timeout", job_deadline(launch.cell.job.settings))
    runner = job.get("trial", job)
    if isinstance(runner, dict):
        resources = _section(runner, "resources")
        if instance_type := setup.instance_type_for(launch.cell.node_type, resources.pop("instance_type", None)):
            resources["instance_type"] = instance_type
        if not resources:
            del runner["resources"]


def _section(document: Document, key: str) -> dict[str, Any]:
    """Returns the mapping under `key` as a copy that the document holds, so that it can be changed."""
    written: Mapping[str, Any] = document.get(key) or {}
    document[key] = section = dict(written)
    return section


def _link_uploaded_files(code: Path, root: Path, staged: Path) -> None:
    """Links into `staged` each file that is to be uploaded from `code`."""
    for name, source in files_to_upload(code, root, (*_NEVER_UPLOADED, IGNORE_FILE)).items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).symlink_to(source)
    # It outranks a .gitignore, so that nothing is filtered a second time.
    (staged / IGNORE_FILE).write_text(f"/{IGNORE_FILE}\n")


def _add_runtime(folder: Path, launch: Launch, payload: Payload) -> None:
    """Adds muster's files to a code folder."""
    runtime = folder / RUNTIME
    runtime.mkdir()
    (runtime / "start").write_text(_START)
    (runtime / "spec").write_bytes(launch.spec.to_json())
    (runtime / "payload").symlink_to(payload.path.resolve())
    shutil.copyfile(on_node.__file__, runtime / "on_node")
