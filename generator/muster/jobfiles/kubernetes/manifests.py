"""Reads Kubernetes manifests into a Job whose documents are handed to the cluster's own controllers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from muster.config.shell import find_script_index, script_problem
from muster.core.errors import BadInput, Place, Problem
from muster.core.paths import find_files
from muster.jobfiles import documents, fields, unusable
from muster.jobfiles.fields import Document, section
from muster.jobfiles.kubernetes import exports, plain, pods
from muster.jobfiles.kubernetes.kinds import Kinds, kind_key, load_kinds
from muster.jobfiles.kubernetes.layouts import layout_of
from muster.jobfiles.kubernetes.mpi_job import MPI_JOB, without_operator
from muster.jobfiles.kubernetes.names import name_of, names_left_in_text
from muster.jobfiles.kubernetes.rehearsal import BATCH_JOB, rehearse
from muster.model.job import Checkout, ForeignFile, Job, Nodes, Settings, Workload
from muster.model.registry import known

MAX_PODS = 1000

_CLUSTER_WIDE = re.compile(
    r"Cluster\w+|PersistentVolume|PriorityClass|StorageClass|RuntimeClass|CustomResourceDefinition|ResourceFlavor|Queue"
)


@dataclass(frozen=True)
class Manifests(Workload):
    """A workload of Kubernetes documents, as the user gave them.

    They are one job or more, and the companions, which have no row in `kinds`.
    """

    documents: tuple[Document, ...]
    kinds: Kinds
    # Whether a kind that can do without its operator uses it. With None, it does where the cluster serves the kind.
    operator: bool | None = None
    unique_names: bool = True
    # Whether the jobs' commands run under muster's agent, which brings the checkout and returns files.
    wrapped: bool = False
    # Why it has no fallback, for a kind that may have one. It is empty if it has.
    obstacle: str | None = None

    def can_be_rehearsed(self) -> bool:
        return self.obstacle == "" or not any(_needs_its_operator(each, self.kinds) for each in self.documents)


def read_manifests(source: ForeignFile, parsed: list[Any]) -> Job:
    """Returns the Job for a file's documents and those under `with`. Raises BadInput.

    On a platform that runs no images, the Job is a rehearsal.
    """
    kinds = load_kinds(source.kinds)
    own = list(_named_documents(source.file, parsed))
    jobs = [each for each in own if kind_key(each) in kinds]
    if not jobs:
        raise source.refusal(unusable.explain_manifests(own))
    by_file = [*_companions(source), (source.file, source.text, own)]
    everything = [each for _, _, in_file in by_file for each in in_file]
    documents.apply_set(source, everything, jobs[0])
    for file, text, in_file in by_file:
        unusable.check_filled(in_file, kinds, text, file)
    # Each run has the cluster's namespace, and muster deletes nothing that could hold other people's work.
    everything = [each for each in everything if kind_key(each) != ("", "Namespace")]
    jobs = [each for each in everything if kind_key(each) in kinds]
    for document in everything:
        _check(source, document, everything, kinds)

    settings = _settings(source)
    needed = sum(layout_of(each, kinds).nodes(each) for each in jobs) or 1
    platform = known()[source.provider]
    if source.in_image and not platform.remote:
        raise source.refusal(
            f"a {jobs[0]['kind']} runs in containers only on Kubernetes. "
            "Without `container` and --container, this machine rehearses it as processes"
        )
    fallback, obstacle = None, None
    if any(kind_key(each) == MPI_JOB for each in jobs):
        fallback, obstacle = _mpi_job_without_operator(source, everything, kinds, settings)
    if not platform.remote:
        return fallback or _rehearsal(source, everything, kinds, settings)
    if not platform.is_kubernetes:
        raise source.refusal(
            f"a {jobs[0]['kind']} needs a Kubernetes cluster, and this node type's is {platform.title}"
        )
    if fallback and source.defaults.get("operator") is False:
        return fallback
    wrapped = any(
        (settings.checkout, settings.outputs, settings.junit, settings.setup, settings.python, settings.packages)
    )
    for job in jobs:
        if wrapped or layout_of(job, kinds).never_ends:
            _ensure_command(source, job, kinds)
    operator, unique = source.defaults.get("operator"), source.defaults.get("unique-names", True)
    notes = [note for job in jobs for note in _notes(job, everything, kinds, settings)]
    notes += filter(None, (layout_of(job, kinds).agent_note() for job in jobs if wrapped))
    if unique and (left := names_left_in_text(everything, kinds)):
        notes.append(
            f"{source.file}: objects get a suffix for the run, but {', '.join(f'`{each}`' for each in left)} stays as "
            "it is in a command or a variable. If it means the object there, set `unique-names: false`."
        )
    return Job(
        source.file,
        Manifests(tuple(everything), kinds, operator, unique, wrapped, obstacle),
        source.nodes or Nodes(needed, needed),
        settings,
        notes=tuple(notes),
        fallback=None if operator else fallback,
    )


def _mpi_job_without_operator(
    source: ForeignFile, everything: list[Document], kinds: Kinds, settings: Settings
) -> tuple[Job | None, str]:
    """Returns the job that can stand for an MPIJob, or else why there is none. Raises BadInput if one is needed."""
    rehearsed = not known()[source.provider].remote
    try:
        return without_operator(source, everything, kinds, settings, rehearsed=rehearsed), ""
    except ValueError as error:
        obstacle = (
            f"muster cannot run this MPIJob without its operator, since {error}. "
            "Change that, as with `set`, or write a job with `launcher: mpi`"
        )
        if rehearsed or source.defaults.get("operator") is False:
            raise source.refusal(obstacle) from None
        return None, obstacle


def _named_documents(file: str, parsed: list[Any]) -> Iterator[Document]:
    """Yields the file's documents, each with a `metadata.name`. Raises BadInput for what is no manifest."""
    for number, document in enumerate(exports.as_written(parsed), 1):
        if not (isinstance(document, dict) and document.get("apiVersion") and isinstance(document.get("kind"), str)):
            raise BadInput(Problem(f"document {number} needs an `apiVersion` and a `kind`", Place(file)))
        metadata = section(document, "metadata")
        stem = str(metadata.pop("generateName", "")).rstrip("-")
        metadata["name"] = str(metadata.get("name") or stem or document["kind"].lower())
        yield document


