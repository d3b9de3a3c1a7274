"""Makes a Job of a batch script, for nodes that Slurm hands out."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from muster.agent.spec import Role
from muster.core.errors import BadInput, Place
from muster.jobfiles.sbatch import overriding, values
from muster.jobfiles.sbatch.directives import refusal
from muster.jobfiles.sbatch.overriding import Options
from muster.jobfiles.sbatch.script import BatchScript, guess_at, read_batch_script
from muster.model.job import AgentJob, ForeignFile, Job, Nodes

# With these, Slurm would start muster's own batch script in the container, where there is no srun.
_WHOLE_JOB_IN_CONTAINER = ("container", "container-image", "container-name")
_SUITES_KEYS = {"nodes": "nodes", "timeout": "time"}


class BatchJob(AgentJob):
    """A batch script. With `--local` it is only a shell script, which finds no srun."""

    def can_be_rehearsed(self) -> bool:
        return False


def read_batch_job(source: ForeignFile, of_node_type: Options, unset: Collection[str] = ()) -> Job | None:
    """Returns None if the file is no batch script. Raises BadInput.

    `of_node_type` wins over its options, and the node type turns off those in `unset`.
    """
    beaten = overriding.beaten_by(of_node_type) | set(unset)
    overridden = beaten | {option for key, option in _SUITES_KEYS.items() if key in source.defaults}
    if not (script := read_batch_script(source.file, source.text, overridden=overridden)):
        return None
    for option in script.passed_on:
        if option.name in _WHOLE_JOB_IN_CONTAINER:
            message = f"`--{option.name}` would put muster itself into the container. Move it to the script's srun"
            raise refusal(source.file, option.line, message)
    nodes = replace(source.nodes, elastic=False) if source.nodes else script.nodes
    # Without --nodes, the options that are beaten may be all that gave their number.
    if not (source.nodes or script.value("nodes")):
        with suppress(BadInput):
            as_written = read_batch_script(source.file, source.text, overridden=overridden - overriding.GPUS)
            nodes = as_written.nodes if as_written and as_written.nodes.min == as_written.nodes.max else nodes
    working_directory = _folder_in_checkout(script.value("chdir") or ".")
    if working_directory and not (source.settings.setup or (source.root / working_directory).is_dir()):
        message = f"`--chdir` names {working_directory}, and the checkout has no such folder"
        line = script.line_of("chdir")
        raise refusal(source.file, line, f"{message}. Commit a file in it, or make it in the suite's `setup`")
    settings = replace(
        source.settings,
        timeout=script.time_limit_seconds or source.settings.timeout,
        env={**dict(_variables(source.file, script)), **source.settings.env},
        working_directory=working_directory or ".",
    )
    notes = list(script.notes)
    if not working_directory:
        notes.append(f"{source.file}: `--chdir` is left out, since it is no folder of the checkout.")
    if lost := sorted({each.name for each in script.options if overriding.remainder(each, beaten) != each}):
        notes.append(f"{source.file}: the node type wins over {', '.join(f'`--{name}`' for name in lost)}.")
    if script.gpus_per_node and "gpus" not in beaten:
        notes.append(f"{source.file}: muster checks that the GPUs are there only if the node type has `gpus`.")
    role = Role(nodes.max, script=source.text, argv=[source.file, *source.defaults.get("args", ())])
    request = _request(source.file, script, nodes, of_node_type, sets_nodes=bool(source.nodes))
    origins = tuple(
        (each.name, f"`{each}` is from {Place(source.file, each.line)}.{guess_at(each)}")
        for each in script.passed_on
        if str(each) in request
    )
    nodes = replace(nodes, request=request, origins=origins)
    return Job(source.file, BatchJob((role,), launcher="batch", processes=1), nodes, settings, tuple(notes))


def _request(
    file: str, script: BatchScript, nodes: Nodes, of_node_type: Options, *, sets_nodes: bool
) -> tuple[str, ...]:
    """Returns sbatch's options for the script's nodes, in an order that is the same for scripts of one shape."""
    # Even where it is beaten, since it decides how the node type's GPUs are asked for.
    own = {each.name: each.value for each in script.options if each.name == "gpus-per-node"}
    own |= {each.name: each.value for each in script.passed_on if each.name != "time"}
    with suppress(KeyError, ValueError):  # Slurm refuses a bad value
        own["ntasks-per-node"] = str(values.count(of_node_type["ntasks-per-node"] or ""))
    if nodes.min == nodes.max:
        own |= dict(_scaled_totals(script, own, nodes.max)) if sets_nodes else {}
        own["nodes"] = str(nodes.max)
    elif sets_nodes:
        own["nodes"] = f"{nodes.min}-{nodes.max}"
    tasks_per_node = values.count(own.get("ntasks-per-node") or "1")
    if "ntasks" in own and "ntasks-per-node" not in own:
        tasks_per_node = math.ceil(values.count(own["ntasks"] or "") / nodes.max) if nodes.min == nodes.max else 0
    merged = overriding.overlay(own, of_node_type, tasks_per_node or None)
    cpus = of_node_type.get("mincpus") or ""
    if cpus.isdecimal() and tasks_per_node > int(cpus) and "overcommit" not in merged:
        message = (
            f"this is {tasks_per_node} tasks on each node, and the node type's `cpu` is {cpus}. "
            f"Raise `cpu`, or run fewer tasks: give the node type `sbatch-args: [--ntasks-per-node={cpus}]`"
        )
        raise refusal(file, script.line_of("ntasks-per-node", "ntasks"), message)
    return tuple(overriding.as_arguments(sorted(merged.items())))


def _scaled_totals(script: BatchScript, own: Options, nodes: int) -> Iterator[tuple[str, str]]:
    """Yields the job's totals for another number of nodes than the script's, so that each keeps its share."""
    written, per_node = script.value("nodes") or "", own.get("ntasks-per-node")
    for name in own.keys() & {"ntasks", "gpus"}:
        kind, colon, total = (own[name] or "").rpartition(":")
        if name == "ntasks" and per_node:
            yield name, str(values.count(per_node) * nodes)
        elif written.isdecimal() and int(written) and total.isdecimal():
            yield name, f"{kind}{colon}{math.ceil(int(total) / int(written)) * nodes}"


def _variables(file: str, script: BatchScript) -> Iterator[tuple[str, str]]:
    """Yields the variables that sbatch would set from options that the allocation does not get."""
    yield "SLURM_JOB_NAME", script.value("job-name") or posixpath.basename(file)
    for entry in (script.value("export") or "").split(","):
        name, equals, value = entry.partition("=")
        if equals and name:
            yield name, value


def _folder_in_checkout(path: str) -> str | None:
    path = posixpath.normpath(path)
    return None if path.startswith(("/", "~")) or path.split("/")[0] == ".." or "$" in path else path
