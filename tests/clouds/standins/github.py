"""GitHub's OIDC tokens, and its answer to whether a run's attempt is over."""

import re
import secrets
import time

from tests.clouds.standins.serving import Reply, Server

REPOSITORY = "example/project"


class GitHub:
    def __init__(self):
        self.token_seconds = 300
        # {(run, attempt): a status such as "completed", or an HTTP status}. Any other attempt is unknown.
        self.attempts = {}
        self.issued = {}
        self._bearer = secrets.token_hex(8)
        self._server = Server(self._answer)
        self.oidc_env = {
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{self._server.url}/oidc?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": self._bearer,
        }
        self.api_env = {
            "GITHUB_API_URL": self._server.url,
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_TOKEN": self._bearer,
        }

    def vouches(self, token, audience):
        given_for, expires = self.issued.get(token, (None, 0))
        return given_for == audience and time.time() < expires

    def close(self):
        self._server.close()

    def _answer(self, call):
        if call.bearer != self._bearer:
            return Reply(401, {"message": "Bad credentials"})
        if call.path == "/oidc":
            token = f"oidc.{secrets.token_hex(12)}.signature"
            self.issued[token] = call.query["audience"], time.time() + self.token_seconds
            return {"value": token}
        asked = re.fullmatch(rf"/repos/{REPOSITORY}/actions/runs/(\d+)/attempts/(\d+)", call.path)
        status = self.attempts.get(asked.groups(), 404) if asked else 404
        return Reply(status, {"message": "No"}) if isinstance(status, int) else {"status": status}
