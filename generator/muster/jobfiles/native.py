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
from muster.config.job_schema import COMMAND_KEYS, FOREIGN_KEYS, JOB_KEYS
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text
from muster.core.paths import advice_on_missing, find_files, matching
from muster.core.suggest import FENCE, MARKDOWN_FENCE, nearest
from muster.jobfiles.mpi_options import mistake_in_options
from muster.jobfiles.settings import read_nodes, read_settings, read_working_directory
from muster.model.job import AgentJob, Job, Nodes, RunnerScript, Workload
from muster.model.source import Map, locate, section, texts

ELASTIC_RESTARTS = 3

_GITHUB_EXPRESSION = re.compile(r"\$\{\{\s*(secrets|github|env|vars|inputs)\.[^{}]*\}\}")
_COMMENT = re.compile(r"^\s*#.*", re.MULTILINE)
_LAUNCHER_COMMAND = re.compile(
    r"^ *(?:\w+=\S* +)*"
    r"(torchrun|python[\d.]* -m torch\.distributed\.(?:run|launch)|accelerate launch|deepspeed|mpirun|mpiexec)\s",
    re.MULTILINE,
)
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


def conflicting_keys(source: Map, own: Map, *, has_file: bool) -> Iterator[Problem]:
    """Finds the keys that do not go together.

    `source` is the job over the suite's defaults. A default that this job has no use for is no mistake, unlike one of
    its `own` keys.
    """
    commands = [key for key in COMMAND_KEYS if key in source]
    if not commands and not any(nearest(key, COMMAND_KEYS) for key in source if key not in JOB_KEYS):
        advice = "add `run`, `pytest`, `pytest-each` or `runner`" + ("" if has_file else ", or a `job` to the matrix")
        yield Problem(f"has nothing to run; {advice}", own.place)
    foreign = [own[key] for key in FOREIGN_KEYS if key in own]
    foreign += [node for key, node in section(own, "coverage").items() if key == "after-marker"]
    for node in foreign:
        yield Problem("applies only to another system's job file, from a suite's `defaults`", node.place)
    for key in commands[1:]:
        yield Problem(f"cannot stand beside `{commands[0]}`; a job has one command", locate(source, key))
    runs_pytest = "pytest" in source or "pytest-each" in source
    yield from _conflicts_of_services(source, own)
    if isinstance(source.get("nodes"), Map):
        if source.get("launcher") in ("mpi", "plain", "none"):
            yield Problem("an elastic job needs `launcher: torchrun`", locate(source, "launcher"))
        if runs_pytest:
            message = "pytest needs the same ranks from start to end; give a fixed number, or use `run`"
            yield Problem(message, locate(source, "nodes"))
    elif "restarts" in own:
        message = "only an elastic job restarts; write `nodes: {min: 2, max: 4}`, or use `test-retries`"
        yield Problem(message, locate(source, "restarts"))
    for key in ("pytest-args", "test-timeout"):
        if key in own and commands and not runs_pytest:
            yield Problem(f"applies to `pytest` and `pytest-each`, not to `{commands[0]}`", locate(source, key))
    if runs_pytest and own.get("junit"):
        message = "applies to `run` and `runner`; pytest's results reach muster without a file"
        yield Problem(message, locate(source, "junit"))
    for key in ("run", "runner", "serve", "ready"):
        if isinstance(script := source.get(key), str) and script and not _COMMENT.sub("", script).strip():
            yield Problem("holds no command, so the job would prove nothing", locate(source, key))
    yield from _conflicts_of_launchers(source, own)
    if str(source.get("checkout")).lower() in ("false", "no", "off"):
        yield Problem("muster's own jobs always run in the checkout; remove this key", locate(source, "checkout"))


def _conflicts_of_launchers(source: Map, own: Map) -> Iterator[Problem]:
    launcher, found = source.get("launcher"), _LAUNCHER_COMMAND.search(str(source.get("run", "")))
    by_default = launcher is None and "serve" not in source
    # Released jobs may have `mpiexec` without a launcher, and only `mpirun` was refused.
    if found and (launcher == "mpi" or (by_default and found[1] != "mpiexec")):
        if found[1].startswith("mpi"):
            advice = "write only its program, with `launcher: mpi`, or start it yourself with `launcher: none`"
        else:
            advice = f"write `python SCRIPT`, or {'add' if by_default else 'set'} `launcher: none`"
        yield Problem(f"each rank would start `{found[1]}` again; {advice}", locate(source, "run"))
    # In `defaults`, they may be meant for those of the suite's jobs or cells that have this launcher.
    if launcher is None or (launcher != "mpi" and own is not source and "launcher" in own):
        for key in (key for key in ("mpirun", "mpi-args") if key in own):
            yield Problem("applies only with `launcher: mpi`", locate(source, key))


def _mpi_args(keys: Mapping[str, Any], source: Map) -> tuple[str, ...]:
    arguments = _arguments(keys, source, "mpi-args")
    if problem := mistake_in_options(arguments):
        raise BadInput(Problem(problem, locate(source, "mpi-args")))
    return tuple(arguments)


def _conflicts_of_services(source: Map, own: Map) -> Iterator[Problem]:
    if "serve" not in source:
        if "ready" in own:
            yield Problem("waits for a service, so it needs `serve`", locate(source, "ready"))
    elif "runner" in source:
        for key in own.keys() & {"serve", "ready"}:
            yield Problem("applies to jobs on nodes, not to `runner`", locate(source, key))
    elif isinstance(source.get("nodes"), Map):
        yield Problem("a service needs the same nodes from start to end; give a fixed number", locate(source, "nodes"))


def _launcher(keys: Mapping[str, Any]) -> Any:
    return keys.get("launcher", "none" if "serve" in keys else "torchrun")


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
        launcher=_launcher(keys),
        processes=keys.get("processes"),
        restarts=keys.get("restarts", ELASTIC_RESTARTS) if nodes.elastic else 0,
        mpirun=keys.get("mpirun"),
        mpi_args=_mpi_args(keys, source),
        serve=keys.get("serve"),
        ready=keys.get("ready"),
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
