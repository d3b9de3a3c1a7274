"""Finds the images that a cell needs built, and puts their references into its job and manifests.

An image that nothing names is not built.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, TypeVar

from muster.config import schema
from muster.config.keys import record
from muster.config.placeholders import Placeholders, holds_placeholder
from muster.config.validation import conform
from muster.core.errors import BadInput, Place, Problem
from muster.core.ownership import digest, slug
from muster.core.paths import find_files, normalise
from muster.model.config import ClusterConfig, Config
from muster.model.images import Build, Registry
from muster.model.registry import known, runs_images
from muster.model.source import Map, items, locate, section
from muster.plan.checking import check_steps, manifest_texts, with_images

if TYPE_CHECKING:
    from muster.model.plan import Cell

_LONGEST_VARIANT = 60
# The `muster.` placeholders that have one value in a whole run.
_RUN_WIDE = ("sha", "short-sha", "run", "inputs")
_REGISTRY = record("The registry.", schema.REGISTRY_KEYS, required=["registry"])

# {the end of a host: what has to follow it}. These registries refuse a shorter address only at the push.
_LEAST_PATHS = {"ghcr.io": "OWNER", "gcr.io": "PROJECT", "-docker.pkg.dev": "PROJECT/REPOSITORY"}

_Value = TypeVar("_Value")

# Where an image's reference may start and end inside other text.
_BEFORE, _AFTER = r"(?<![\w./-])", r"(?![\w/-]|\.\w)"
_TAG, _DIGEST = r":\w(?:[\w.-]*\w)?", r"@sha256:[0-9a-f]{64}"
_VERSION = f"(?:{_TAG}(?:{_DIGEST})?|{_DIGEST})"


class CellImages(Mapping[str, str]):
    """The value of `muster.images` for one cell: each declared image's name, mapped to its tagged reference.

    An image is read only when asked for, as its axes may be another suite's.
    """

    def __init__(self, config: Config, placeholders: Placeholders) -> None:
        self._config = config
        self._placeholders = placeholders
        self._source = section(config.source, "images")
        self._declared = section(self._source, "build")
        self._builds: dict[str, Build] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> str:
        if name not in self._builds:
            self._builds[name] = self._read_build(name)
        return self._builds[name].tagged

    def attach(self, cell: Cell) -> Cell:
        """Returns the cell with `replaces` applied and its `images` listed. Raises BadInput."""
        check_steps(self._config, cell.cluster)
        if not self._declared or (cell.rehearsed and not cell.node_type.container):
            return cell
        job = rewrite_texts(cell.job, self._apply_replaces)
        workload = job.workload if runs_images(cell.cluster, cell.node_type) else job.workload.without_image()
        preparing = self._in_manifests(cell.cluster) + builds_mentioned_in(cell.cluster.options, self._builds.values())
        in_job = builds_mentioned_in([workload, job.settings], self._builds.values())
        needed = {build.key: build for build in in_job + preparing}
        builds = []
        for _, build in sorted(needed.items()):
            registry = replace(build.registry, cluster=_login_cluster(self._config, cell.cluster, build.registry))
            builds.append(replace(build, registry=registry, prepares=build in preparing))
        return replace(cell, job=job, images=tuple(builds))

    def _apply_replaces(self, text: str, key: str) -> str:
        for name in self._declared:
            for public in _public_names(section(self._declared, name)):
                text = replace_public(text, key, public, partial(self.__getitem__, name))
        return text

    def _in_manifests(self, cluster: ClusterConfig) -> list[Build]:
        """Returns the images that the manifests of `prepare` name.

        A file that an earlier step makes cannot be read yet, so it may name any image with `replaces`.
        """
        found: list[Build] = []
        for place, text in manifest_texts(self._config, cluster):
            if text is None:
                replacing = [name for name in self._declared if _public_names(section(self._declared, name))]
                text = " ".join(self[name] for name in replacing)
            text = self._apply_replaces(with_images(text, self, place), "")
            for build in builds_mentioned_in(text, self._builds.values()):
                if build.variant:
                    message = f"`prepare` applies this once for all cells, but image {build.name} differs between them"
                    raise BadInput(Problem(f"{message}; build it without matrix values", place))
                found.append(build)
        return found

    def _read_build(self, name: str) -> Build:
        muster = {key: value for key, value in self._placeholders.muster.items() if key in _RUN_WIDE}
        placeholders = replace(self._placeholders, muster=muster, used=set())
        problems: list[Problem] = []
        source = section(self._declared, name)
        own = conform(placeholders.fill_map(source, problems), schema.BUILD, problems)
        outside_build = Map(self._source.place, (entry for entry in self._source.items() if entry[0] != "build"))
        shared = conform(placeholders.fill_map(outside_build, problems), _REGISTRY, problems)
        if problems:
            raise BadInput(*problems)

        _check_address(shared["registry"].rstrip("/"), locate(self._source, "registry"))
        root = self._config.root
        context = normalise(own.get("context", "."), locate(source, "context"))
        if not (root / context).is_dir():
            message = f"there is no folder `{context}`; paths start at the repository's root"
            raise BadInput(Problem(message, locate(source, "context")))
        dockerfile = own.get("dockerfile") or posixpath.join(context, "Dockerfile")
        return Build(
            name=str(name),
            variant=_variant(placeholders),
            commit=muster["sha"],
            registry=Registry(
                shared["registry"].rstrip("/"), None, shared.get("credentials", {}), shared.get("pull-secret", True)
            ),
            dockerfile=find_files(root, dockerfile, locate(source, "dockerfile"))[0],
            context=context,
            args=own.get("args", {}),
            secrets=own.get("secrets", {}),
            target=own.get("target"),
            platform=own.get("platform"),
            cache=own.get("cache", True),
            replaces=tuple(own.get("replaces", ())),
        )


def _check_address(address: str, place: Place | None) -> None:
    host, *path = address.split("/")
    for ending, least in _LEAST_PATHS.items():
        if re.search(rf"\b{re.escape(ending)}$", host) and len(path) <= least.count("/"):
            raise BadInput(Problem(f"this registry needs a longer address: {host}/{least}", place))


def _public_names(source: Map) -> list[str]:
    return [str(each) for each in items(source.get("replaces"))]


def _variant(placeholders: Placeholders) -> str:
    """Returns a slug of the matrix values that went into the build, with a hash if other values have the same slug."""
    used = sorted(name for name in placeholders.used if name.startswith("matrix."))

    def values(matrix: Mapping[str, object]) -> list[str]:
        found = []
        for name in used:
            value: object = matrix
            for step in name.split(".")[1:]:
                value = value.get(step) if isinstance(value, Mapping) else None
            found.append("" if value is None else str(value))
        return found

    own = values(placeholders.matrix)
    readable = slug(" ".join(own))
    clash = any(other != own and slug(" ".join(other)) == readable for other in map(values, placeholders.siblings))
    if clash or len(readable) > _LONGEST_VARIANT:
        return f"{readable[: _LONGEST_VARIANT - 9]}-{digest(repr(own))}".lstrip("-")
    return readable


def _login_cluster(config: Config, own: ClusterConfig, registry: Registry) -> ClusterConfig | None:
    """Returns the cluster whose cloud login opens the registry: the cell's own if it does, else the first that does."""
    if registry.credentials:
        return None
    others = (each for each in config.clusters.values() if not holds_placeholder(each.options))
    return next((each for each in (own, *others) if known()[each.provider].opens_registry(registry.host)), None)


