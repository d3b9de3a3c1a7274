"""Describes a launch for `muster render`, where the platform is sent no document of its own."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from muster.model.backend import Launch

_SHOWN = (
    *("min_nodes", "max_nodes", "processes", "launcher", "mpirun", "mpi_args", "python", "packages"),
    *("setup", "serve", "ready", "env", "timeout"),
)


def shown_job(kind: str, launch: Launch) -> dict[str, Any]:
    spec = asdict(launch.spec)
    roles = [{key: value for key, value in role.items() if value} for role in spec["roles"]]
    shown = {key.replace("_", "-"): spec[key] for key in _SHOWN if spec[key]}
    secrets = {"secrets": list(spec["secrets"])} if spec["secrets"] else {}
    return {"kind": kind, "name": launch.name, **shown, **secrets, "roles": roles}
