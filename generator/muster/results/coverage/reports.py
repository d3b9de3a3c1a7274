"""Writes the coverage reports of each cell and of all cells together."""

from __future__ import annotations

import io
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from coverage.exceptions import ConfigError, CoverageException, NoDataError
from coverage.results import display_covered

from muster.console.text import counted
from muster.results.coverage.data import DamagedData, Measurement
from muster.results.coverage.paths import SourceTree
from muster.results.coverage.sources import Sources
from muster.results.coverage.totals import DATA, HTML, SOURCES, XML, Totals
from muster.results.finding import StoredCell
from muster.results.model import RAW_COVERAGE

_SQLITE_SIDE_FILES = ("-journal", "-wal", "-shm")


def from_nodes(root: Path, out: Path, cells: Sequence[StoredCell], totals: Totals) -> None:
    """Maps the nodes' data to the checkout, and reports it."""
    sources = Sources.of_checkout(root)
    try:
        tree = SourceTree(root, out, sources.aliases)
    except ConfigError as error:
        sources.notes.append(f"The project's coverage setting [paths] was not used: {error}")
        tree = SourceTree(root, out, {})
    measured = []
    for cell in cells:
        for stale in (DATA, SOURCES, XML):
            (cell.folder / stale).unlink(missing_ok=True)
        measurement = Measurement.total(_raw_data(cell, tree, totals.notes))
        if measurement.lines:
            measurement.write(cell.folder / DATA)
            sources.pack(measurement.lines, cell.folder / SOURCES)
            measured.append((cell, measurement))
    _report(sources, root, out, measured, totals, cell_xml=True)


def from_artifacts(root: Path, out: Path, cells: Sequence[StoredCell], totals: Totals) -> None:
    """Reports what `from_nodes` left in each cell's folder, and changes nothing there."""
    with tempfile.TemporaryDirectory(prefix="muster-sources-") as folder:
        sources = Sources(Path(folder))
        measured = []
        for cell in cells:
            try:
                if (cell.folder / DATA).exists():
                    names = {name: name for name in sources.unpack(cell.folder / SOURCES)}
                    measurement = Measurement.read(cell.folder / DATA, names.get)
                else:
                    # The cell's job may have ended before its coverage step. A checkout, if there is one, makes up.
                    measurement = Measurement.total(_raw_data(cell, SourceTree(root, out, {}), totals.notes))
                    _borrow(Sources.of_checkout(root), measurement, sources)
            except DamagedData as error:
                totals.notes.append(f"{cell.result.cell}: its coverage is damaged and was left out: {error}.")
                continue
            if measurement.lines:
                measured.append((cell, measurement))
        _report(sources, root, out, measured, totals, cell_xml=False)


def _borrow(checkout: Sources, measurement: Measurement, sources: Sources) -> None:
    sources.options = sources.options or checkout.options
    for name in measurement.lines:
        if not (sources.root / name).exists():
            (sources.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(checkout.root / name, sources.root / name)


def _raw_files(cell: StoredCell) -> Iterator[Path]:
    paths = sorted((cell.folder / RAW_COVERAGE).rglob("*"))
    return (path for path in paths if path.is_file() and not path.name.endswith(_SQLITE_SIDE_FILES))


def _raw_data(cell: StoredCell, tree: SourceTree, notes: list[str]) -> Iterator[Measurement]:
    found: dict[str, str | None] = {}

    def rename(recorded: str) -> str | None:
        if recorded not in found:
            found[recorded] = tree.find(recorded, cell.result.checkouts)
        return found[recorded]

    damaged = []
    for path in _raw_files(cell):
        try:
            yield Measurement.read(path, rename)
        except DamagedData as error:
            damaged.append(f"{path.relative_to(cell.folder)}: {error}")
    if damaged:
        notes.append(f"{cell.result.cell}: left out {counted(len(damaged), 'damaged data file')} ({damaged[0]}).")
    if found and not any(found.values()):
        notes.append(
            f"{cell.result.cell}: none of the measured files, such as {min(found)}, is in the checkout. "
            "Map them with coverage's [paths] setting."
        )


def _report(
    sources: Sources,
    root: Path,
    out: Path,
    measured: Sequence[tuple[StoredCell, Measurement]],
    totals: Totals,
    *,
    cell_xml: bool,
) -> None:
    whole = Measurement.total(measurement for _, measurement in measured)
    overall = _write_merged(sources, whole, out, totals) if measured else None
    if overall is not None:
        precision = sources.options.get("report:precision", 0)
        totals.percent, totals.branches = display_covered(overall, precision), whole.has_branches
        # Spelt as the project's own data is, or `coverage combine` would not match the files up.
        whole.write(out / DATA, "" if sources.options.get("run:relative_files") else f"{root.resolve()}/")
        for cell, measurement in measured:
            xml = cell.folder / XML if cell_xml else None
            share = overall if len(measured) == 1 else _percentage(sources, measurement, xml)
            if xml and len(measured) == 1:
                shutil.copyfile(out / XML, xml)
            if share is not None and any(measurement.lines.values()):
                totals.cells[cell.result.cell] = display_covered(share, precision)
        for suite in {cell.result.suite for cell, _ in measured}:
            parts = [measurement for cell, measurement in measured if cell.result.suite == suite]
            share = overall if len(parts) == len(measured) else _percentage(sources, Measurement.total(parts))
            if share is not None:
                totals.suites[suite] = share
    if whole.lost_branches:
        sources.notes.append(
            "Branch coverage is left out, because part of the data has only lines. "
            "Set `branch = true` in the project's coverage settings, or pass --cov-branch with --cov."
        )
    totals.notes += dict.fromkeys(sources.notes)


def _percentage(sources: Sources, measurement: Measurement, xml: Path | None = None) -> float | None:
    try:
        with sources.reporter(measurement) as reporter:
            return reporter.xml_report(outfile=str(xml)) if xml else reporter.report(file=io.StringIO())
    except NoDataError:
        return None


def _write_merged(sources: Sources, whole: Measurement, out: Path, totals: Totals) -> float | None:
    table = io.StringIO()
    try:
        with sources.reporter(whole) as reporter:
            percentage = reporter.report(file=table)
            reporter.xml_report(outfile=str(out / XML))
            reporter.html_report(directory=str(out / HTML))
    except NoDataError:
        sources.notes.append("The project's coverage settings leave out every file that was measured.")
        return None
    except (ConfigError, CoverageException) as error:
        sources.notes.append(f"No coverage report could be made: {error}")
        return None
    totals.table = table.getvalue().strip("\n")
    return percentage
