"""Checks that a suite can keep what its `forks` promises, and tells a fork's author why nothing ran."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from muster.core.errors import BadInput, Place, Problem
from muster.model.config import Config, Suite
from muster.model.plan import Cell
from muster.model.source import locate, section, texts
from muster.plan import needs
from muster.workflows.document import EXPRESSION
from muster.workflows.steps import clusters_of, remote_clusters, to_run

# Every run has this one, and a fork's can only read.
_JOB_TOKEN = "GITHUB_TOKEN"
_SECRETS_CONTEXT = re.compile(rf"(?<![\w.-])secrets(?![\w-]|\.{_JOB_TOKEN}\b)", re.IGNORECASE)

# Shell text. None has a command for a maintainer to copy, since a fork can rewrite its own notice.
NOTICES = {
    "never": "A pull request from a fork gets no nodes. A maintainer can review it and push it to a branch of this "
    "repository.",
    "run": "A pull request from a fork runs when a maintainer adds the label '$LABEL', for that commit alone. If it "
    "has the label already, a maintainer can remove it and add it again.",
    "reviewed": "A pull request from a fork runs once a maintainer has reviewed its newest commit and pushed it to a "
    "muster-reviewed branch. muster's documentation says how.",
}


def place_of_forks(config: Config, suite: Suite) -> Place | None:
    return locate(config.source, "suites", suite.name, "on", "pull_request", "forks")


def check_open_to_forks(config: Config, cells: Sequence[Cell]) -> None:
    """Raises BadInput if one of the cells' suites has `forks: run`, and something that a fork must not come near."""
    problems = []
    for suite in (each for each in config.suites.values() if each.triggers.forks == "run"):
        own = [cell for cell in cells if cell.suite == suite.name]
        if own and (found := list(_privileges(config, suite, own))):
            message = (
                f"`run` is for suites on `local` that need no secret or login, but this one {' and '.join(found)}; "
                "write `forks: reviewed`, or give forks a suite of their own"
            )
            problems.append(Problem(message, place_of_forks(config, suite)))
    if problems:
        raise BadInput(*problems)


def _privileges(config: Config, suite: Suite, cells: Sequence[Cell]) -> Iterator[str]:
    """Yields each reason why the suite cannot run a fork's code, as the end of a sentence."""
    if clusters := sorted({each.name for each in remote_clusters(clusters_of(cells))}):
        yield f"uses the cluster {', '.join(clusters)}"
    if needs.builds_of(cells):
        yield "pushes `images` to a registry"
    if secrets := sorted({*to_run(cells).secrets.values(), suite.checkout_secret or _JOB_TOKEN} - {_JOB_TOKEN}):
        yield f"needs the secret {', '.join(secrets)}"
    if suite.codecov:
        yield f"gives `codecov` the secret {suite.codecov.token_secret}"
    written = section(section(config.source, "suites"), suite.name)
    sources = [source for text in texts(written) for source in EXPRESSION.findall(text)]
    if any(_SECRETS_CONTEXT.search(re.sub("'[^']*'", "", source)) for source in sources):
        yield "reads `secrets` in an expression"
    if suite.triggers.workflow_call:
        yield "has `workflow_call`, whose caller may run on a privileged event such as `pull_request_target`"
