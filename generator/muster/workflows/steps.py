"""The pieces that the jobs of all generated workflows are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from muster.workflows import pins
from muster.workflows.access import Access
from muster.workflows.document import Commented, given

Step = dict[str, Any]

# Long enough for installing muster, reading a config and merging results.
SHORT_MINUTES = 20
# muster waits for up to an hour until a pool is gone.
DELETE_MINUTES = 75


def step(
    name: str,
    uses: str | Commented,
    inputs: Mapping[str, Any] | None = None,
    *,
    id: str = "",
    when: str = "",
    access: Access | None = None,
    more: Mapping[str, Any] | None = None,
) -> Step:
    head = {"name": name, "id": id, "if": when, **(more or {}), "uses": uses}
    return given(head | {"with": given(inputs or {}), "env": access.env() if access else None})


def checkout(options: Mapping[str, Any] | None = None, when: str = "") -> Step:
    return step("Check out", pins.CHECKOUT, {"persist-credentials": False, **(options or {})}, when=when)


def permissions(access: Access | None = None) -> dict[str, str | Commented]:
    granted: dict[str, str | Commented] = {"contents": "read"}
    if access and access.oidc:
        granted["id-token"] = Commented("write", "to log in to the cloud without a stored key")
    return granted