def _companions(source: ForeignFile) -> Iterator[tuple[str, str, list[Document]]]:
    """Yields each file under `with`, with its text and its documents."""
    for pattern in source.defaults.get("with", ()):
        for file in find_files(source.root, pattern, Place(source.file, key="with")):
            text = source.read(file)
            yield file, text, list(_named_documents(file, documents.read(source, file, text)))


def _check(source: ForeignFile, document: Document, everything: list[Document], kinds: Kinds) -> None:
    """Raises BadInput for a document that muster cannot run. It also drops the null keys of its workers."""
    try:
        if _CLUSTER_WIDE.fullmatch(document["kind"]):
            raise ValueError(
                "it belongs to the whole cluster, and a run stays in its namespace. Apply it once, by hand"
            )
        if sum((kind_key(each), name_of(each)) == (kind_key(document), name_of(document)) for each in everything) > 1:
            raise ValueError("it is given twice; keep one")
        for key, mapping in fields.mappings(document):
            if key in ("containers", "initContainers"):
                _check_container(mapping)
        if document["kind"] == "ConfigMap":
            pods.require_types(document, {"data": {"key": "text"}})
        if kind_key(document) in kinds:
            for path in kinds[kind_key(document)].keep_pods:
                if "." in path:
                    pods.require_types(document, {path.rpartition(".")[0]: {}})
        layout = layout_of(document, kinds)
        if kind_key(document) in kinds or layout.kind.pods:
            layout.check(document)
            if layout.nodes(document) > MAX_PODS:
                raise ValueError(f"it asks for more than {MAX_PODS:,} pods at once")
            for worker in layout.workers(document):
                pods.drop_nulls(worker.pod, worker.container, worker.container.get("resources"))
                pods.require_types(worker.pod, pods.POD)
                _check_container(worker.container)
        if kind_key(document) in plain.CONVERTERS:
            plain.as_plain_jobs(document, everything)
    except ValueError as error:
        raise source.refusal(str(error), f"{document['kind']} {name_of(document)}") from None


