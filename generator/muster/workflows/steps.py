"""Writes a workflow's steps, works out the secrets and rights that they need, and lists what it was generated for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from muster.model import registry
from muster.model.config import ClusterConfig, Suite, is_per_run
from muster.model.plan import Cell
from muster.model.registry import Login
from muster.plan import needs
from muster.plan.parts import room_for_shards
from muster.workflows import pins
from muster.workflows.document import Commented, expression, without_empty

Step = dict[str, Any]

# Long enough for installing muster, reading a config and merging results.
SHORT_MINUTES = 20
# muster waits for this long until a pool is gone, and then as long again for a cluster.
_DELETE_MINUTES = 60


@dataclass(frozen=True)
class Permissions:
    """The secrets and the rights of GitHub's job token that a step is given."""

    # {environment variable: name of the secret}
    secrets: Mapping[str, str]
    oidc: bool
    # The job token's right to GitHub's own registry.
    packages: str | None = None

    @classmethod
    def of(cls, logins: Sequence[Login], job_secrets: Iterable[str] = ()) -> Permissions:
        """Merges what the logins and the job's own secrets need.

        Where two secrets want one variable, each goes by its own name, which providers read first.
        """
        own = {name: name for name in job_secrets}
        wanted = {*own.items(), *(pair for login in logins for pair in login.secrets.items())}
        variables = [variable for variable, _ in wanted]
        secrets = {}
        for variable, name in sorted(wanted):
            is_shared = variables.count(variable) > 1
            secrets[name if is_shared else variable] = name
        return cls(dict(sorted((secrets | own).items())), any(login.oidc for login in logins))

    def env(self) -> dict[str, str]:
        return {variable: expression(f"secrets.{name}") for variable, name in self.secrets.items()}


def lanes_at_once(suite: Suite, cells: Sequence[Cell]) -> int | None:
    """Returns how many of a suite's lanes a workflow may run side by side, or None for all."""
    return 1 if registry.must_take_turns(clusters_of(cells)) else suite.max_parallel or room_for_shards(cells)


def clusters_of(cells: Iterable[Cell]) -> list[ClusterConfig]:
    """Returns the cells' distinct clusters. Placeholders can make several clusters of one name."""
    clusters: list[ClusterConfig] = []
    for cell in cells:
        if cell.cluster not in clusters:
            clusters.append(cell.cluster)
    return clusters


def remote_clusters(clusters: Iterable[ClusterConfig]) -> list[ClusterConfig]:
    """Returns the clusters whose jobs outlive the runner."""
    return [cluster for cluster in clusters if registry.known()[cluster.provider].remote]


def extras(clusters: Iterable[ClusterConfig]) -> list[str]:
    """Returns the extras of muster's package that these clusters' providers need installed."""
    return sorted({extra for cluster in clusters if (extra := registry.known()[cluster.provider].extra)})


def logins(clusters: Iterable[ClusterConfig]) -> list[Login]:
    return [registry.known()[cluster.provider].login(cluster) for cluster in clusters]


def extras_to_run(cells: Sequence[Cell]) -> list[str]:
    """Returns the extras for the cells' clusters, and for those whose logins open their registries."""
    return extras([*clusters_of(cells), *needs.login_clusters(cells)])


def to_build(cells: Sequence[Cell]) -> Permissions:
    """Returns what a step needs to build and push the cells' images."""
    return _with_images(cells, [], packages="write")


def to_reach(cells: Sequence[Cell]) -> Permissions:
    """Returns what a step needs to log in to the cells' clusters."""
    return Permissions.of(logins(clusters_of(cells)))


def to_prepare(cells: Sequence[Cell]) -> Permissions:
    """Returns what a step needs to run `prepare` on the cells' clusters."""
    return _with_images(cells, [*logins(clusters_of(cells)), *needs.prepare_logins(cells)])


