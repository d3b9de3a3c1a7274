"""Finds the repository and its config, and reads paths and globs as people type them, relative to its root."""

from __future__ import annotations

import glob
import os
import posixpath
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from muster.core.errors import BadInput, Place, Problem
from muster.core.git import try_git
from muster.core.suggest import nearest

DEFAULT_RESULTS = "muster-results"
_NOT_THE_USERS = (".github/muster/", f"{DEFAULT_RESULTS}/")

CONFIG_FILES = ("muster.yml", "muster.yaml", ".github/muster.yml", ".github/muster.yaml")


def normalise(path: str, place: Place | None = None) -> str:
    """Returns the path in its shortest form, with forward slashes. Raises BadInput if it leaves the repository."""
    normal = posixpath.normpath(path.replace("\\", "/"))
    if normal.startswith(("/", "../", "~/")) or normal == "..":
        raise BadInput(Problem(f"`{path}` is outside the repository; paths start at the repository's root", place))
    return normal


def matching(root: Path, pattern: str) -> list[str]:
    """Returns the paths that a normalised path or glob names, sorted. An accent may be one character or two."""
    for form in dict.fromkeys([pattern, unicodedata.normalize("NFC", pattern), unicodedata.normalize("NFD", pattern)]):
        if os.path.lexists(root / form):
            return [form]
        if found := glob.glob(form, root_dir=root, recursive=True):
            return sorted({posixpath.normpath(each) for each in found})
    return []


def find_files(root: Path, pattern: str, place: Place | None) -> list[str]:
    """Returns the files that a path or glob names, or raises BadInput if there is none."""
    normal = normalise(pattern, place)
    found = matching(root, normal)
    if files := [each for each in found if os.path.isfile(root / each) and not each.startswith(_NOT_THE_USERS)]:
        return files
    if found == [normal] and os.path.isdir(root / normal):
        raise BadInput(Problem(f"`{pattern}` is a folder; name its files, as in {normal}/*.yml", place))
    raise BadInput(Problem(f"no file matches `{pattern}`; {advice_on_missing(root, normal)}", place))


def repository_files(root: Path) -> list[str]:
    """Returns the files that git tracks or would track or, outside a repository, all files."""
    listing = try_git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing is None:
        return [each.relative_to(root).as_posix() for each in root.rglob("*") if each.is_file()]
    return listing.split("\0")[:-1]


def advice_on_missing(root: Path, pattern: str) -> str:
    """Returns what to tell the user about a path or glob that names nothing: a near match, if there is one."""
    stem, extension = posixpath.splitext(pattern)
    other_spelling = stem + {".yml": ".yaml", ".yaml": ".yml"}.get(extension, extension)
    if other_spelling != pattern and matching(root, other_spelling):
        return f"did you mean `{other_spelling}`?"
    neighbours = matching(root, posixpath.join(posixpath.dirname(pattern), "*"))
    if close := nearest(pattern, [each for each in neighbours if each != pattern]):
        return f"did you mean `{close}`?"
    return "paths start at the repository's root"


def find_config(start: Path) -> tuple[Path, str] | None:
    """Returns the root and the config's path in it, or None if there is no config.

    It looks from `start` upwards, to the top of the git repository.
    """
    start = start.resolve()
    for folder in (start, *start.parents):
        found = [name for name in CONFIG_FILES if (folder / name).is_file()] if folder.name != ".github" else []
        if len(found) > 1:
            raise BadInput(f"{folder} has both {found[0]} and {found[1]}; keep one")
        if found:
            return folder, found[0]
        if (folder / ".git").exists():
            break
    return None


def repository_root(start: Path) -> Path:
    """Returns the top of the git repository, or `start` outside one."""
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), start)


def files_of(root: Path, patterns: Iterable[str]) -> list[Path]:
    """Returns the files that the patterns name, and those in the folders that they name, relative to `root`."""
    found = (root / name for pattern in patterns for name in matching(root, normalise(pattern)))
    within = (each for path in found for each in (path.rglob("*") if path.is_dir() else [path]))
    return sorted({path.relative_to(root) for path in within if path.is_file()})
