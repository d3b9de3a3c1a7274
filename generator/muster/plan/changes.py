"""Works out which cells a pull request's changes concern, in suites that have `paths`."""

from __future__ import annotations

import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from muster.core import console
from muster.core.errors import Problem
from muster.core.paths import advice_on_missing, repository_files
from muster.model.config import ClusterConfig, Config, steps_of
from muster.model.job import Job
from muster.model.plan import Cell
from muster.model.source import items, locate, section
from muster.verdict.metrics.rules import baseline_files

# Where pytest finds tests when it is given no path.
_ANY_TEST = ("**/test_*.py", "**/*_test.py", "**/conftest.py")
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_PARTS = re.compile(r"\*\*/|\*\*|\[(?:\w-\w|\w)+\]|.", re.DOTALL)


def affected_cells(config: Config, cells: Sequence[Cell], changed: Sequence[str]) -> list[Cell]:
    """Returns the cells to run when these files were added, changed or deleted.

    A suite without `paths` runs in full.
    """
    files = [unicodedata.normalize("NFC", file) for file in changed]

    @cache
    def changed_under(patterns: tuple[str, ...]) -> bool:
        return any(_is_selected(patterns, file) for file in files)

    def concerns(cell: Cell) -> bool:
        suite = config.suites[cell.suite]
        if suite.paths is None:
            return True
        own = (config.file, f".github/workflows/muster-{suite.slug}.yml", ".github/muster", *cell.job.code)
        built_from = (path for build in cell.images for path in (build.dockerfile, build.context))
        named = (*named_in_commands(config.root, cell.job), *_named_in_prepare(cell.cluster))
        job_file = [cell.job.file] if cell.job.file else []
        code = (*own, *built_from, *job_file, *named, *baseline_files(cell.job.settings.expect).values())
        return changed_under(cell.paths) or any(changed_under((each,)) for each in code if not each.startswith("!"))

    return [cell for cell in cells if concerns(cell)]


def _is_selected(patterns: Sequence[str], file: str) -> bool:
    """Says whether the patterns select the file.

    As on GitHub, the last pattern that matches decides, and one that starts with ! takes the file out.
    """
    for pattern in reversed(patterns):
        if _compiled(pattern.removeprefix("!")).fullmatch(file):
            return not pattern.startswith("!")
    return False


