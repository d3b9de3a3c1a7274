"""A stand-in for the part of GitHub's REST API that lists artifacts and describes runs.

The fields are those of `artifact` and `workflow-run` in GitHub's OpenAPI description (@octokit/openapi-types 30).
"""

import re

from tests.clouds.standins.serving import Reply, Server
from tests.support.act import GITHUB_REPOSITORY, REPOSITORY_ID

TOKEN = "job-token"


class RestApi:
    def __init__(self):
        self.runs, self.artifacts, self.is_readable = {}, [], True
        self._server = Server(self._answer)
        self.url = self._server.url

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.close()

    def add_run(self, artifacts, head, **fields):
        """Adds a run that began after the others. Unless `fields` say otherwise, it is suite s's, and has passed."""
        id, repository = 100 + len(self.runs), {"id": int(REPOSITORY_ID)}
        self.runs[id] = {
            "id": id,
            "path": ".github/workflows/muster-s.yml",
            "event": "pull_request",
            "head_sha": head,
            "repository": repository,
            "head_repository": repository,
            "run_started_at": f"2026-01-01T00:00:{len(self.runs):02}Z",
            "status": "completed",
            "conclusion": "success",
        } | fields
        self.artifacts += [{"name": name, "expired": False, "workflow_run": {"id": id}} for name in artifacts]

    def _answer(self, call):
        if call.bearer != TOKEN or not self.is_readable:
            return Reply(403, {"message": "Resource not accessible by integration"})
        path = call.path.removeprefix(f"/repos/{GITHUB_REPOSITORY}/actions/")
        if path == "artifacts":
            named = [each for each in self.artifacts if call.query.get("name") in (None, each["name"])]
            return {"total_count": len(named), "artifacts": named[: int(call.query.get("per_page", 30))]}
        found = re.fullmatch(r"runs/(\d+)(/attempts/1)?", path)
        return (found and self.runs.get(int(found[1]))) or Reply(404, {"message": "Not Found"})
