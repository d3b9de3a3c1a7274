"""Asking GitHub whether a run's attempt is over."""

from __future__ import annotations

import http.client
import json
import os
import urllib.request

from muster import console, ownership
from muster.ownership import Tags


class GitHubRuns:
    """Whatever GitHub does not report as completed is alive: also a run that it does not know, or any error."""

    def __init__(self) -> None:
        self._token = os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN")
        self._repository = os.environ.get("GITHUB_REPOSITORY")
        self._api = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
        self._answers: dict[tuple[str, str], bool] = {}

    def ended(self, tags: Tags) -> bool:
        run, attempt = tags.get(ownership.RUN, ""), tags.get(ownership.ATTEMPT, "")
        if not (self._token and self._repository and run.isdigit() and attempt.isdigit()):
            return False
        if (run, attempt) not in self._answers:
            self._answers[run, attempt] = self._ask(run, attempt)
        return self._answers[run, attempt]

    def _ask(self, run: str, attempt: str) -> bool:
        request = urllib.request.Request(
            f"{self._api}/repos/{self._repository}/actions/runs/{run}/attempts/{attempt}",
            headers={"Accept": "application/vnd.github+json"},
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urllib.request.urlopen(request, timeout=20) as reply:
                return bool(json.load(reply)["status"] == "completed")
        except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
            console.warning(f"run {run} counts as alive, since GitHub does not say ({error}). Is `actions: read` set?")
            return False
