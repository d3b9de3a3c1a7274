"""A workspace's run history: each job's status, children, logs and files.

The SDK's `jobs.stream` is of no use here: it follows rank 0 alone, and fails on jobs that have a default output.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import quote

from muster.errors import TryAgain
from muster.providers.azureml.arm import Arm, error_text, properties
from muster.providers.azureml.setup import Setup

# What has ended for good. A job that is Paused or NotResponding may still hold its nodes.
OVER = ("Completed", "Failed", "Canceled")
ENDED = (*OVER, "NotResponding", "Paused")
_BLOCK = 4 << 20


@dataclass(frozen=True)
class Run:
    """`logs` is {path: signed address}. Once it has ended, they are complete."""

    id: str
    status: str
    error: str
    warnings: str
    logs: Mapping[str, str]

    @property
    def ended(self) -> bool:
        return self.status in ENDED


class History:
    def __init__(self, arm: Arm, setup: Setup) -> None:
        self._arm, self._setup = arm, setup

    @cached_property
    def _base(self) -> str:
        discovery = properties(self._arm.get(self._setup.workspace_id)).get("discoveryUrl")
        services = self._arm.get(discovery) if discovery else None
        if not services:
            raise TryAgain(f"the workspace {self._setup.workspace} does not say where its run history is")
        return f"{services['api'].rstrip('/')}/history/v1.0{self._setup.workspace_id}"

    def run(self, run_id: str) -> Run | None:
        if not (details := self._arm.get(f"{self._base}/runs/{quote(run_id)}/details")):
            return None
        error, warnings = error_text(details.get("error")), error_text(details.get("warnings"))
        return Run(run_id, details.get("status") or "NotStarted", error, warnings, details.get("logFiles") or {})

    def children(self, run_id: str) -> dict[str, str]:
        """{id: display name}, oldest first."""
        listed = self._arm.pages(f"{self._base}/runs/{quote(run_id)}/children")
        ordered = sorted(listed, key=lambda each: (each.get("createdUtc") or "", each["runId"]))
        return {each["runId"]: each.get("displayName") or each["runId"] for each in ordered}

    def files(self, experiment: str, run_id: str, folder: str) -> dict[str, str]:
        """{path: signed address} of the job's uploaded files under `folder`."""
        address = f"{self._base}/experiments/{quote(experiment)}/runs/{quote(run_id)}/artifacts/prefix/contentinfo"
        return {each["path"]: each["contentUri"] for each in self._arm.pages(address, path=folder)}

    def read(self, address: str, offset: int = 0) -> Iterator[bytes]:
        """What a file holds so far, from `offset`."""
        while block := self._arm.read(address, offset, _BLOCK):
            yield block
            if len(block) < _BLOCK:
                return
            offset += len(block)