def rewrite_texts(value: _Value, change: Callable[[str, str], str], key: str = "") -> _Value:
    """Returns `value` with each text replaced by `change(text, its key)`. What is unchanged keeps its identity."""
    changed: Any = value
    if isinstance(value, str):
        changed = change(value, key)
    elif isinstance(value, Mapping):
        changed = {name: rewrite_texts(each, change, str(name)) for name, each in value.items()}
    elif isinstance(value, list | tuple):
        items = [rewrite_texts(each, change, key) for each in value]
        changed = items if isinstance(value, list) else tuple(items)
    elif is_dataclass(value) and not isinstance(value, type):
        own = (each.name for each in fields(value) if each.init)
        changed = replace(value, **{name: rewrite_texts(getattr(value, name), change, name) for name in own})
    result: _Value = value if changed == value else changed
    return result


def replace_public(text: str, key: str, public: str, reference: Callable[[], str]) -> str:
    """Puts `reference()` for the image called `public`, in any of its spellings and with any tag."""
    if public.rpartition("/")[2] not in text:
        return text
    whole, within = _patterns(public)
    if key.lower().endswith("image") and whole.fullmatch(text):
        return reference()
    return within.sub(lambda match: match["key"] + reference(), text)


def with_replacements(value: _Value, builds: Iterable[Build]) -> _Value:
    """Returns `value` with each build's reference in the place of the public images that it `replaces`."""
    pairs = [(public, build) for build in builds for public in build.replaces]

    def change(text: str, key: str) -> str:
        for public, build in pairs:
            text = replace_public(text, key, public, build.reference.__str__)
        return text

    return rewrite_texts(value, change)


def with_digests(value: _Value, builds: Iterable[Build]) -> _Value:
    """Returns `value` with the builds' digests in the place of the tags that a plan holds."""
    references = {build.tagged: build.reference for build in builds}
    if not references:
        return value
    tags = re.compile(f"(?:{'|'.join(map(re.escape, references))}){_AFTER}")
    return rewrite_texts(value, lambda text, key: tags.sub(lambda match: references[match[0]], text))


def builds_mentioned_in(value: object, builds: Iterable[Build]) -> list[Build]:
    """Returns the builds whose reference stands in any text inside `value`."""
    texts: list[str] = []

    def collect(text: str, key: str) -> str:
        texts.append(text)
        return text

    rewrite_texts(value, collect)
    everything = "\n".join(texts)
    return [build for build in builds if re.search(re.escape(build.reference) + _AFTER, everything)]


@cache
def _patterns(public: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns two patterns for a public image: one for the whole value of an `image` key, and one for other text.

    A name without a tag can also be a program, a folder or a Go module, so in other text it must follow `image`.
    """
    name = re.sub(r"^((index\.)?docker\.io/)?(library/)?", "", public)
    first, slash, _ = name.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        spellings = re.escape(name)
    else:
        spellings = r"(?:(?:index\.)?docker\.io/)?" + ("" if slash else "(?:library/)?") + re.escape(name)
    after_key = r"""(?i:image)["']?(?:=|: *| +)["']?"""
    within = (
        f"(?P<key>{after_key}(?={spellings})|{_BEFORE}(?={spellings}{_VERSION})){spellings}{_VERSION}?{_AFTER}(?![:@])"
    )
    return re.compile(f"{spellings}{_VERSION}?"), re.compile(within)
