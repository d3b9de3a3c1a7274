"""Turns an MPIJob into a job with `launcher: mpi`, for a cluster without its operator and for a rehearsal.

The workers become the nodes, and muster runs the launcher's mpirun on the first of them.
"""

from __future__ import annotations

import copy
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from muster.agent.spec import Role, Spec
from muster.config.shell import SHELLS, find_script_index
from muster.jobfiles import fields
from muster.jobfiles.fields import Document
from muster.jobfiles.kubernetes import names
from muster.jobfiles.kubernetes.kinds import Kinds, kind_key
from muster.jobfiles.kubernetes.layouts import layout_of
from muster.jobfiles.kubernetes.mpirun_line import MpirunLine, read_mpirun_line
from muster.jobfiles.kubernetes.pods import whole_number
from muster.jobfiles.kubernetes.rehearsal import container_environment, in_checkout
from muster.model.job import AgentJob, Checkout, ForeignFile, Job, Nodes, Settings

MPI_JOB = ("kubeflow.org", "MPIJob")

_MOUNTABLE = ("ConfigMap", "Secret", "PersistentVolumeClaim")
# They are about the workers' sshd, which does not run.
_OF_THE_SERVER = ("name", "command", "args", "readinessProbe", "livenessProbe", "startupProbe")


@dataclass(frozen=True)
class MpiWorkers(AgentJob):
    """An MPIJob as muster's own job, whose pods are made from its Worker. `documents` has the MPIJob first."""

    documents: tuple[Document, ...] = ()
    kinds: Kinds = field(default_factory=dict)
    in_checkout: bool = False
    # The pool has a node for each worker.
    one_per_node: bool = True

    def complete_spec(self, spec: Spec, nodes: Nodes, gpus: int) -> Spec:
        return replace(super().complete_spec(spec, nodes, gpus), workdir=None if self.in_checkout else ".")

    def named_for(self, launch: str, namespace: str | None) -> tuple[Document, list[Document]]:
        """Returns the workers' pod template and the other documents, with the names that they have in this launch."""
        new = names.unique_names(self.documents, self.kinds, launch)
        job, *others = names.rename(self.documents, self.kinds, new, namespace)
        template: Document = _template(job, "Worker")
        main = template["spec"]["containers"][0]
        template["spec"]["containers"][0] = {key: value for key, value in main.items() if key not in _OF_THE_SERVER}
        template["spec"].pop("restartPolicy", None)
        return template, others


def without_operator(
    source: ForeignFile, documents: Sequence[Document], kinds: Kinds, settings: Settings, *, rehearsed: bool
) -> Job:
    """Returns the job that stands for the MPIJob among the documents. Raises ValueError with the reason if none can."""
    job, *others = sorted(copy.deepcopy(documents), key=lambda each: kind_key(each) != MPI_JOB)
    for each in others:
        if kind_key(each) in kinds or not (rehearsed or each["kind"] in _MOUNTABLE):
            raise ValueError(f"it comes with the {each['kind']} {names.name_of(each)}")
    if others and not rehearsed and source.defaults.get("unique-names") is False:
        raise ValueError("its other documents are to keep their names")
    launcher, worker = (_template(job, role)["spec"]["containers"][0] for role in ("Launcher", "Worker"))
    config_maps = {names.name_of(each): each for each in others if each["kind"] == "ConfigMap"}
    ignored = ["the image", *(f"{e['kind']} {names.name_of(e)}" for e in others if e["kind"] != "ConfigMap")]
    variables = container_environment(launcher, {}, f"{names.name_of(job)}-launcher", config_maps, ignored)
    script = _script(launcher, variables)
    line = read_mpirun_line(script, variables)
    nodes, processes = _shape(job, line)

    env = _pass_on(job, line, script, variables)
    if rehearsed:
        env = container_environment(worker, {}, f"{names.name_of(job)}-worker", config_maps, ignored) | env
        env = {name: value for name, value in env.items() if name not in ("PATH", "LD_LIBRARY_PATH")}
        settings = replace(settings, checkout=settings.checkout or Checkout())
    lines = [f"export {name}={shlex.quote(value)}" for name, value in env.items() if name.isidentifier()]
    command = line.rank_script()
    if folder := launcher.get("workingDir"):
        command = in_checkout(command, folder) if settings.checkout else f"cd {shlex.quote(folder)}\n{command}"

    # This machine has its MPI elsewhere than the image has.
    mpirun = source.defaults.get("mpirun") or (None if rehearsed else line.program)
    role = Role(nodes, "\n".join([*lines, command]))
    workload = AgentJob((role,), None, "mpi", processes, mpirun=mpirun, mpi_args=tuple(line.options))
    ignored += ["volumes"] if _template(job, "Worker")["spec"].get("volumes") else []
    note = (
        f"{source.file} runs under muster's own mpirun, as {nodes} node(s) of {processes} rank(s). "
        f"Each runs `{command.splitlines()[-1].removeprefix('exec ')}`. "
        f"Ignored: {', '.join(dict.fromkeys([*(ignored if rehearsed else []), *_left_out(job)]))}."
    )
    if not rehearsed:
        workload = MpiWorkers(
            **vars(workload) | {"image": worker.get("image")},
            documents=(job, *others),
            kinds=kinds,
            in_checkout=settings.checkout is not None,
            one_per_node=(source.nodes.min if source.nodes else layout_of(job, kinds).nodes(job)) >= nodes,
        )
    return Job(source.file, workload, Nodes(nodes, nodes), settings, notes=(note,))


