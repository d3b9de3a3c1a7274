"""Decides which source files, and which of the project's settings, a coverage report is made from.

Each cell keeps a copy, so that artifacts can be merged with no checkout, or next to one at another commit.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from coverage import Coverage
from coverage.exceptions import ConfigError, CoverageException, CoverageWarning
from coverage.files import GlobMatcher, prep_patterns

from muster.report.coverage.checkout import SourceTree
from muster.report.coverage.data import DamagedData, Measurement
from muster.report.coverage.reporter import Reporter, fewer_collections

_SETTINGS_ENTRY = ".muster-settings.json"
_MAX_UNPACKED_BYTES = 1 << 30
# Not `fail_under`: the project's figure is for all its tests, of which these are a part.
_OPTIONS = (
    "run:relative_files",
    "report:exclude_lines",
    "report:include",
    "report:omit",
    "report:partial_branches",
    "report:partial_branches_always",
    "report:precision",
    "report:show_missing",
    "report:skip_covered",
    "report:skip_empty",
    "report:sort",
    "html:skip_covered",
    "html:skip_empty",
    "html:title",
    "xml:package_depth",
)


@dataclass
class Sources:
    """A folder of source files, with the project's coverage settings that a report of them follows."""

    root: Path
    options: dict[str, Any] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The sources that the project's settings name, and whether they choose files by patterns.
    named: list[str] = field(default_factory=list)
    has_patterns: bool = False
    plugins: list[str] = field(default_factory=list)
    # The patterns in the settings that coverage refuses.
    doubts: list[str] = field(default_factory=list)
    # Files that a report had to leave out.
    unreadable: set[str] = field(default_factory=set)
    # What each Reporter has parsed, by its settings.
    _parsed: dict[str, dict[Any, Any]] = field(default_factory=dict, repr=False)

    @classmethod
    def of_checkout(cls, root: Path, original: Path | None = None) -> Sources:
        """Reads the project's coverage settings. If coverage refuses them, the result has a note instead.

        `original` is the checkout, if `root` is a copy of it.
        """
        try:
            # Settings of a newer coverage than muster's are not a mistake.
            with _inside(root), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                project: Any = Coverage(data_file=None)
        except (ConfigError, CoverageException, ValueError) as error:
            return cls(root, notes=[f"The project's coverage settings were not used: {error}"])
        options = {name: project.get_option(name) for name in _OPTIONS}
        doubts = []
        for name in ("run:omit", "report:omit", "report:include"):
            patterns = project.get_option(name) or []
            options[name] = [each for each in patterns if not _pattern_error(each)]
            options[name] += [each for pattern in options[name] for each in _from_root(pattern, original or root)]
            setting = "[{}] {}".format(*name.split(":"))
            where = f"`{setting}` in {os.path.basename(project.config.config_file or '')}"
            doubts += [f"correct `{each}` of {where}: {fault}" for each in patterns if (fault := _pattern_error(each))]
        # On a node, a pattern such as src/pkg/generated.py does not match the installed copy.
        options["report:omit"] = [*options["report:omit"], *options.pop("run:omit")]
        named = [
            name for key in ("source", "source_pkgs", "source_dirs") for name in project.get_option(f"run:{key}") or []
        ]
        aliases, plugins = dict(project.get_option("paths")), project.get_option("run:plugins")
        has_patterns = bool(project.get_option("run:include"))
        return cls(root, options, aliases, named=named, has_patterns=has_patterns, plugins=plugins, doubts=doubts)

    def take_from_plugins(self, options: Mapping[str, list[str]]) -> None:
        """Takes the settings as the project's plugins left them on a node."""
        self.options |= {name: value for name, value in options.items() if name in _OPTIONS}
        for name in options.keys() & {"report:include", "report:omit"}:
            self.options[name] = [each for each in options[name] if not _pattern_error(each)]

    def reported(self, names: Iterable[str], also_omit: Iterable[str] = ()) -> list[str]:
        """Returns those of these files that the project's `include` and `omit` leave in."""
        with _inside(self.root):
            include = prep_patterns(self.options.get("report:include") or [])
            omit = prep_patterns(self._omit_within_root(also_omit))
            included, omitted = GlobMatcher(include).match, GlobMatcher(omit).match
        paths = {name: str(self.root / name) for name in names}
        return [
            name for name, path in paths.items() if (not include or included(path)) and not (omit and omitted(path))
        ]

    def _omit_within_root(self, also: Iterable[str]) -> list[str]:
        """Returns the patterns to omit. One such as `*/tmp/*` must not match by where the files happen to lie."""
        patterns = []
        for pattern in [*(self.options.get("report:omit") or []), *also]:
            if _pattern_error(pattern):
                continue
            if not pattern.startswith(("*/", "**/", "/")) or not GlobMatcher([pattern]).match(f"{self.root}/_"):
                patterns.append(pattern)
            elif not pattern.startswith("/"):
                patterns.append(f"./**/{pattern.partition('/')[2]}")
        return patterns

    def pack(self, names: Iterable[str], scope: Mapping[str, Any], archive: Path) -> None:
        """Writes a cell's copy: an archive of these files, the settings and the scope."""
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as packed:
            packed.writestr(_SETTINGS_ENTRY, json.dumps({**self.options, "scope": scope}))
            for name in sorted(names):
                packed.write(self.root / name, name)

    def differ_from(self, archive: Path) -> bool:
        """Returns whether a cell's copy has a file that is not the same here."""
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(archive) as packed:
            files = {name: self.root / name for name in packed.namelist() if name != _SETTINGS_ENTRY}
            return any(not path.is_file() or path.read_bytes() != packed.read(name) for name, path in files.items())
        return False

    def unpack(self, archive: Path) -> tuple[set[str], dict[str, Any]]:
        """Adds a cell's copy to these sources, and returns its files and its scope."""
        try:
            with zipfile.ZipFile(archive) as packed:
                if sum(entry.file_size for entry in packed.infolist()) > _MAX_UNPACKED_BYTES:
                    raise DamagedData("its sources are larger than 1 GiB")
                stored = json.loads(packed.read(_SETTINGS_ENTRY))
                self.options = {name: stored[name] for name in _OPTIONS if name in stored}
                names = {name for name in packed.namelist() if not re.search(r"^/|(^|/)\.\./", name)}
                packed.extractall(self.root, names)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise DamagedData(str(error)) from error
        return names, stored.get("scope", {})

    @contextlib.contextmanager
    def reporter(self, measurement: Measurement) -> Iterator[Coverage]:
        """Gives a Coverage object that reports this measurement.

        What coverage has to say about the files, such as that one does not parse, is added to `notes`.
        """
        # Under `relative_files`, coverage itself would pass over a pattern that starts with `./`.
        measurement = replace(measurement)
        measurement.keep(set(self.reported(measurement.lines)))
        with _inside(self.root), fewer_collections(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reporter = Reporter(self._parsed.setdefault(repr(self.options), {}))
            options = {**self.options, "report:include": [], "report:omit": []}
            for name, value in {**options, "run:relative_files": True, "report:ignore_errors": True}.items():
                reporter.set_option(name, value)
            data = reporter.get_data()
            try:
                measurement.fill(data)
                yield reporter
            finally:
                data.close(force=True)
                self._take_warnings(caught, measurement)

    def _take_warnings(self, caught: Iterable[warnings.WarningMessage], measurement: Measurement) -> None:
        for text in (_brief(str(each.message), self.root) for each in caught if each.category is CoverageWarning):
            self.notes.append(f"Left out of the coverage: {text}")
            self.unreadable |= {name for name in measurement.lines if f"'{name}'" in text}


def _pattern_error(pattern: str) -> str:
    """Returns why coverage refuses a file pattern, or nothing if it accepts it."""
    try:
        GlobMatcher([pattern])
    except (ConfigError, re.error) as error:
        return str(error)
    return ""


def _from_root(pattern: str, root: Path) -> Iterator[str]:
    """Yields what a pattern that names the checkout's folder, as `*/repo/pkg/*` does, means in any copy of it."""
    parts = pattern.split("/")
    if parts[0] in ("", "*", "**"):
        for count in range(2, len(parts)):
            folder, rest = "/".join(parts[:count]), "/".join(parts[count:])
            if parts[count - 1].strip("*") and rest.strip("*") and GlobMatcher([folder]).match(str(root)):
                yield f"./{rest}"


def _brief(warning: str, root: Path) -> str:
    return warning.partition("; see http")[0].replace(f"{root.resolve()}/", "")


@contextlib.contextmanager
def _inside(folder: Path) -> Iterator[None]:
    # coverage finds its settings, and resolves relative paths, only from the working directory.
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@dataclass
class Scope:
    """What a cell's coverage figure is about. `named` says that the job or the project names its sources.

    `doubts` say why a figure over the cell's files would not be about exactly those.
    """

    named: bool = False
    doubts: list[str] = field(default_factory=list)


def restrict_to_sources(
    measurement: Measurement, tree: SourceTree, sources: Sources, recorded: Mapping[str, str], *, at_root: bool
) -> Scope:
    """Drops the files outside the named sources, and adds those that never ran.

    `recorded` is {path on a node: file of the checkout}. `at_root`: the nodes had the whole checkout, not a part.
    """
    asked = measurement.asked
    if not asked:
        return Scope()  # the job measured itself
    names = asked.source or sources.named
    scope, wanted = Scope(named=bool(names)), set[str]()
    where = "`coverage.source`" if asked.source else "the project's coverage setting `source`"
    for name in names:
        if posixpath.normpath(name) == "." and not (asked.source and at_root):
            wanted |= {*measurement.lines, *_rest_of_packages(measurement.lines, tree)}
            continue
        places, namesakes = _places(name, tree, recorded)
        files = [file for place in places for file in tree.python_files(place)]
        below = tuple("" if place == "." else f"{place}/" for place in places)
        wanted |= {*files, *(each for each in measurement.lines if each.startswith(below))}
        if not places:
            scope.doubts.append(f"{where} names {name}, which is no package, module or folder of Python files here")
        elif namesakes:
            either = " or ".join([*places, *namesakes])
            scope.doubts.append(f"{where} names {name}, which may be {either}; name the path of each one that is meant")
        elif asked.source and not sources.reported(files, asked.omit):
            scope.doubts.append(f"{where} names {name}, all of which the project's `omit` or `include` leaves out")
    if not names:
        wanted = {*measurement.lines, *(() if sources.has_patterns else _rest_of_packages(measurement.lines, tree))}
    reported = sources.reported(wanted, asked.omit)
    # The job's environment may give it an `omit` that the report, which is for all cells, does not have.
    measurement.keep(wanted - (set(sources.reported(wanted)) - set(reported)))
    for file in reported:
        measurement.lines.setdefault(file, set())
    if asked.branch and measurement.lines_only:
        scope.doubts.append(
            "`coverage.branch` is on, but part of the data has only lines; pass --cov-branch with --cov"
        )
    return scope


def _places(name: str, tree: SourceTree, recorded: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Returns the files and folders that make up a source, and others that may as well be meant."""
    path = tree.from_root(name)
    spellings = [path] if "/" in name else [path, path.replace(".", "/"), path.replace(".", "/") + ".py"]
    usual = next(filter(tree.python_files, (folder + each for folder in ("", "src/") for each in spellings)), None)
    if usual and (usual in spellings or "/" in name or not tree.is_namespace(usual)):
        return [usual], []
    anywhere = [place for each in dict.fromkeys(spellings) for place in tree.importable_as(each)]
    anywhere = list(filter(tree.python_files, anywhere))
    ran = list(filter(tree.python_files, dict.fromkeys(_found_by_nodes(spellings, recorded))))
    if usual:
        places = [usual]
    elif confirmed := [place for place in ran if place in anywhere]:
        places = confirmed
    else:
        places = ran[:1] or anywhere[:1]
    others = [place for place in anywhere if place not in places]
    if all(map(tree.is_namespace, places)):
        places += [place for place in others if tree.is_namespace(place) or place in ran]
    return places, [place for place in others if place not in places and not tree.is_namespace(place)]


def _found_by_nodes(spellings: Iterable[str], recorded: Mapping[str, str]) -> Iterator[str]:
    """Yields where the nodes found a source, which also settles the project's `[paths]`."""
    for on_node, file in sorted(recorded.items()):
        for each in spellings:
            _, found, below = f"/{on_node}/".rpartition(f"/{each.strip('/')}/")
            if found and f"/{file}/".endswith(f"/{below}"):
                yield f"{file}/".removesuffix(below).rstrip("/") or "."


def _rest_of_packages(measured: Iterable[str], tree: SourceTree) -> Iterator[str]:
    """Yields all files of the measured packages. coverage finds unrun files only in folders with an __init__.py."""
    packages = {posixpath.dirname(name) for name in measured if name.endswith("/__init__.py")}
    for package in packages:
        if posixpath.dirname(package) not in packages:
            yield from tree.python_files(package)
