"""Works out a batch script's nodes and GPUs from the values of its options, which have been checked."""

from __future__ import annotations

import math
from collections.abc import Mapping

from muster.jobfiles.sbatch import values
from muster.model.job import Nodes


class Shape:
    """What the options ask for. A number that they do not give is 0."""

    def __init__(self, given: Mapping[str, str]) -> None:
        def count(name: str) -> int:
            return values.count(given[name]) if name in given else 0

        def gpus(name: str) -> int:
            return values.gpus(given.get(name, ""))

        def among(name: str) -> int:
            return values.gpus_among_resources(given.get(name, "")) or 0

        self._range = values.node_range(given["nodes"]) if "nodes" in given else None
        self._named_nodes = values.host_count(given.get("nodelist", ""))
        self._tasks_per_node = count("ntasks-per-node")
        self._gpus = gpus("gpus")
        self._gpus_per_task = gpus("gpus-per-task") or among("tres-per-task")
        self._gpus_per_node = (
            gpus("gpus-per-node") or among("gres") or gpus("gpus-per-socket") * count("sockets-per-node")
        )
        self._tasks = count("ntasks") or (self._gpus_per_task and self._gpus // self._gpus_per_task)
        self._gpus = self._gpus or self._tasks * self._gpus_per_task
        if tasks_per_gpu := count("ntasks-per-gpu") or count("ntasks-per-tres"):
            self._gpus = self._gpus or math.ceil(self._tasks / tasks_per_gpu)

    def nodes(self) -> Nodes:
        """Returns a range where the number depends on how large the nodes are, and how full."""
        needed = max(self._needed_nodes() or 0, self._named_nodes)
        least, most = self._range or (needed or 1, needed or self._tasks or self._gpus)
        # Slurm gives out no node that would have no task, or none of the job's GPUs.
        most = min(most, self._tasks or most, max(least, self._gpus or most))
        return Nodes(min(max(least, needed), most), most)

    def _needed_nodes(self) -> int | None:
        if self._tasks and self._tasks_per_node:
            return math.ceil(self._tasks / self._tasks_per_node)
        if self._gpus and self._gpus_per_node:
            return math.ceil(self._gpus / self._gpus_per_node)
        return 1 if (self._tasks or self._gpus) <= 1 else None

    def gpus_per_node(self, nodes: Nodes) -> int | None:
        """Returns None if the script asks for none, or for a total that Slurm is free to spread unevenly."""
        if self._gpus_per_node:
            return self._gpus_per_node
        if self._gpus_per_task and not self._tasks:
            return self._gpus_per_task * (self._tasks_per_node or 1)
        if not self._gpus or nodes.min != nodes.max:
            return None
        is_even = nodes.max in (1, self._gpus) or (
            self._gpus_per_task and self._tasks == nodes.max * (self._tasks_per_node or 1)
        )
        return self._gpus // nodes.max if is_even else None
