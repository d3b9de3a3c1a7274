"""Gives one command a registry's login, which so reaches neither its command line nor the user's own settings."""

from __future__ import annotations

import base64
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The `auths` of a Docker config.json.
Auths = Mapping[str, Mapping[str, str]]
DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io", "https://index.docker.io/v1/")


def split_registry(image: str) -> tuple[str, str]:
    """Returns an image's registry, which is Docker Hub unless it names one, and the rest of its name."""
    first, slash, rest = image.partition("/")
    return (first, rest) if slash and ("." in first or ":" in first or first == "localhost") else (DOCKER_HUB[0], image)


def login_for(registry: str, auths: Auths) -> tuple[str, str] | None:
    """Returns the user's name and the password for this registry, if there are any."""
    for host in auths.keys() & (DOCKER_HUB if registry in DOCKER_HUB else [registry]):
        user, _, password = base64.b64decode(auths[host]["auth"]).decode().partition(":")
        return user, password
    return None


def store_for_docker(auths: Auths, private: Path) -> dict[str, str]:
    """Makes a Docker config folder with the user's settings and these logins, and returns the variables for it."""
    folder = private / "docker"
    folder.mkdir(exist_ok=True)
    for entry in _docker_folder().glob("*"):
        if entry.name != "config.json" and not os.path.lexists(folder / entry.name):
            (folder / entry.name).symlink_to(entry.resolve())
    config = read_object(_docker_folder() / "config.json")
    config["auths"] = {**config.get("auths", {}), **auths}
    # An empty helper makes Docker read this file instead of the keychain.
    config["credHelpers"] = config.get("credHelpers", {}) | dict.fromkeys(auths, "")
    (folder / "config.json").write_text(json.dumps(config))
    return {"DOCKER_CONFIG": str(folder)}


def store_for_podman(auths: Auths, private: Path) -> dict[str, str]:
    """Writes a file with the user's logins and these, and returns the variables for it. buildah reads it too."""
    found = [os.environ.get("REGISTRY_AUTH_FILE"), *_podman_logins(), _docker_folder() / "config.json"]
    own = {host: auth for each in reversed(found) if each for host, auth in _auths(Path(each)).items()}
    (private / "auth.json").write_text(json.dumps({"auths": {**own, **auths}}))
    return {"REGISTRY_AUTH_FILE": str(private / "auth.json")}


def _docker_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _podman_logins() -> list[Path]:
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    session = Path(runtime, "containers") if runtime else Path("/run/containers", str(os.getuid()))
    return [session / "auth.json", Path.home() / ".config/containers/auth.json"]


def _auths(path: Path) -> dict[str, Any]:
    return dict(read_object(path).get("auths") or {})


def read_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is missing or holds none."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
