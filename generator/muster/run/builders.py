"""Builds one image and pushes it, with Docker's buildx or with buildah."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from muster.agent.containers.logins import Auths, read_object, store_for_docker, store_for_podman
from muster.agent.reasons import Reason
from muster.core import console
from muster.core.context import on_github
from muster.core.errors import BadInput, InfrastructureError
from muster.core.programs import ProgramFailed
from muster.model.images import Build, RegistryLogin, uses_github_token

BUILDER = "MUSTER_BUILDER"
# Both builders push while they build, and have one exit code for the registry's faults and the Dockerfile's.
_PUSH_FAILED = re.compile(r"^ *(Error: failed pushing cache|ERROR: .*failed to push)", re.MULTILINE)
_LOGIN_REFUSED = re.compile(
    r"unauthorized|unauthenticated|authentication|token has expired|403 Forbidden", re.IGNORECASE
)
# What a step of the Dockerfile prints is no word from the registry.
_STEP_FAILED = re.compile(r'did not complete successfully|building at STEP "RUN')
# A login lasts an hour or more, and a build at most two.
_RENEWALS = 2


@dataclass(frozen=True)
class BuildRequest:
    """All that a builder needs for one image.

    `log_in` gets a new login each time. `folder` is private and empty. `run(command, env)` runs in the repository's
    root, and raises ProgramFailed.
    """

    build: Build
    tag: str
    labels: Mapping[str, str]
    log_in: Callable[[], RegistryLogin | None]
    folder: Path
    run: Callable[[Sequence[str | Path], Mapping[str, str]], None]


# Returns the digest.
Builder = Callable[[BuildRequest], str]


def choose_builder() -> Builder:
    """Returns buildx if Docker's engine answers, else buildah, unless MUSTER_BUILDER chooses."""
    wanted = os.environ.get(BUILDER, "")
    if wanted not in ("", "buildx", "buildah"):
        raise BadInput(f"{BUILDER} is `{wanted}`; set it to buildx or buildah")
    if wanted != "buildah" and _buildx_driver():
        return _buildx
    if wanted != "buildx" and shutil.which("buildah"):
        return _buildah
    needed = {"buildx": "Docker with buildx, and its engine running", "buildah": "buildah"}
    raise BadInput(f"building `images` needs {needed.get(wanted) or ', or '.join(needed.values())}; install it here")


class _Session:
    """Runs a builder's commands with a login. `store` writes one for that builder, and returns the variables for it."""

    def __init__(self, request: BuildRequest, store: Callable[[Auths, Path], Mapping[str, str]]) -> None:
        self._request, self._store = request, store
        self._login: RegistryLogin | None = None
        self.env: Mapping[str, str] = {}
        self._renew()

    def build(self, command: Sequence[str]) -> None:
        """Runs the builder's `command`, with the flags that both builders spell alike."""
        request, build = self._request, self._request.build
        single = {"file": build.dockerfile, "tag": request.tag, "target": build.target, "platform": build.platform}
        flags = [
            *(f"--{name}={value}" for name, value in single.items() if value),
            *(f"--label={name}={value}" for name, value in request.labels.items()),
            *(f"--build-arg={name}={value}" for name, value in build.args.items()),
            *(f"--secret=id={name},env={variable}" for name, variable in build.secrets.items()),
        ]
        try:
            self._run([*command, *flags, f"./{build.context}"])
        except ProgramFailed as error:
            if _PUSH_FAILED.search(str(error)):
                raise self._cannot_push(error) from error
            raise

    def push(self, command: Sequence[str | Path]) -> None:
        try:
            self._run(command)
        except ProgramFailed as error:
            raise self._cannot_push(error) from error

    def _run(self, command: Sequence[str | Path], renewals: int = _RENEWALS) -> None:
        """Runs the command again with a new login if it has outlasted its own. The builder still has its layers."""
        try:
            self._request.run(command, self.env)
        except ProgramFailed as error:
            refused = _LOGIN_REFUSED.search(str(error)) and not _STEP_FAILED.search(str(error))
            if not (refused and renewals and self._renew()):
                raise
            console.info(f"the login to {self._request.build.registry.host} may have expired; going on with a new one")
            self._run(command, renewals - 1)

    def _renew(self) -> bool:
        """Logs in, and returns whether that gave another login than before."""
        before, self._login = self._login, self._request.log_in()
        if self._login:
            self.env = self._store(self._login.auths(), self._request.folder)
        return self._login != before

    def _cannot_push(self, error: ProgramFailed) -> InfrastructureError:
        registry = self._request.build.registry
        if not self._login:
            advice = "Log in to it, or set `credentials`"
        elif uses_github_token(registry):
            advice = (
                "The token needs `packages: write`, the address must be under the repository's owner, and a package "
                'that exists must let the repository write, under "Manage Actions access" in its settings'
            )
        elif registry.cluster:
            advice = "`muster doctor --setup` prints the rights that are needed"
        else:
            advice = "Check the login, and that it may write there"
        message = f"cannot push {self._request.tag}. {advice}. The builder {error}"
        return InfrastructureError(Reason.PROVIDER, message)


def _buildah(request: BuildRequest) -> str:
    build, session = request.build, _Session(request, store_for_podman)
    cache = [f"--cache-from={build.repository}", f"--cache-to={build.repository}"] if build.cache else []
    # In the OCI format buildah ignores SHELL.
    session.build(["buildah", "build", "--layers", "--format=docker", *cache])
    session.push(["buildah", "push", "--digestfile", request.folder / "digest", request.tag])
    return (request.folder / "digest").read_text().strip()


def _buildx(request: BuildRequest) -> str:
    metadata, session = request.folder / "metadata.json", _Session(request, store_for_docker)
    with _buildx_cache(request, session.env) as cache:
        flags = [*cache, "--push", "--provenance=false", "--progress=plain", f"--metadata-file={metadata}"]
        session.build(["docker", "buildx", "build", *flags])
    return str(read_object(metadata).get("containerimage.digest"))


@contextmanager
def _buildx_cache(request: BuildRequest, env: Mapping[str, str]) -> Iterator[list[str]]:
    """Yields buildx's flags for the cache.

    Docker's built-in driver cannot export one. A laptop keeps its own, and a runner gets another driver for the build.
    """
    build = request.build
    store = f"type=registry,ref={build.repository}:cache" + (f"-{build.variant}" if build.variant else "")
    read = f"--cache-from={store}"
    write = f"--cache-to={store},mode=max,image-manifest=true,oci-mediatypes=true,ignore-error=true"
    if not build.cache:
        yield []
    elif _buildx_driver() != "docker":
        yield [read, write]
    elif not on_github():
        yield [read]
    else:
        name = request.folder.name
        request.run(["docker", "buildx", "create", f"--name={name}", "--driver=docker-container"], env)
        try:
            yield [f"--builder={name}", read, write]
        finally:
            subprocess.run(["docker", "buildx", "rm", "--force", name], env={**os.environ, **env}, capture_output=True)


def _buildx_driver() -> str | None:
    """Returns the driver of buildx's builder, or None without Docker, buildx or an engine that answers."""
    try:
        done = subprocess.run(["docker", "buildx", "inspect"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    driver = re.search(r"^Driver:[ \t]*(\S+)", done.stdout, re.MULTILINE)
    return driver[1] if driver and not done.returncode and "\nError:" not in done.stdout else None
