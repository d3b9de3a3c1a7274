"""What a lane would send to its cloud and its cluster."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from muster import console
from muster.config.model import LOCAL_CLUSTER
from muster.console.text import one_line
from muster.context import RunContext
from muster.plan.model import Lane
from muster.providers import open_provider
from muster.providers.protocol import Shape
from muster.steps.lane import runs_on_runner
from muster.steps.launches import build_launch, existing_nodes, job_name, owner_of


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", console.masked(data), "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(lane: Lane, context: RunContext, root: Path) -> str:
    console.mask(os.environ.get(name, "") for cell in lane.cells for name in cell.job.settings.secrets.values())
    parts = []
    for title, document in _documents(lane, context, root):
        plain = json.loads(json.dumps(document, default=str))  # no tuples, and no aliases for shared parts
        parts.append(f"---\n# {one_line(title)}\n{yaml.dump(plain, Dumper=_Dumper, sort_keys=False, width=120)}")
    return "".join(parts)


def _documents(lane: Lane, context: RunContext, root: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    provider, owner, now = open_provider(lane.cluster), owner_of(lane, context), time.time()
    placement = existing_nodes(lane.cells[0])
    if provider.pools is not None and lane.node_type.machines:
        requests = provider.pools.requests(Shape(lane.node_type, lane.cells[0].job.nodes), owner, now)
        placement = requests[0].placement
        for number, request in enumerate(requests, 1):
            yield f"{lane.id}: pool, choice {number} of {len(requests)}: {request.description}", request.body
    for submission, cell in enumerate(lane.cells):
        name = job_name(cell, owner, submission)
        launch = build_launch(cell, owner, placement, name=name, now=now, token="", root=root, folder=Path())
        for document in (open_provider(LOCAL_CLUSTER) if runs_on_runner(cell) else provider).render(launch):
            yield cell.id, document
