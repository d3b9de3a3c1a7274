"""Compares a job's logs and output files with its `expect` key."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from muster.agent.events import ContainerStarted, ExpectationsRead, FilesGathered, LogCut, RankStarted, ServiceEnded
from muster.verdict import large_texts
from muster.verdict.evidence import Evidence
from muster.verdict.large_texts import Text
from muster.verdict.metrics import readings
from muster.verdict.metrics.limits import Baseline, hold
from muster.verdict.metrics.rules import rule_mistakes, rules_of

Expectation = Mapping[str, Any]
Route = tuple[str | int, ...]

_NOTHING = Path(os.devnull)

_NOT_LOOKED_UP = "it was not named when the job started"
# Far more than is shown, so that a long secret is recognised.
_QUOTED_BYTES = 65536
_TEXT_CHECKS = ("equals", "contains", "matches", "lacks")


def _listed(expect: Mapping[str, Any]) -> Iterator[tuple[Route, str | None, Expectation]]:
    """Yields each check, with its place under `expect` and the path that it is about (None: the logs)."""
    subjects: list[tuple[Route, str | None, Any]] = [(("logs",), None, expect.get("logs", []))]
    subjects += [(("files", path), path, checks or {}) for path, checks in expect.get("files", {}).items()]
    for route, path, checks in subjects:
        if isinstance(checks, Mapping):
            yield route, path, checks
        else:
            yield from (((*route, index), path, check) for index, check in enumerate(checks))


def asks_anything(expect: Mapping[str, Any]) -> bool:
    return any(_listed(expect)) or bool(expect.get("metrics"))


def mistakes(expect: Mapping[str, Any]) -> list[tuple[Route, str]]:
    """Returns the mistakes that the schema cannot see, so that they are found before any node is paid for."""
    found: list[tuple[Route, str]] = []
    for route, path, check in _listed(expect):
        about_text = check.keys() & _TEXT_CHECKS
        if path is None and not about_text:
            found.append((route, f"this checks nothing; add one of {', '.join(_TEXT_CHECKS)}"))
        if path is not None and (path.startswith("/") or ".." in PurePosixPath(path).parts):
            found.append((route, "give the path relative to the repository's root or MUSTER_OUTPUT, without `..`"))
        if path is not None and "*" in path:
            found.append((route, "name one file, not a pattern; `files: [...]` checks what a directory holds"))
        if about_text and (check.get("directory") or "files" in check):
            found.append((route, f"a directory has no text for `{min(about_text)}`; name a file in it"))
        for key in sorted(about_text & {"matches", "lacks"}):
            try:
                large_texts.check_pattern(check[key])
            except re.error as error:
                found.append(((*route, key), f"not a regular expression ({error}); escape it, or use `contains`"))
    for name, rule in rules_of(expect).items():
        found += [(("metrics", name, *keys), message) for keys, message in rule_mistakes(rule)]
    return found


def wanted_outputs(expect: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the paths that have to be fetched. `.` is all that is fetched anyway, not the whole checkout."""
    named = [*expect.get("files", {}), *(rule.file for rule in rules_of(expect).values())]
    paths = dict.fromkeys(PurePosixPath(path).as_posix() for path in named)
    return tuple(re.sub(r"[\[?]", r"[\g<0>]", path) for path in paths if path != ".")


@dataclass(frozen=True)
class _Subject:
    """A log or an output on the runner. `doubt` says why it may not be whole, or not the job's work."""

    path: Path
    doubt: str = ""


def compare(
    expect: Mapping[str, Any],
    evidence: Evidence,
    nodes: Mapping[int, Path],
    baselines: Mapping[str, Baseline] | None = None,
) -> ExpectationsRead:
    """Reads the logs and files as the nodes wrote them, before secrets are masked. `nodes` are their folders."""
    with tempfile.TemporaryDirectory(prefix="muster-expect-") as scratch:
        texts = _compare_texts(expect, evidence, nodes, _Reader(Path(scratch)))
    held = {
        name: hold(name, rule, readings.read(rule, evidence, nodes), (baselines or {}).get(name, _NOT_LOOKED_UP))
        for name, rule in rules_of(expect).items()
    }
    unsound = [metric for metric, is_sound in held.values() if not is_sound]
    off_baseline = [metric for metric, is_sound in held.values() if is_sound and metric.state != "proven"]
    unmet = texts.unmet + [each.detail for each in unsound if each.state == "failed"]
    undecided = texts.undecided + [each.detail for each in unsound if each.state == "unproven"]
    only_baselines = bool(off_baseline) and not (unmet or undecided)
    for each in off_baseline:
        # The first sentence is the cell's message, and has to name what keeps the cell from being recorded.
        (unmet if each.state == "failed" and (unmet or only_baselines) else undecided).append(each.detail)
    metrics = {name: asdict(metric) for name, (metric, _) in held.items()}
    return ExpectationsRead(texts.compared + len(held), unmet, undecided, metrics, only_baselines)