def warn_of_unmatched_paths(config: Config, cells: Sequence[Cell], changed: Sequence[str] = ()) -> None:
    """Warns of each pattern that matches no file, since a pull request would then pass with no cell run.

    `changed` has the files that a pull request deletes.
    """
    by_suite = dict.fromkeys((cell.suite, cell.paths) for cell in cells if config.suites[cell.suite].paths is not None)
    files = [*repository_files(config.root), *changed] if by_suite else []
    files = [unicodedata.normalize("NFC", file) for file in files]
    problems = []
    for suite, patterns in by_suite:
        source = section(section(config.source, "suites"), suite)
        # A placeholder may stand for several patterns, or for none.
        same_indexes = len(patterns) == len(items(source.get("paths")))
        for index, pattern in enumerate(patterns):
            if not any(map(_compiled(pattern.removeprefix("!")).fullmatch, files)):
                advice = advice_on_missing(config.root, pattern.removeprefix("!"))
                advice = advice.replace("`", "`!", 1) if pattern.startswith("!") else advice
                message = f"`{pattern}` in `paths` matches no file; {advice}"
                problems.append(Problem(message, locate(source, "paths", *([index] if same_indexes else []))))
        if patterns and all(pattern.startswith("!") for pattern in patterns):
            message = '`paths` only takes files out, so it matches no file; put "**" first'
            problems.append(Problem(message, locate(source, "paths")))
    for problem in dict.fromkeys(problems):
        console.warning(problem.message, problem.place)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compiles a pattern of `paths`, in which a folder stands for all that is in it.

    Braces and `+` are operators, but also characters of names, so a match by either reading counts.
    """
    pattern = unicodedata.normalize("NFC", "**" if pattern == "." else pattern)
    glob = re.sub(r"\*{3,}", "**", pattern)
    readings = ["".join(map(_part_regex, _PARTS.findall(glob))), _extended_regex(glob), re.escape(pattern)]
    return re.compile(f"(?:{'|'.join(dict.fromkeys(readings))})(?:(?:/|(?<=/)).*)?", re.DOTALL)


def _extended_regex(glob: str) -> str:
    """Translates a glob, reading {a,b} as either of the two, and + as one or more of the character before it."""
    # For each brace that is open, the alternatives so far.
    levels, can_repeat = [[""]], False
    # A path's backslashes have become slashes, also those with which GitHub's `c\+\+` escapes a plus.
    for part in re.findall(rf"/\+|, *|(?:(?<=[{{,])\./)|{_PARTS.pattern}", glob, re.DOTALL):
        if part == "{":
            levels.append([""])
        elif part == "}" and len(levels) > 1:
            alternatives = levels.pop()
            levels[-1][-1] += f"(?:{'|'.join(alternatives)})"
        elif part.startswith(",") and len(levels) > 1:
            levels[-1].append("")
        elif part == "+" and can_repeat:
            levels[-1][-1] += r"+\+?"
        else:
            levels[-1][-1] += {"/+": r"/?\+", "./": ""}.get(part, _part_regex(part))
        can_repeat = part[0] not in "{},*?+" and part not in ("/+", "./")
    return levels[0][0] if len(levels) == 1 else "(?!)"


def _part_regex(part: str) -> str:
    ranges = re.findall(r"(\w)-(\w)", part)
    if part.startswith("[") and len(part) > 1 and all(first <= last for first, last in ranges):
        return part  # a valid class of characters
    return _WILDCARDS.get(part) or re.escape(part)


def named_in_commands(root: Path, job: Job) -> Iterator[str]:
    """Yields the paths and globs that the job's `setup`, commands and tests may refer to."""
    folder = job.settings.working_directory
    yield from _named_in([job.settings.setup or "", *job.workload.side_scripts()])
    for role in job.workload.agent_roles():
        for path in _named_in([role.script or "", *(role.argv or ())]):
            yield from {path, posixpath.normpath(posixpath.join(folder, path))}  # a module may be installed
        for arguments in role.pytest or ():
            yield from _test_paths(root, folder, arguments)


def _named_in_prepare(cluster: ClusterConfig) -> Iterator[str]:
    for step in steps_of(cluster, "prepare"):
        yield from _as_paths(step.manifests)
        yield from _named_in([step.run or ""])


def _named_in(scripts: Sequence[str]) -> Iterator[str]:
    """Yields the paths that shell scripts may refer to.

    Every word counts as a path, since one that names a file which was just deleted looks like any other.
    """
    for script in scripts:
        for quoted, bare in re.findall(r"""["']([^"'\n]+)["']|([^\s"';&|()<>=]+)""", script):
            yield from _as_paths([quoted, *quoted.split(), bare])
        for module in re.findall(r"\s-m\s+([\w.]+)", script):
            yield from (module.replace(".", "/") + ending for ending in ("", ".py"))


def _test_paths(root: Path, start: str, arguments: Sequence[str]) -> Iterator[str]:
    """Yields the paths and globs of the tests that pytest's arguments select, and of their conftest.py files."""
    paths = list(_as_paths([posixpath.join(start, argument.partition("::")[0]) for argument in arguments if argument]))
    yield from paths
    if not any(path.endswith(".py") or posixpath.isdir(root / path) for path in paths):
        yield from _ANY_TEST
    for path in paths:
        yield from (f"{folder}/conftest.py".removeprefix("./") for folder in Path(path).parents)


def _as_paths(words: Sequence[str]) -> Iterator[str]:
    # `pip install .` and `echo *` would make every change count.
    normal = (posixpath.normpath(word) for word in words if word)
    return (path for path in normal if path.strip(".*/"))
