"""A provider whose cluster muster can set up to stay, and take down again. Sweep leaves such a cluster alone."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from muster.config.model import NodeType
from muster.ownership import Owner


@runtime_checkable
class WholeCluster(Protocol):
    """Both methods wait until they are done, and are safe to repeat."""

    parts: tuple[str, ...]

    def up(self, owner: Owner, node_types: Sequence[NodeType]) -> None:
        """Brings about whatever is missing."""

    def down(self, owner: Owner, keep: Collection[str] = ()) -> None:
        """Removes what muster made, but for the `parts` in `keep`. Goes on past a failure, and then raises."""
