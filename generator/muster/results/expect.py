"""The `expect:` key: checks on a job's logs and output files."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from muster.results.model import RankResult

Check = Mapping[str, Any]
Route = tuple[str | int, ...]

_TEXT_CHECKS: dict[str, Any] = {
    "equals": {"type": "string", "description": "It is this text, but for line breaks at the end."},
    "contains": {"type": "string", "minLength": 1, "description": "It holds this text."},
    "matches": {"type": "string", "minLength": 1, "description": "It holds a match of this regular expression."},
    "lacks": {"type": "string", "minLength": 1, "description": "It holds no match of this regular expression."},
}
_FOLDER_CHECKS: dict[str, Any] = {
    "directory": {"type": "boolean", "description": "It is a directory, or with `false` a file."},
    "files": {
        "type": "array",
        "items": {"type": "string"},
        "description": "It is a directory that holds exactly these files, at any depth.",
    },
}
_NODES = {"enum": ["any", "every"], "description": "Where it has to hold. Default: any, but every with `lacks`."}


def _checks(properties: Mapping[str, Any], description: str) -> dict[str, Any]:
    check = {"type": "object", "properties": {**properties, "nodes": _NODES}, "additionalProperties": False}
    return {**check, "type": ["object", "array"], "items": check, "description": description}


SCHEMA: dict[str, Any] = {
    "type": "object",
    "description": "What a job that passed must also have printed or written.",
    "properties": {
        "logs": _checks(_TEXT_CHECKS, "A check on the ranks' logs, or a list of checks."),
        "files": {
            "type": "object",
            "description": "Checks by the path of an output file. `{}` asks only that it is there.",
            "additionalProperties": _checks({**_TEXT_CHECKS, **_FOLDER_CHECKS}, "A check, or a list of checks."),
        },
    },
    "additionalProperties": False,
}


def _listed(expect: Mapping[str, Any]) -> Iterator[tuple[Route, str | None, Check]]:
    """Each check, with its place under `expect` and the path that it is about (None: the logs)."""
    subjects: list[tuple[Route, str | None, Any]] = [(("logs",), None, expect.get("logs", []))]
    subjects += [(("files", path), path, checks or {}) for path, checks in expect.get("files", {}).items()]
    for route, path, checks in subjects:
        if isinstance(checks, Mapping):
            yield route, path, checks
        else:
            yield from (((*route, index), path, check) for index, check in enumerate(checks))


def mistakes(expect: Mapping[str, Any]) -> list[tuple[Route, str]]:
    """What the schema cannot see, so that it is found before any node is paid for."""
    found: list[tuple[Route, str]] = []
    for route, path, check in _listed(expect):
        about_text = _TEXT_CHECKS.keys() & check.keys()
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
                _compiled(check[key])
            except re.error as error:
                found.append(((*route, key), f"not a regular expression ({error}); escape it, or use `contains`"))
    return found


def wanted_outputs(expect: Mapping[str, Any]) -> tuple[str, ...]:
    """The paths that have to be fetched. `.` is all that is fetched anyway, not the whole checkout."""
    paths = (PurePosixPath(path).as_posix() for path in expect.get("files", {}))
    return tuple(re.sub(r"[\[?]", r"[\g<0>]", path) for path in paths if path != ".")


def unmet(expect: Mapping[str, Any], cell_folder: Path, nodes: int, ranks: Sequence[RankResult] = ()) -> list[str]:
    """A sentence for each check that does not hold. Without `ranks`, each log counts as a node's."""
    sentences = []
    for _, path, check in _listed(expect):
        if path is None:
            faults = {name: _logs_fault(logs, check) for name, logs in _logs_by_node(cell_folder, ranks).items()}
        else:
            outputs = cell_folder / "outputs"
            faults = {f"node {node}": _path_fault(outputs / f"node-{node}" / path, check) for node in range(nodes)}
        # A text that must not appear must not appear anywhere, unless the check says otherwise.
        everywhere = check.get("nodes", "every" if "lacks" in check else "any") == "every"
        subject = "the log" if path is None else path
        if not faults:
            sentences.append(f"{subject} did not arrive from any node")
        elif any(faults.values()) if everywhere else all(faults.values()):
            sentences.append(f"{subject} {_by_fault(faults)}")
    return sentences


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


def _logs_by_node(cell_folder: Path, ranks: Sequence[RankResult]) -> dict[str, list[Path]]:
    if not ranks:
        logs = sorted((cell_folder / "logs").rglob("*.log"))
        return {log.stem: [log] for log in logs if not log.name.startswith("setup-")}
    by_node: dict[str, list[Path]] = {}
    for rank in ranks:
        by_node.setdefault(f"node {rank.node}", []).append(cell_folder / rank.log)
    return by_node


def _logs_fault(logs: Sequence[Path], check: Check) -> str | None:
    """A node meets a check if one of its ranks does, and none of them has what `lacks` forbids."""
    forbidden = {key: value for key, value in check.items() if key == "lacks"}
    if forbidden and (fault := next(filter(None, (_path_fault(log, forbidden) for log in logs)), None)):
        return fault
    faults = [_path_fault(log, {key: check[key] for key in check.keys() - forbidden.keys()}) for log in logs]
    return faults[0] if all(faults) else None


def _path_fault(path: Path, check: Check) -> str | None:
    if not path.exists():
        return "is missing"
    if check.get("directory") or "files" in check:
        if not path.is_dir():
            return "is a file, not a directory"
        return _listing_fault(path, check["files"]) if "files" in check else None
    if path.is_dir():
        return "is a directory, not a file" if check.keys() - {"nodes"} else None
    with _content(path) as content:
        return _text_fault(content, check)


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


@contextmanager
def _content(path: Path) -> Iterator[bytes | mmap.mmap]:
    """Mapped, since a log can be larger than the runner's memory."""
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _compiled(pattern: str) -> re.Pattern[bytes]:
    return re.compile(pattern.encode(), re.MULTILINE)


def _text_fault(content: bytes | mmap.mmap, check: Check) -> str | None:
    if "equals" in check:
        wanted = check["equals"].encode().rstrip(b"\r\n")
        if not re.fullmatch(re.escape(wanted) + rb"[\r\n]*", content):
            return f"is {_quoted(content)}, not {_quoted(wanted)}"
    if "contains" in check and content.find(check["contains"].encode()) < 0:
        return f"does not contain {check['contains']!r}"
    if "matches" in check and not _compiled(check["matches"]).search(content):
        return f"has no match of /{check['matches']}/"
    if "lacks" in check and (found := _compiled(check["lacks"]).search(content)):
        return f"has a match of /{check['lacks']}/: {_quoted(content[found.start() : found.start() + 4096])}"
    return None


def _quoted(content: bytes | mmap.mmap) -> str:
    # Masked before it is cut short: half a secret would not be recognised.
    from muster.console.masking import masked

    text = masked(content[:65536].decode("utf-8", "replace")).rstrip("\r\n")
    return repr(text[:80]) + ("..." if len(text) > 80 else "")
