"""Manages the results folder: replaces only what muster made, and keeps two runs from writing the same files."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from muster.core.errors import BadInput, Busy, Place, Problem
from muster.core.files import remove_path, write_atomically
from muster.core.ownership import digest
from muster.core.paths import DEFAULT_RESULTS
from muster.model.result import FILE_NAME as RESULT
from muster.model.result import RAW_COVERAGE, CellResult, known_fields
from muster.report.coverage.totals import DATA, HTML, SOURCES, XML
from muster.report.coverage.totals import FILE_NAME as TOTALS

FILE_NAME = "claim.json"
_EARLIER_TRIES = "earlier-tries"
# All that muster puts into a cell's folder. The claim comes last, so that a folder that is half cleared is still known.
CONTENTS = (
    *(RESULT, "junit.xml", "logs", "outputs", "diagnostics", RAW_COVERAGE, DATA, SOURCES, XML),
    *(_EARLIER_TRIES, FILE_NAME),
)
_START_OF_A_RESULT = b'{\n  "version": 1,\n  "suite": '

JUNIT, SUMMARY = "junit.xml", "summary.md"
# Holds an empty file named after the fingerprint of each coverage report, since those look like any other project's.
LEDGER = ".muster-ledger"
_MERGING = "merging"
_COVERAGE_REPORTS = (XML, DATA, HTML)
_BEGINNINGS = {
    JUNIT: r'(<\?xml[^>]*>\s*)?<testsuites [^>]*name="muster"',
    SUMMARY: r"## [✅❌] muster\b",
    TOTALS: r'\{\s*"of": \[',
}
_PART_OF_HTML = re.compile(r".*\.(html|js|css|png)|status\.json|\.gitignore|\.DS_Store")
_SECONDS_TO_COPY = 60


_REPORTS = 0
_TAKEN = (errno.EACCES, errno.EAGAIN)


@dataclass(frozen=True)
class Claim:
    """Says that a run has planned this cell. The keys mean what they do in result.json."""

    cell: str
    commit: str
    run: str
    attempt: int
    source: str = ""
    began: float = 0.0

    def write(self, folder: Path) -> None:
        write_atomically(folder / FILE_NAME, json.dumps(asdict(self), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Claim | None:
        # A retry moves all of the first try's files aside.
        for place in (folder, folder / _EARLIER_TRIES / "1"):
            with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
                return known_fields(cls, json.loads((place / FILE_NAME).read_bytes()))
        return None


def cell_in(folder: Path) -> str | None:
    """Returns the cell whose claim or result is in this folder."""
    if claim := Claim.read(folder):
        return claim.cell
    with contextlib.suppress(BadInput):
        return CellResult.read(folder / RESULT).cell
    with contextlib.suppress(OSError), (folder / RESULT).open("rb") as damaged:
        return folder.name if damaged.read(len(_START_OF_A_RESULT)) == _START_OF_A_RESULT else None
    return None


def is_cell_folder(folder: Path) -> bool:
    """Returns whether muster made this folder. Earlier releases wrote no claim, so their files count as well."""
    if folder.is_symlink() or not os.path.isdir(folder):
        return False
    if cell := cell_in(folder):
        return cell == folder.name
    # A run of such a release may have been killed before it wrote the cell's result.
    logs = (log for pattern in ("logs", f"{_EARLIER_TRIES}/1/logs") for log in folder.glob(f"{pattern}/*.log"))
    with contextlib.suppress(OSError):
        ignored = (folder.parent / ".gitignore").read_bytes() == b"*\n"
        ours = any(log.name.startswith(("rank-", "setup-node-", "service-node-")) for log in logs)
        return ignored and ours and set(os.listdir(folder)) <= set(CONTENTS)
    return False


def check_cell_folder(folder: Path) -> None:
    """Raises BadInput if a cell's results would take the place of something that muster did not make."""
    empty = folder.is_dir() and not folder.is_symlink() and not _holds_more_than_a_draft(folder)
    if os.path.lexists(folder) and not (empty or is_cell_folder(folder)):
        raise in_the_way(folder, f"the results of cell {folder.name}")


def clear_cell_folder(folder: Path) -> None:
    """Removes an earlier run's files, and leaves those that a user has put beside them."""
    check_cell_folder(folder)
    for name in CONTENTS[:-1]:
        remove_path(folder / name)


def _holds_more_than_a_draft(folder: Path) -> bool:
    """Says whether a folder holds anything but the temporary file of a claim that was being written."""
    return any(not name.startswith(f".{FILE_NAME}.") for name in os.listdir(folder))


def in_the_way(path: Path, of_what: str) -> BadInput:
    """Returns the error for a user's file that stands where muster would write."""
    message = f"muster did not make this, and would overwrite it with {of_what}. Move it, or choose another --out"
    return BadInput(Problem(message, Place(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))))


