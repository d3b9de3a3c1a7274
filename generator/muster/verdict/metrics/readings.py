"""Reads a metric on each rank or node whose word counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from muster.agent import events
from muster.verdict.evidence import Evidence
from muster.verdict.metrics.in_files import number_at
from muster.verdict.metrics.in_logs import last_number
from muster.verdict.metrics.numbers import NoNumber
from muster.verdict.metrics.rules import Rule


@dataclass
class Readings:
    """What was found of one metric. `values` are by rank, container or node. The others read well after its name."""

    values: dict[str, float] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    # Why a value may have been lost.
    doubts: list[str] = field(default_factory=list)


def read(rule: Rule, evidence: Evidence, nodes: Mapping[int, Path]) -> Readings:
    """Reads the metric wherever it is. One rank or node is enough, as often only one reports. `nodes` are folders."""
    found = _in_logs(rule, evidence, nodes) if rule.log else _in_files(rule, evidence, nodes)
    if not evidence.job.has_controller and (lost := evidence.deciding_nodes() - evidence.collected):
        found.doubts.append(f"is not known: the last output and files of node {min(lost)} did not arrive")
    return found


def _in_logs(rule: Rule, evidence: Evidence, nodes: Mapping[int, Path]) -> Readings:
    found = Readings()
    cut = {(each.node, each.log) for each in evidence.all(events.LogCut)}
    for place, (node, log) in _deciding_logs(evidence).items():
        if (node, log) in cut:
            found.doubts.append(f"is not known: the log of {place} has lost lines, which may have held the last match")
        elif node in nodes and (nodes[node] / log).is_file():
            try:
                if (value := last_number(nodes[node] / log, rule.log)) is not None:
                    found.values[place] = value
            except NoNumber as error:
                found.faults.append(f"{error} ({place})")
    if not (found.values or found.faults or found.doubts):
        found.faults.append(f"is missing: no line of the logs matches /{rule.log}/")
    return found


def _deciding_logs(evidence: Evidence) -> dict[str, tuple[int, str]]:
    """Returns {rank or container: (node, log)}. What an abandoned round or a replaced pod printed is not the result."""
    ranks = sorted(evidence.deciding_ranks(), key=lambda each: (each.rank, each.time))
    logs = {f"rank {each.rank}": (each.node, each.log) for each in ranks}
    logs |= {f"the service on node {each.node}": (each.node, each.log) for each in evidence.all(events.ServiceEnded)}
    starts = evidence.all(events.ContainerStarted)
    ends = {(each.node, each.name) for each in evidence.all(events.ContainerEnded)}
    excused = evidence.excused_containers()
    deleted = {(each.node, each.name) for each in evidence.all(events.ContainerStopped) if each.deleted}
    finished = {each.place for each in starts if (each.node, each.name) in ends - excused and each.place}
    for each in starts:
        key = (each.node, each.name)
        is_replaced = key in deleted and key not in ends and each.place in finished
        if each.role != "companion" and key not in excused and not is_replaced:
            logs[each.name] = (each.node, each.log)
    return logs


def _in_files(rule: Rule, evidence: Evidence, nodes: Mapping[int, Path]) -> Readings:
    found, absence = Readings(), f"is missing: no node has the file {rule.file}"
    by_node = evidence.by_node(events.FilesGathered)
    for node in sorted(evidence.nodes_with_outputs()):
        gathered = by_node[node]
        if any(rule.file in each.left_out for each in gathered):
            found.doubts.append(f"is not known: {rule.file} was left out of node {node}'s files")
        elif any(rule.file in each.untouched for each in gathered):
            absence = f"is missing: {rule.file} was there before the job started, and the job did not write it"
        elif node in nodes and (nodes[node] / "outputs" / rule.file).exists():
            try:
                found.values[f"node {node}"] = number_at(nodes[node] / "outputs", rule.file, rule.key)
            except NoNumber as error:
                found.faults.append(f"{error} (node {node})")
    if not (found.values or found.faults or found.doubts):
        found.faults.append(absence)
    return found