def _check_container(container: Document) -> None:
    image = container.get("image", "")
    if "<" in str(image):
        raise ValueError(f"its image, {image}, is still to be filled in. Give the value with `replace`")
    pods.require_types(container, pods.CONTAINER, f"container {container.get('name')}")
    words = [str(each) for key in ("command", "args") for each in container.get(key) or ()]
    script_index = find_script_index(words)
    if script_index is not None and (pasted := script_problem(words[script_index])):
        raise ValueError(f"the script of container {container.get('name')} {pasted}")


def _settings(source: ForeignFile) -> Settings:
    """Returns the settings, with the checkout and coverage only on request, since such a job brings its own code."""
    coverage = source.settings.coverage if "coverage" in source.defaults else None
    needs_checkout = "checkout" in source.defaults or (coverage is not None and not coverage.after_marker)
    return replace(source.settings, coverage=coverage, checkout=source.settings.checkout if needs_checkout else None)


def _ensure_command(source: ForeignFile, job: Document, kinds: Kinds) -> None:
    """Raises BadInput if the job leaves a container's command to the image. An ElasticJob's defaults to torchrun.

    The agent starts the container's command, and cannot know an image's entrypoint.
    """
    layout = layout_of(job, kinds)
    layout.supply_commands(job)
    workers = [each.container for each in layout.workers(job)]
    if kind_key(job) == plain.ELASTIC_JOB:
        workers[0].setdefault("command", plain.TORCHRUN)
    without_command = [each for each in workers if not each.get("command")]
    if without_command and layout.never_ends:
        raise source.refusal(
            "it never ends, so muster runs each pod's `command` once and judges that, and here one is left to the "
            "image. Give it, in the file or with `set`",
            f"{job['kind']} {name_of(job)}",
        )
    # One with neither `command` nor `args` is a server whose command the image supplies.
    if len(without_command) == len(workers) or any(each.get("args") for each in without_command):
        raise source.refusal(
            "`checkout`, `coverage`, `outputs`, `junit`, `setup` and `packages` need the `command` of each container, "
            "and here it is left to the image or the operator. Give it, in the file or with `set`, or do without "
            "these keys",
            f"{job['kind']} {name_of(job)}",
        )


def _needs_its_operator(document: Document, kinds: Kinds) -> bool:
    key = kind_key(document)
    return key in kinds and key != BATCH_JOB and key not in plain.CONVERTERS


def _rehearsal(source: ForeignFile, everything: list[Document], kinds: Kinds, settings: Settings) -> Job:
    """Returns a Job that runs the pods as processes on this machine. Raises BadInput for a kind that cannot."""
    runnable = []
    for document in everything:
        key = kind_key(document)
        if key == plain.ELASTIC_JOB:
            _ensure_command(source, document, kinds)
        if _needs_its_operator(document, kinds):
            raise source.refusal(
                f"a {document['kind']} of {key[0]} needs {kinds[key].operator}, so it runs only on a node type of a "
                "Kubernetes cluster. This machine can rehearse a batch Job, an ElasticJob, a PyTorchJob or an MPIJob"
            )
        runnable += plain.as_plain_jobs(document, everything) if key in plain.CONVERTERS else [document]
    try:
        workload, notes = rehearse(runnable, kinds)
    except ValueError as error:
        raise source.refusal(f"cannot be rehearsed: {error}") from None
    nodes = Nodes(len(workload.roles), len(workload.roles))
    return Job(
        source.file, workload, nodes, replace(settings, checkout=settings.checkout or Checkout()), notes=tuple(notes)
    )


def _notes(job: Document, everything: list[Document], kinds: Kinds, settings: Settings) -> Iterator[str]:
    if kind_key(job) == plain.ELASTIC_JOB and not plain.brings_rendezvous(job, everything):
        yield "The ElasticJob's workers meet at a c10d rendezvous on worker 0; rdzvEndpoint is not used."
    if settings.checkout and any(each.container.get("workingDir") for each in layout_of(job, kinds).workers(job)):
        yield "Commands run in the checkout, not in the container's workingDir."