def check(out: Path, cells: Iterable[str] = (), *, coverage: bool, reports: Sequence[str] = (JUNIT, SUMMARY)) -> None:
    """Raises BadInput if a user's file stands where these cells or reports would go. Changes nothing."""
    nearest = next(each for each in (out, *out.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        fault = "cannot be written to" if nearest.is_dir() else "is not a folder"
        raise BadInput(Problem(f"{fault}, so it cannot hold the results. Choose another --out", Place(str(nearest))))
    problems: list[Problem] = []
    for name in (*reports, TOTALS, *(_COVERAGE_REPORTS if coverage else ())):
        if not may_write(out, name):
            problems += in_the_way(out / name, "a report").problems
    for cell in cells:
        if cell == HTML and coverage:
            problems.append(Problem(f"a cell cannot be called {HTML}, as the coverage report is. Rename its suite"))
        try:
            check_cell_folder(out / cell)
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)


def create(out: Path) -> None:
    """Makes the folder, and has git ignore it unless that would hide a user's files."""
    out.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(out / ".gitignore") and (out.name == DEFAULT_RESULTS or not os.listdir(out)):
        write_atomically(out / ".gitignore", "*\n")
    if not (out / LEDGER / ".gitignore").exists():
        write_atomically(out / LEDGER / ".gitignore", "*\n")


def own_paths(out: Path) -> list[Path]:
    """Returns all that muster has made in the folder."""
    reports = [out / name for name in (*_BEGINNINGS, *_COVERAGE_REPORTS) if is_own_report(out, name)]
    return [out / LEDGER, *reports, *filter(is_cell_folder, sorted(out.glob("*")))]


def may_write(out: Path, name: str) -> bool:
    return not os.path.lexists(out / name) or is_own_report(out, name)


def is_own_report(out: Path, name: str) -> bool:
    """Says whether the report of this name is there, and muster made it."""
    path = out / name
    if path.is_symlink() or not path.exists():
        return False
    with contextlib.suppress(OSError, ValueError, KeyError):
        if name not in _BEGINNINGS:
            return _is_own_coverage(out, path)
        with path.open(encoding="utf-8", errors="replace") as file:
            return bool(re.match(_BEGINNINGS[name], file.read(500)))
    return False


def remove_reports(out: Path, names: Iterable[str]) -> None:
    """Removes those of these reports that muster made."""
    for path in [out / name for name in names if is_own_report(out, name)]:
        remove_path(path)


@contextlib.contextmanager
def new_coverage(out: Path, *, measured: bool) -> Iterator[None]:
    """Surrounds a merge: clears the last one's reports away, and notes the new ones as muster's."""
    check(out, coverage=measured, reports=())
    remove_reports(out, (*_COVERAGE_REPORTS, TOTALS))
    for fingerprint in (out / LEDGER).glob("*.sha256"):
        fingerprint.unlink(missing_ok=True)
    if measured:
        (out / LEDGER / _MERGING).touch()
    try:
        yield
    finally:
        for name in (TOTALS, *(_COVERAGE_REPORTS if measured else ())):
            with contextlib.suppress(FileNotFoundError):
                _ledger_entry(out, out / name).touch()
        (out / LEDGER / _MERGING).unlink(missing_ok=True)


def _is_own_coverage(out: Path, path: Path) -> bool:
    if path.is_dir() and not all(_PART_OF_HTML.fullmatch(name) for name in os.listdir(path)):
        return False
    if (out / LEDGER / _MERGING).exists() or _ledger_entry(out, path).exists():
        return True
    # Earlier releases kept no ledger, and an artifact may lack hidden files. The totals are written after the reports.
    totals = out / TOTALS
    if not is_own_report(out, TOTALS) or _ledger_entry(out, totals).exists():
        return False
    written_before = path.stat().st_mtime < totals.stat().st_mtime + _SECONDS_TO_COPY
    return written_before and bool(json.loads(totals.read_bytes())["percent"])


def _ledger_entry(out: Path, report: Path) -> Path:
    """Returns the path of the ledger's file for a report, which is named after the report's content."""
    if not report.is_dir():
        content = report.read_bytes()
    elif (report / "index.html").exists():
        content = (report / "index.html").read_bytes()
    else:
        content = repr(os.listdir(report)).encode()
    return out / LEDGER / f"{hashlib.sha256(content).hexdigest()}.sha256"


class FolderIsBusy(Busy):
    """Another run holds a cell's folder."""

    def __init__(self, out: Path, cell: str) -> None:
        super().__init__(f"another muster is at work on cell {cell} in {out}. Wait for it, or choose another --out")


def hold_cells(out: Path, cells: Sequence[str]) -> None:
    """Reserves these cells' folders, all or none, for as long as this process lives. Raises FolderIsBusy."""
    create(out)
    places = {cell: 1 + int(digest(cell, 14), 16) for cell in cells}
    for cell, place in places.items():
        if not _lock(out, place, fcntl.LOCK_EX | fcntl.LOCK_NB):
            for each in places.values():
                _lock(out, each, fcntl.LOCK_UN)
            raise FolderIsBusy(out, cell)


@contextlib.contextmanager
def writing_reports(out: Path) -> Iterator[None]:
    """Waits until no other muster writes the reports that all cells share."""
    create(out)
    _lock(out, _REPORTS, fcntl.LOCK_EX)
    try:
        yield
    finally:
        _lock(out, _REPORTS, fcntl.LOCK_UN)


def _lock(out: Path, place: int, operation: int) -> bool:
    """Locks or unlocks one byte of the lock file. Returns False if another process holds it."""
    try:
        fcntl.lockf(_file(out), operation, 1, place)
    except OSError as error:
        # Some network file systems have no locks. A run still takes no result but its own.
        return error.errno not in _TAKEN
    return True


@functools.cache
def _file(out: Path) -> int:
    """Opens the lock file once and for good, since closing it would end all of this process's locks."""
    return os.open(out / LEDGER / "lock", os.O_RDWR | os.O_CREAT, 0o666)