def _compare_texts(
    expect: Mapping[str, Any], evidence: Evidence, nodes: Mapping[int, Path], reader: _Reader
) -> ExpectationsRead:
    unmet, undecided, checks = [], [], list(_listed(expect))
    for _, path, check in checks:
        subjects = _logs(evidence, nodes) if path is None else _outputs(evidence, nodes, path, check)
        faults = {node: _node_fault([each.path for each in found], check, reader) for node, found in subjects.items()}
        # What stands in for a file that was left out has no text to find fault with.
        faults |= {
            node: None for node, found in subjects.items() if path and found[0].doubt and found[0].path == _NOTHING
        }
        # A text that was found is proof, whatever else is missing.
        needs_all = path is not None or check.keys() & {"lacks", "equals"}
        doubts = {
            node: faults[node] or next((each.doubt for each in found if each.doubt and needs_all), None)
            for node, found in subjects.items()
        }
        # A text that must not appear must not appear anywhere, unless the check says otherwise.
        breaks = any if check.get("nodes", "every" if "lacks" in check else "any") == "every" else all
        subject = "the log" if path is None else path
        if not subjects:
            undecided.append(f"{subject} did not arrive from any node")
        elif breaks(faults.values()):
            unmet.append(f"{subject} {_by_fault(faults)}")
        elif breaks(doubts.values()):
            undecided.append(f"{subject} {_by_fault(doubts)}")
    return ExpectationsRead(len(checks), unmet, undecided)


def _logs(evidence: Evidence, nodes: Mapping[int, Path]) -> dict[str, list[_Subject]]:
    """Returns the logs of the services and the deciding ranks. An elastic rank's earlier rounds go with it."""
    cut = {(each.node, each.log) for each in evidence.all(LogCut)}
    holders = {each.rank: each.node for each in evidence.deciding_ranks()}
    logs = [(holders[each.rank], each.node, each.log) for each in evidence.all(RankStarted) if each.rank in holders]
    logs += [(each.node, each.node, each.log) for each in evidence.all(ContainerStarted)]
    logs += [(each.node, each.node, each.log) for each in evidence.all(ServiceEnded)]
    by_node: dict[str, list[_Subject]] = {}
    for holder, node, log in sorted(set(logs)):
        doubt = "has lost lines, so it proves nothing" if (node, log) in cut else ""
        path = nodes[node] / log if node in nodes else _NOTHING
        by_node.setdefault(f"node {holder}", []).append(_Subject(path if path.exists() else _NOTHING, doubt))
    return by_node


def _outputs(evidence: Evidence, nodes: Mapping[int, Path], path: str, check: Expectation) -> dict[str, list[_Subject]]:
    name = PurePosixPath(path)
    found, by_node = {}, evidence.by_node(FilesGathered)
    for node in sorted(evidence.nodes_with_outputs()):
        gathered = by_node[node]
        left_out = [file for each in gathered for file in each.left_out if PurePosixPath(file).is_relative_to(name)]
        old = {file for each in gathered for file in each.untouched if PurePosixPath(file).is_relative_to(name)}
        target = nodes.get(node, _NOTHING) / "outputs" / path
        doubt = ""
        if left_out and check.keys() - {"nodes", "directory"}:
            doubt = f"is not whole: {left_out[0]} was left out"
        if old and ("files" in check or len(old) >= sum(each.is_file() for each in [target, *target.rglob("*")])):
            what = "" if old == {str(name)} else f"holds {min(old)}, which "
            doubt = f"{what}was there before the job started, and the job did not write it"
        # A file that is too large to fetch is still there.
        target = _NOTHING if left_out == [str(name)] and not target.exists() else target
        found[f"node {node}"] = [_Subject(target, doubt)]
    return found


