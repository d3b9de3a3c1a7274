"""Turns validated job keys into the parts of a Job that every kind of job file has."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from muster.config.kubernetes_keys import MOUNT_SOURCES, POD_OPTIONS
from muster.core.durations import parse_duration
from muster.core.errors import BadInput, Problem
from muster.core.paths import normalise
from muster.model.job import Checkout, Coverage, Nodes, Repository, Settings
from muster.model.source import Map, locate
from muster.verdict import expect

_LIMITS = ("timeout", "start-timeout", "silence-timeout", "test-timeout")
_AS_WRITTEN = (
    "setup",
    "python",
    "index-url",
    "pre",
    "env",
    "expect",
    "checks",
    "allow-no-tests",
    "infra-retries",
    "test-retries",
    "retry",
)
_NOT_ONE_REQUIREMENT = re.compile(r"[\w.\[\]=<>~!*-]*[\w*\]] +[A-Za-z.-]")


def read_nodes(keys: Mapping[str, Any], source: Map) -> Nodes | None:
    """Returns the number or range of nodes that the keys give, or None if they give none. Raises BadInput."""
    nodes = keys.get("nodes")
    if not isinstance(nodes, dict):
        return Nodes(nodes, nodes) if nodes else None
    if nodes["min"] > nodes["max"]:
        raise BadInput(Problem("`min` must not be above `max`", locate(source, "nodes")))
    return Nodes(nodes["min"], nodes["max"], elastic=True)


def read_working_directory(keys: Mapping[str, Any], source: Map) -> str:
    """Returns the folder in which the command starts, from the repository's root. Raises BadInput."""
    return normalise(keys.get("working-directory", "."), locate(source, "working-directory"))


def read_settings(keys: Mapping[str, Any], source: Map) -> Settings:
    """Returns the job's settings. Raises BadInput for the mistakes in them that a schema cannot express."""
    given = {key: keys[key] for key in _AS_WRITTEN if key in keys}
    given |= {key: parse_duration(keys[key]) for key in (*_LIMITS, "grace", "keep") if key in keys}
    secrets = keys.get("secrets", {})
    if isinstance(secrets, list):
        secrets = {name: name for name in secrets}
    problems = [Problem("must be longer than 0s", locate(source, key)) for key in _LIMITS if given.get(key) == 0]
    problems += [
        Problem("is also in `secrets`; keep one", locate(source, "env", name))
        for name in keys.get("env", ())
        if name in secrets
    ]
    expected = keys.get("expect", {})
    problems += [Problem(message, locate(source, "expect", *route)) for route, message in expect.mistakes(expected)]
    problems += [
        Problem(f"needs exactly one of {', '.join(MOUNT_SOURCES)}", locate(source, "mounts", path))
        for path, mount in keys.get("mounts", {}).items()
        if len(mount.keys() & MOUNT_SOURCES) != 1
    ]
    for index, requirement in enumerate(keys.get("packages", ())):
        if _NOT_ONE_REQUIREMENT.match(requirement):
            message = "must be one requirement; list several as [a, b], and use `setup` for pip's options"
            problems.append(Problem(message, locate(source, "packages", index)))
    if problems:
        raise BadInput(*problems)
    shared = keys.get("shared", False)
    if not isinstance(shared, dict):
        shared = {} if shared else None
    return Settings(
        checkout=_checkout(keys.get("checkout", True), source),
        coverage=_coverage(keys.get("coverage", True)),
        working_directory=read_working_directory(keys, source),
        secrets=secrets,
        shared=shared,
        options={key: keys[key] for key in POD_OPTIONS if key in keys},
        packages=tuple(keys.get("packages", ())),
        preload=tuple(keys.get("preload", ())),
        durations=normalise(keys["durations"], locate(source, "durations")) if "durations" in keys else None,
        outputs=(*_paths(keys.get("outputs", ()), source, "outputs"), *expect.wanted_outputs(expected)),
        junit=_paths(keys["junit"], source, "junit") if "junit" in keys else None,
        **{key.replace("-", "_"): value for key, value in given.items()},
    )


def _paths(written: list[str], source: Map, *path: str) -> tuple[str, ...]:
    """Normalises the paths that are listed under the key at `path`. Raises BadInput with all that are wrong."""
    paths, problems = [], []
    for index, each in enumerate(written):
        try:
            paths.append(normalise(each, locate(source, *path, index)))
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    return tuple(paths)


def _checkout(written: Any, source: Map) -> Checkout | None:
    if isinstance(written, bool):
        return Checkout() if written else None
    repos = []
    for index, each in enumerate(written.get("repos", ())):
        place = locate(source, "checkout", "repos", index, "path")
        path = normalise(each["path"], place)
        if path == "." or ".git" in path.split("/"):
            raise BadInput(Problem("must be a new folder in the checkout", place))
        repos.append(Repository(each["url"], path, each.get("ref")))
    return Checkout(
        git=written.get("git", False),
        submodules=written.get("submodules", False),
        lfs=written.get("lfs", False),
        include=_paths(written.get("include", ()), source, "checkout", "include"),
        repos=tuple(repos),
    )


def _coverage(written: Any) -> Coverage | None:
    if isinstance(written, bool):
        return Coverage() if written else None
    return Coverage(
        source=tuple(written.get("source", ())),
        branch=written.get("branch"),
        fail_under=written.get("fail-under"),
        after_marker=written.get("after-marker"),
    )