def to_run(cells: Sequence[Cell]) -> Permissions:
    """Returns what a lane needs. That includes the secrets of `prepare`, since in a re-run it prepares its cluster."""
    names = {name for cell in cells for name in cell.job.settings.secrets.values()}
    return _with_images(cells, [*logins(clusters_of(cells)), *needs.prepare_logins(cells)], names)


def to_delete(cells: Sequence[Cell]) -> Permissions:
    """Returns what a step needs to delete the cells' nodes and run `teardown`."""
    return Permissions.of([*logins(clusters_of(cells)), *needs.teardown_logins(cells)])


def _with_images(
    cells: Sequence[Cell], others: Sequence[Login], job_secrets: Iterable[str] = (), packages: str = "read"
) -> Permissions:
    all_logins = [*others, *needs.build_logins(cells)]
    if not needs.uses_ghcr(cells):
        return Permissions.of(all_logins, job_secrets)
    return replace(Permissions.of(all_logins, [*job_secrets, "GITHUB_TOKEN"]), packages=packages)


def delete_minutes(cells: Sequence[Cell]) -> int:
    """Returns the timeout of a job that deletes the cells' pools, and any cluster that was made for the run."""
    waits = 2 if any(is_per_run(cell.cluster) for cell in cells) else 1
    return waits * _DELETE_MINUTES + math.ceil(needs.phase_seconds(cells, "teardown") / 60) + SHORT_MINUTES


def step(
    name: str,
    uses: str | Commented,
    inputs: Mapping[str, Any] | None = None,
    *,
    id: str = "",
    when: str = "",
    access: Permissions | None = None,
    more: Mapping[str, Any] | None = None,
) -> Step:
    """Returns a step that uses an action. `when` is its `if`, and `more` holds any further keys."""
    head = {"name": name, "id": id, "if": when, **(more or {}), "uses": uses}
    return without_empty(head | {"with": without_empty(inputs or {}), "env": access.env() if access else None})


def checkout(options: Mapping[str, Any] | None = None, when: str = "") -> Step:
    return step("Check out", pins.CHECKOUT, {"persist-credentials": False, **(options or {})}, when=when)


def permissions(access: Permissions | None = None) -> dict[str, str | Commented]:
    """Returns a job's `permissions`: reading the repository, and what `access` adds to that."""
    granted: dict[str, str | Commented] = {"contents": "read"}
    if access and access.oidc:
        granted["id-token"] = Commented("write", "to log in to the cloud without a stored key")
    if access and access.packages:
        granted["packages"] = Commented(access.packages, "for the run's images")
    return granted


def inventory(cells: Sequence[Cell]) -> list[str]:
    """Returns a line for each cell, provider, secret, permission, job and checkout option that the workflow needs."""
    needed = to_run(cells)
    return [
        *(f"cell {cell.id}" for cell in cells),
        *sorted({f"provider {cluster.provider}" for cluster in remote_clusters(clusters_of(cells))}),
        *(
            f"secret {name}" + ("" if name == variable else f" as {variable}")
            for variable, name in needed.secrets.items()
        ),
        *(["permission id-token"] if needed.oidc else []),
        *(["permission packages"] if needed.packages else []),
        *(f"job {name}" for name in earlier_jobs(cells)),
        *(f"checkout {name}" for name in checkout_options(cells)),
    ]


def earlier_jobs(cells: Sequence[Cell]) -> list[str]:
    """Returns the names of the jobs between `plan` and `test`."""
    wanted = {
        "images": bool(needs.builds_of(cells)),
        "cluster": needs.may_create_cluster(cells),
        "prepare": needs.has_prepare_steps(cells),
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def checkout_options(cells: Sequence[Cell]) -> dict[str, str | int | bool]:
    """Returns the inputs that make actions/checkout fetch what these cells' jobs need."""
    wanted = [cell.job.settings.checkout for cell in cells if cell.job.settings.checkout]
    options: dict[str, str | int | bool] = {}
    if any(each.git for each in wanted):
        options["fetch-depth"] = 0
    if any(each.submodules for each in wanted):
        options["submodules"] = "recursive"
    if any(each.lfs for each in wanted):
        options["lfs"] = True
    return options
