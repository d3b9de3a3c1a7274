"""Reads muster's own job file once its keys are validated, with the lists of tests that it names."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.agent.spec import Role
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text
from muster.core.paths import advice_on_missing, find_files, matching
from muster.core.suggest import FENCE, MARKDOWN_FENCE
from muster.jobfiles.mpi_options import mistake_in_options
from muster.jobfiles.settings import read_nodes, read_settings, read_working_directory
from muster.model.job import AgentJob, Job, Nodes, RunnerScript, Workload
from muster.model.source import Map, locate, texts

ELASTIC_RESTARTS = 3

_GITHUB_EXPRESSION = re.compile(r"\$\{\{\s*(secrets|github|env|vars|inputs)\.[^{}]*\}\}")
_PYTEST_COMMAND = re.compile(r"(python[\d.]*\s+-m\s+)?pytest\s")


@dataclass(frozen=True)
class _Folder:
    """The job's `working-directory`, at which the paths of its tests start."""

    root: Path
    name: str

    def from_root(self, path: str) -> str:
        return path if self.name == "." else posixpath.normpath(posixpath.join(self.name, path))

    def expand_glob(self, test: str, place: Place) -> list[str]:
        """Returns the files that a test's glob matches, or else just the test. pytest expands no glob itself."""
        if "*" not in test or "::" in test:
            return [test]
        return [posixpath.relpath(f"/{e}", f"/{self.name}") for e in find_files(self.root, self.from_root(test), place)]


def read_native(root: Path, file: str | None, keys: Mapping[str, Any], source: Map) -> Job:
    """Returns the Job that the validated keys describe. `source` gives a mistake its place. Raises BadInput."""
    nodes = read_nodes(keys, source) or Nodes()
    folder = _Folder(root, read_working_directory(keys, source))
    lists = _test_lists(folder, keys, source)
    tests = _tests(folder, keys, source, lists)
    workload = _workload(folder, keys, source, nodes, tests)
    settings = read_settings(keys, source)
    notes = (*_notes_on_github_expressions(source), *_notes_on_missing_files(folder, tests, source))
    return Job(file, workload, nodes, settings, notes, lists)


def _notes_on_github_expressions(source: Map) -> Iterator[str]:
    """Yields a note for each expression that would work in a workflow, and is only text here."""
    for text in texts(source):
        if found := _GITHUB_EXPRESSION.search(text):
            secret = found[1] == "secrets"
            advice = "list the name under `secrets`" if secret else "muster replaces `matrix.` and `muster.`"
            yield f"{text.place}: {found[0]} stays as it is; {advice}"


def _mpi_args(keys: Mapping[str, Any], source: Map) -> tuple[str, ...]:
    arguments = _arguments(keys, source, "mpi-args")
    if problem := mistake_in_options(arguments):
        raise BadInput(Problem(problem, locate(source, "mpi-args")))
    return tuple(arguments)


def _workload(folder: _Folder, keys: Mapping[str, Any], source: Map, nodes: Nodes, tests: Iterable[str]) -> Workload:
    if "runner" in keys:
        return RunnerScript(keys["runner"])
    if "run" in keys:
        role = Role(nodes.max, script=keys["run"])
    else:
        one_by_one = "pytest-each" in keys
        launches = [[test] for test in tests] if one_by_one else [_with_globs_expanded(folder, keys, source)]
        role = Role(nodes.max, pytest=[launch + _arguments(keys, source, "pytest-args") for launch in launches])
    return AgentJob(
        roles=(role,),
        image=keys.get("image"),
        launcher=keys.get("launcher", "none" if "serve" in keys else "torchrun"),
        processes=keys.get("processes"),
        restarts=keys.get("restarts", ELASTIC_RESTARTS) if nodes.elastic else 0,
        mpirun=keys.get("mpirun"),
        mpi_args=_mpi_args(keys, source),
        serve=keys.get("serve"),
        ready=keys.get("ready"),
        entries=tuple(tests),
    )


def _arguments(keys: Mapping[str, Any], source: Map, key: str) -> list[str]:
    written = keys.get(key, [])
    try:
        arguments = written if isinstance(written, list) else shlex.split(written.replace("\\\n", " "))
    except ValueError as error:
        raise BadInput(Problem(f"cannot be split into arguments: {str(error).lower()}", locate(source, key))) from error
    if arguments[:1] == ["pytest"] or arguments[1:3] == ["-m", "pytest"]:
        raise BadInput(Problem("holds only pytest's arguments; leave out the command itself", locate(source, key)))
    return arguments