def _template(job: Document, role: str) -> Document:
    template: Document = fields.get(job, f"spec.mpiReplicaSpecs.{role}.template")
    if not fields.get(template, "spec.containers"):
        raise ValueError(f"it has no {role} with a container")
    return template


def _script(launcher: Document, variables: Mapping[str, str]) -> str:
    """Returns the launcher's command as a shell script, after the kubelet has replaced $(NAME) in it."""

    def as_by_kubelet(found: re.Match[str]) -> str:
        return "$" if found[0] == "$$" else variables.get(found[1], found[0])

    written = [*(launcher.get("command") or []), *(launcher.get("args") or [])]
    if not written:
        raise ValueError("its launcher's command is left to the image")
    words = [re.sub(r"\$\$|\$\((\w+)\)", as_by_kubelet, str(each)) for each in written]
    at = find_script_index(words) if PurePosixPath(words[0]).name in SHELLS else None
    if at is None:
        return shlex.join(words)
    if words[at + 1 :]:
        raise ValueError("its launcher passes arguments to its script")
    return f"set {' '.join(words[1:at])}\n{words[at]}"


def _shape(job: Document, line: MpirunLine) -> tuple[int, int]:
    """Returns how many workers get ranks, and how many each gets. mpirun fills one's slots before the next one's."""
    workers = whole_number(job, "spec.mpiReplicaSpecs.Worker.replicas", 1)
    workers += bool(fields.get(job, "spec.runLauncherAsWorker"))
    workers = min(workers, line.hosts or workers)
    slots = line.per_node or whole_number(job, "spec.slotsPerWorker", 1)
    if not (workers and slots):
        raise ValueError("it has no worker with a slot")
    ranks = line.ranks or workers * slots
    by_node = "node" in line.options
    nodes = min(workers, ranks if by_node else -(-ranks // slots))
    if ranks % nodes or (not by_node and nodes > 1 and ranks < nodes * slots):
        raise ValueError(f"its {ranks} ranks would not be the same number on each of its workers")
    return nodes, ranks // nodes


def _pass_on(job: Document, line: MpirunLine, script: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns those of the launcher's `variables` that the ranks or their command see. MPICH passes all of them on.

    Those whose values only the cluster has are added to the Worker.
    """
    launcher, worker = (_template(job, role)["spec"]["containers"][0] for role in ("Launcher", "Worker"))
    everything = fields.get(job, "spec.mpiImplementation", "OpenMPI") != "OpenMPI"
    named = line.forwarded | set(re.findall(r"\$\{?(\w+)", script))

    def is_passed(name: str) -> bool:
        return everything or name in named or name.startswith("OMPI_MCA_")

    entries = [each for each in launcher.get("env") or [] if is_passed(each["name"]) and each["name"] not in variables]
    sources = launcher.get("envFrom") if everything or named - variables.keys() else None
    for key, added in {"env": entries, "envFrom": sources}.items():
        if added:
            worker[key] = [*(worker.get(key) or []), *added]
    return {name: value for name, value in variables.items() if is_passed(name)}


def _left_out(job: Document) -> list[str]:
    """Names what the file has beside its ranks, and what does not run without the operator."""
    pod = _template(job, "Launcher")["spec"]
    parts = {"init containers": pod.get("initContainers"), "further containers": pod["containers"][1:]}
    parts["volumes"] = pod.get("volumes")
    return ["the workers' command", *(f"the launcher's {name}" for name, value in parts.items() if value)]
