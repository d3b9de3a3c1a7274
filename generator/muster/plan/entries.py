"""Relates the ids of tests to the entries of `pytest-each`.

An entry's path starts at the job's `working-directory`. An id's starts at pytest's rootdir, which only pytest knows.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from muster.model.job import Job

_BEFORE_A_PART = re.compile(r"::|\[")


class Entries:
    """The entries of a job's `pytest-each`, by their paths from the repository's root."""

    def __init__(self, root: Path, job: Job) -> None:
        self._root, self._folder = root, job.settings.working_directory
        # {path: {what follows the path, as in "::test_a", or "": the entry}}
        self._by_path: dict[str, dict[str, str]] = {}
        self._paths: dict[str, list[str]] = {}
        for entry in job.workload.pytest_entries():
            path, separator, name = entry.partition("::")
            self._by_path.setdefault(self._from_root(path), {})[separator + name] = entry

    def holding(self, test: str) -> list[str]:
        """Returns the entries that would run this test, or a test within this file, class or function."""
        file, separator, name = test.partition("::")
        if file not in self._paths:
            self._paths[file] = next(filter(None, self._readings(file)), [])
        rest, found = separator + name, []
        around = [rest[: each.start()] for each in _BEFORE_A_PART.finditer(rest)] + [rest]
        for entries in (self._by_path[path] for path in self._paths[file]):
            whole = [entries[each] for each in around if each in entries]
            found += whole or [entry for each, entry in entries.items() if each.startswith((f"{rest}::", f"{rest}["))]
        return found

    def _from_root(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._folder, path))

    def _readings(self, file: str) -> Iterator[list[str]]:
        """Yields the entries' paths that an id's path can mean, for one rootdir after another, the likeliest first."""
        usual = (self._from_root(file), posixpath.normpath(file))
        yield [path for path in self._by_path if any(self._overlap(path, each) for each in usual)]
        yield [
            path
            for path in self._by_path
            if any(self._overlap(path, posixpath.normpath(each / file)) for each in _folders_from(path))
        ]
        # `--rootdir` can name any folder, and `setup` may make the file.
        yield [path for path in self._by_path if not file or posixpath.basename(path) == posixpath.basename(file)]

    def _overlap(self, entry: str, target: str) -> bool:
        is_within = entry == "." or target.startswith(f"{entry}/") or entry.startswith(f"{target}/")
        return entry == target or (is_within and os.path.exists(self._root / target))


def _folders_from(path: str) -> list[PurePosixPath]:
    return [PurePosixPath(path), *PurePosixPath(path).parents]