def _with_globs_expanded(folder: _Folder, keys: Mapping[str, Any], source: Map) -> list[str]:
    """Returns the `pytest` arguments with globs expanded, as by the shell in which users usually type them."""
    arguments = _arguments(keys, source, "pytest")
    expanded = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_path = argument.endswith(".py") and not argument.startswith("-") and before != "--ignore-glob"
        expanded += folder.expand_glob(argument, locate(source, "pytest")) if is_path else [argument]
    return expanded


def _test_lists(folder: _Folder, keys: Mapping[str, Any], source: Map) -> tuple[str, ...]:
    """Returns the files of test ids that `pytest-each` names. There are none if it names tests itself."""
    written = keys.get("pytest-each")
    if not isinstance(written, str) or "::" in written or written.endswith(".py"):
        return ()
    within = folder.from_root(written)
    pattern = within if matching(folder.root, within) else written
    return tuple(find_files(folder.root, pattern, locate(source, "pytest-each")))


def _tests(folder: _Folder, keys: Mapping[str, Any], source: Map, lists: Sequence[str]) -> dict[str, Place]:
    """Returns the tests of `pytest-each`, with the place where each is named."""
    if lists:
        named = [entry for file in lists for entry in read_test_list(folder.root, file).items()]
    else:
        written = keys.get("pytest-each", [])
        numbered = enumerate(written if isinstance(written, list) else [written])
        named = [(normalise_test(test), locate(source, "pytest-each", index)) for index, test in numbered]
    return {test: place for pattern, place in named for test in folder.expand_glob(pattern, place)}


def _notes_on_missing_files(folder: _Folder, tests: Mapping[str, Place], source: Map) -> Iterator[str]:
    """Yields a note for each path that is not in the checkout. It is no mistake, since `setup` may make it."""
    by_file = {folder.name: locate(source, "working-directory")}
    by_file |= {folder.from_root(test.partition("::")[0]): place for test, place in tests.items()}
    for file, place in by_file.items():
        if not matching(folder.root, file):
            advice = advice_on_missing(folder.root, file)
            if folder.name not in (".", file):
                advice = "the paths of tests start at `working-directory`"
            yield f"{place}: there is no {file} in the checkout; {advice}"


def read_test_list(root: Path, file: str) -> dict[str, Place]:
    """Reads a file with one test id on each line, and returns the tests with their places. Raises BadInput."""
    tests: dict[str, int] = {}
    problems = []
    for number, line in enumerate(read_text(root, file).split("\n"), 1):
        test = _test_on_line(line)
        if FENCE.match(line):
            problems.append(Problem(MARKDOWN_FENCE, Place(file, number)))
        elif test.startswith("-") or _PYTEST_COMMAND.match(test):
            message = "is not a test; list only test ids, and put pytest's options in the job's `pytest-args`"
            problems.append(Problem(message, Place(file, number)))
        elif test and tests.setdefault(test, number) != number:
            problems.append(Problem(f"is already listed on line {tests[test]}; keep one", Place(file, number)))
    if not tests and not problems:
        problems.append(Problem("lists no tests", Place(file)))
    if problems:
        raise BadInput(*problems)
    return {test: Place(file, number) for test, number in tests.items()}


def normalise_test(test: str) -> str:
    """Returns the test id with / in its path and no leading ./.

    Only the path changes, since a parametrised id may hold backslashes.
    """
    path, separator, name = test.partition("::")
    return path.replace("\\", "/").removeprefix("./") + separator + name


def _test_on_line(line: str) -> str:
    """Returns the test id on a list's line, without a comment or quotes. It is "" if the line has none."""
    # A # between brackets belongs to a parametrised id.
    for comment in re.finditer(r"(?:^|\s)#", line):
        before = line[: comment.start()]
        if "[" not in before.partition("::")[2] or before.rstrip().rstrip("'\"").endswith("]"):
            line = before
            break
    line = line.strip()
    if len(line) > 1 and line[0] == line[-1] and line[0] in "'\"":
        line = line[1:-1]
    return normalise_test(line)
