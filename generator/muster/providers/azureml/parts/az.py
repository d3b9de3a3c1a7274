"""The Azure CLI, for Arc alone: connecting a cluster and its relay take more than any SDK does."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from muster import console
from muster.agent.reasons import Reason
from muster.config.model import ClusterConfig
from muster.errors import InfrastructureError
from muster.providers.cloud import azure, logins

_SECONDS = 1800


class AzFailed(InfrastructureError):
    """A command ran and failed, which the next try may not."""


def require_az() -> str:
    if program := shutil.which("az"):
        return program
    raise InfrastructureError(Reason.PROVIDER, "an Arc-connected cluster needs the Azure CLI: put `az` on PATH")


def run_az(cluster: ClusterConfig, resource_id: str, *arguments: str, kubeconfig: str | None = None) -> None:
    """Runs a command in the subscription and resource group of `resource_id`."""
    _, _, subscription, _, group, *_ = resource_id.split("/")
    with tempfile.TemporaryDirectory(prefix="muster-az-") as private:
        environment = {**os.environ, "AZURE_EXTENSION_USE_DYNAMIC_INSTALL": "yes_without_prompt"}
        if login := _login(cluster, Path(private)):
            # A login of its own for each command: one from GitHub's OIDC is good for five minutes.
            environment.setdefault("AZURE_EXTENSION_DIR", str(Path.home() / ".azure" / "cliextensions"))
            environment["AZURE_CONFIG_DIR"] = private
            _run(login, environment)
        if kubeconfig is not None:
            (path := Path(private, "kubeconfig")).write_text(kubeconfig)
            arguments = (*arguments, "--kube-config", str(path))
        _run([*arguments, "--subscription", subscription, "--resource-group", group], environment)


def _login(cluster: ClusterConfig, folder: Path) -> list[str] | None:
    """None where the user's own `az login` is to be used."""
    secrets = logins.secret_keys(cluster)
    tenant = secrets.get("AZURE_TENANT_ID") or cluster.options.get("tenant")
    client = secrets.get("AZURE_CLIENT_ID") or cluster.options.get("client")
    secret = secrets.get("AZURE_CLIENT_SECRET")
    if not (tenant and client and (secret or logins.has_oidc())):
        return None
    # az reads an argument that starts with @ from that file, which keeps it out of the list of processes.
    (proof := folder / "proof").write_text(secret or logins.oidc_token(azure.AUDIENCE))
    option = "--password" if secret else "--federated-token"
    return ["login", "--service-principal", "--username", client, "--tenant", tenant, option, f"@{proof}"]


def _run(arguments: list[str], environment: dict[str, str]) -> None:
    what = " ".join(["az", *(each for each in arguments[:2] if not each.startswith("-"))])
    command = [require_az(), *arguments, "--only-show-errors", "--output", "none"]
    try:
        done = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise AzFailed(Reason.PROVIDER, f"`{what}` did not end within {_SECONDS} s") from error
    if done.returncode:
        said = console.masked(done.stderr.strip()[-2000:])
        raise AzFailed(azure.reason_for(said), f"`{what}` failed: {said}")