def _by_fault(faults: Mapping[str, str | None]) -> str:
    places: dict[str, list[str]] = {}
    for place, fault in faults.items():
        if fault:
            places.setdefault(fault, []).append(place)
    told = [
        f"{fault} ({'every node' if len(where) == len(faults) > 1 else ', '.join(where)})"
        for fault, where in places.items()
    ]
    return "; ".join(told[:3]) + ("; and so on" if len(told) > 3 else "")


def _node_fault(logs: Sequence[Path], check: Expectation, reader: _Reader) -> str | None:
    """Says how a node misses a check, or returns None.

    A node meets it if one of its ranks does, and none of them has what `lacks` forbids.
    """
    forbidden = {key: value for key, value in check.items() if key == "lacks"}
    if forbidden and (fault := next(filter(None, (_path_fault(log, forbidden, reader) for log in logs)), None)):
        return fault
    faults = [_path_fault(log, {key: check[key] for key in check.keys() - forbidden.keys()}, reader) for log in logs]
    return faults[0] if all(faults) else None


def _path_fault(path: Path, check: Expectation, reader: _Reader) -> str | None:
    if not path.exists():
        return "is missing"
    if check.get("directory") or "files" in check:
        if not path.is_dir():
            return "is a file, not a directory"
        return _listing_fault(path, check["files"]) if "files" in check else None
    if path.is_dir():
        return "is a directory, not a file" if check.keys() - {"nodes"} else None
    if not check.keys() & _TEXT_CHECKS:
        return None
    with reader.contents(path) as contents:
        return _text_fault(contents, check)


def _listing_fault(folder: Path, names: Sequence[str]) -> str | None:
    wanted = {PurePosixPath(name).as_posix() for name in names}
    present = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    differences = {"lacks": sorted(wanted - present), "also holds": sorted(present - wanted)}
    told = [
        f"{verb} {', '.join(files[:5])}" + (f" and {len(files) - 5} more" if len(files) > 5 else "")
        for verb, files in differences.items()
        if files
    ]
    return " and ".join(told) or None


class _Reader:
    """Opens files as texts. Of one with colours or carriage returns, it keeps a plain copy in `scratch`."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._copies: dict[Path, Path | None] = {}

    @contextmanager
    def contents(self, path: Path) -> Iterator[list[Text]]:
        """Yields a file's text as a terminal shows it, and as it is if that differs."""
        with ExitStack() as stack:
            text = stack.enter_context(large_texts.opened(path))
            if path not in self._copies:
                self._copies[path] = self._plain_copy(text)
            copy = self._copies[path]
            yield [stack.enter_context(large_texts.opened(copy)), text] if copy else [text]

    def _plain_copy(self, text: Text) -> Path | None:
        if text.find(b"\r") < 0 and text.find(b"\x1b") < 0:
            return None
        copy = self._scratch / str(len(self._copies))
        with copy.open("wb") as file:
            file.writelines(text.as_shown())
        return copy


def _text_fault(contents: Sequence[Text], check: Expectation) -> str | None:
    if "equals" in check:
        wanted = check["equals"].encode().rstrip(b"\r\n")
        alike = (each for each in contents if each.data[: len(wanted)] == wanted)
        if all(each.search(r"[^\r\n]", len(wanted)) is not None for each in alike):
            return f"is {_quoted(contents[0].data[:_QUOTED_BYTES])}, not {_quoted(wanted)}"
    if "contains" in check and all(each.find(check["contains"].encode()) < 0 for each in contents):
        return f"does not contain {check['contains']!r}"
    if "matches" in check and all(each.search(check["matches"]) is None for each in contents):
        return f"has no match of /{check['matches']}/"
    for content in contents if "lacks" in check else ():
        if (at := content.search(check["lacks"])) is not None:
            return f"has a match of /{check['lacks']}/: {_quoted(content.data[at : at + _QUOTED_BYTES])}"
    return None


def _quoted(content: bytes) -> str:
    # Masked before it is cut short: half a secret would not be recognised.
    from muster.core.console.masking import masked

    text = masked(content[:_QUOTED_BYTES].decode("utf-8", "replace")).rstrip("\r\n")
    return repr(text[:80]) + ("..." if len(text) > 80 else "")
