"""The name of a cluster that is made for each run."""

from __future__ import annotations

import json
from dataclasses import replace

from muster.config.model import ClusterConfig
from muster.context import RunContext
from muster.ownership import Owner


def is_per_run(cluster: ClusterConfig) -> bool:
    return "ephemeral" in cluster.options


def for_run(cluster: ClusterConfig, context: RunContext, suite: str = "") -> ClusterConfig:
    """Gives an `ephemeral` cluster its name: the same in all lanes of a suite's attempt, and another in a re-run.

    Lanes whose placeholders make different clusters get different names. A `name` in the file is only a hint.
    """
    if not is_per_run(cluster):
        return cluster
    owner = Owner(context.repo, context.run, context.attempt, suite, lane="")
    made_of = json.dumps(dict(cluster.options), sort_keys=True, default=str)
    name = owner.name(cluster.name, made_of, hint=cluster.options.get("name", cluster.name), limit=32)
    return replace(cluster, options={**cluster.options, "name": name})
