"""Checks a config against its clusters, without creating anything."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from muster.core.errors import MusterError
from muster.core.github_name import github_name
from muster.model.plan import Cell
from muster.model.provider import (
    OWNER_ID,
    REPOSITORY,
    REPOSITORY_ID,
    REPOSITORY_WITH_IDS,
    Diagnosis,
    Provider,
    RegistryOpener,
)
from muster.model.registry import known, open_provider
from muster.plan.clusters import ClusterTarget
from muster.plan.registries import registry_uses
from muster.run.deletion.sweep import GitHubRuns, Sweep

_LEFTOVERS_SECONDS = 30
# The name too, since a token spells it with GitHub's capitals, and a remote's address need not.
_AS_VARIABLES = r'"GITHUB_REPOSITORY=\(.full_name) GITHUB_REPOSITORY_OWNER_ID=\(.owner.id) GITHUB_REPOSITORY_ID=\(.id)"'


def has_much_to_check(target: ClusterTarget) -> bool:
    """Says whether the cluster's jobs need more than this machine's own programs."""
    return known()[target.cluster.provider].remote or any(each.container for each in target.node_types)


def validate(target: ClusterTarget) -> None:
    """Raises BadInput if the provider refuses the keys of the cluster or of one of its node types."""
    for node_type in target.node_types:
        known()[target.cluster.provider].validate(target.cluster, node_type)


def examine(target: ClusterTarget, repo: str) -> list[Diagnosis]:
    """Returns the lines of `muster doctor` for one cluster."""
    try:
        validate(target)
        provider = open_provider(target.cluster)
        checks = provider.checks(target.node_types)
    except MusterError as error:
        return [Diagnosis("set-up", False, str(error))]
    return [*checks, _leftovers(provider, repo)] if all(each.passed for each in checks) else checks


def _leftovers(provider: Provider, repo: str) -> Diagnosis:
    sweep = Sweep(provider, repo, ended=GitHubRuns().ended, dry_run=True)
    try:
        sweep.run(wait=False, seconds=_LEFTOVERS_SECONDS)
    except MusterError as error:
        return Diagnosis("leftovers", False, str(error))
    if sweep.doomed:
        lines = [f"{name}: {why}" for name, why in sweep.doomed.items()]
        return Diagnosis("leftovers", False, "\n".join([*lines, "`muster sweep` deletes them."]))
    return Diagnosis("leftovers", True, f"none; in use: {', '.join(sorted(sweep.spared))}" if sweep.spared else "none")


def guide(target: ClusterTarget, cells: Sequence[Cell], root: Path) -> dict[str, str]:
    """Returns {title: text} of the policies and roles that the cluster needs, also for the images of `cells`."""
    provider = open_provider(target.cluster)
    sections = provider.setup_guide(target.node_types)
    if isinstance(provider, RegistryOpener):
        for use in registry_uses(target.cluster, cells):
            sections |= provider.registry_guide(use, target.node_types)
    return _with_repository(sections, github_name(root) or REPOSITORY)


def _with_repository(sections: dict[str, str], name: str) -> dict[str, str]:
    """Fills in the repository's name and ids, and adds a section on how to find those that are not known here."""
    owner, _, repository = name.partition("/")
    owner_id = os.environ.get("GITHUB_REPOSITORY_OWNER_ID") or OWNER_ID
    repository_id = os.environ.get("GITHUB_REPOSITORY_ID") or REPOSITORY_ID
    values = {
        REPOSITORY_WITH_IDS: f"{owner}@{owner_id}/{repository}@{repository_id}",
        REPOSITORY: name,
        OWNER_ID: owner_id,
        REPOSITORY_ID: repository_id,
    }
    placeholders = re.compile(rf"\b(?:{'|'.join(values)})\b")
    filled = {title: placeholders.sub(lambda found: values[found[0]], text) for title, text in sections.items()}
    left = "\n".join(filled.values())
    if unknown := [each for each in (REPOSITORY, OWNER_ID, REPOSITORY_ID) if re.search(rf"\b{each}\b", left)]:
        filled[f"Not known here: {', '.join(unknown)}. This prints the above with GitHub's values"] = (
            f"env $(gh api repos/{name} --jq '{_AS_VARIABLES}') \\\n  muster doctor --setup"
        )
    return filled
