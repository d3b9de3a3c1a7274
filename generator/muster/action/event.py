"""Reads what started the workflow, and refuses a run that could not test the change or return its results."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from muster.core import console
from muster.core.errors import BadInput
from muster.core.git import git_value, try_git


def payload() -> dict[str, Any]:
    """Returns the event that started the workflow."""
    file = os.environ.get("GITHUB_EVENT_PATH")
    return dict(json.loads(Path(file).read_bytes())) if file else {}


def pull_request() -> dict[str, Any]:
    """Returns the event's pull request, which is empty on other events."""
    return payload().get("pull_request") or {}


def merged_base(root: Path) -> str | None:
    """Returns the commit that the pull request's head is merged into, or None if the checkout is not that merge.

    The event's own `base.sha` can be older than this commit.
    """
    parents = _parents(root)
    return parents[0] if parents[1:] == [pull_request().get("head", {}).get("sha")] else None


def _parents(root: Path) -> list[str]:
    # Unlike `rev-parse`, this names the parents in a shallow clone too.
    headers = git_value(root, "cat-file", "commit", "HEAD").partition("\n\n")[0].splitlines()
    return [line.removeprefix("parent ") for line in headers if line.startswith("parent ")]


def refuse_merge_of_another_head(root: Path) -> None:
    """Raises BadInput if the checkout is a merge of another commit than the one that the run reports on.

    GitHub makes the merge in the background, so it can be that of an earlier or a later push.
    """
    request = pull_request()
    head, merged = request.get("head", {}).get("sha"), _parents(root)[1:]
    if head and merged and not request.get("merged") and head not in (*merged, git_value(root, "rev-parse", "HEAD")):
        raise BadInput(
            f"this run is for commit {head}, but GitHub's merge is of {merged[0]}. A re-run would get the same merge, "
            "so start a new one: push again, add the suite's label again, or reopen the pull request"
        )


def changed_files(root: Path) -> list[str] | None:
    """Returns the files that a pull request changes.

    On other events, and where git cannot tell, it returns None, which selects every cell.
    """
    if not pull_request():
        return None
    base = merged_base(root) or pull_request().get("base", {}).get("sha", "")
    names = try_git(root, "diff", "--name-only", "--no-renames", "--relative", "-z", base, "HEAD", "--")
    if names is None:
        console.warning("the pull request's base is not in the checkout, so `paths` cannot narrow this run")
        return None
    return [name for name in names.split("\0") if name]


def refuse_untested_change(root: Path) -> None:
    """Raises BadInput if the run would report on a pull request while it tests only that request's base."""
    if os.environ.get("GITHUB_EVENT_NAME") != "pull_request_target" or pull_request().get("merged"):
        return
    # A workflow may check the change out into a folder of the base.
    if not any(_holds_the_head(each) for each in (root, *(found.parent for found in root.glob("*/.git")))):
        raise BadInput(
            "`pull_request_target` checks out the base, and this checkout does not hold the pull request's head, so "
            "the run would not test its changes; start the workflow on `pull_request`, or check out that head"
        )


def _holds_the_head(checkout: Path) -> bool:
    """Says whether the checkout is the pull request's head, a merge or descendant of it, or has its files."""
    head = pull_request().get("head", {}).get("sha", "")
    questions = (("merge-base", "--is-ancestor", head, "HEAD"), ("diff", "--quiet", head, "--"))
    return bool(merged_base(checkout)) or any(try_git(checkout, *each) is not None for each in questions)


def refuse_enterprise_server() -> None:
    """Raises BadInput on a server that the artifact actions refuse, by the rule that they go by."""
    host = urlsplit(os.environ.get("GITHUB_SERVER_URL") or "https://github.com").hostname or ""
    if host != "github.com" and not host.endswith((".ghe.com", ".localhost")):
        raise BadInput(
            f"{host} is a GitHub Enterprise Server, where the artifact actions of a generated workflow do not work, so "
            "no result would reach the gate. Use the root action in a workflow of your own (docs/workflows.md)"
        )
