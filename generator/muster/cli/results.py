"""The commands that work on stored results: `coverage`, `report` and `record`."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import click

from muster.cli import options

_from = click.option(
    "--from",
    "folders",
    multiple=True,
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to look for results, at any depth, such as downloaded artifacts.  [default: the results folder]",
)


@click.command("coverage")
@options.out
@options.partial
def coverage_command(out: Path | None, partial: bool) -> None:
    """Merge the coverage in the results folder, offline.

    Maps the nodes' paths to this checkout, prints the table, and writes coverage.xml, htmlcov/ and coverage.dat.
    Exits with 1 if the coverage is under the job's `fail-under`.
    """
    from muster.core import console
    from muster.report import folder
    from muster.report.discovery import find_results
    from muster.report.publishing import merge_into

    root, out = options.root_and_results(out)
    findings = find_results([out], None)
    for unreadable in findings.unreadable:
        console.warning(unreadable)
    if not findings.cells:
        console.warning(f"{out} holds no results, so there is no coverage to merge; `muster run` makes them")
    if not out.exists():
        return
    folder.check(out, coverage=any(result.measured for result in findings.results), reports=())
    if findings.cells and not any(result.measured for result in findings.results):
        console.info("No cell measured coverage.")
    totals = merge_into(root, out, findings.cells, partial=partial, from_artifacts=False)
    sys.exit(1 if totals.shortfalls else 0)


def _cell_ids(context: click.Context, parameter: click.Parameter, value: str | None) -> list[str] | None:
    if value is None:
        return None
    if not value.strip():
        # An output that a failed job never set must not read as "nothing was planned".
        raise click.BadParameter("it is empty; pass [] if no cell was planned")
    if value.lstrip()[0] not in "[{":
        return value.replace(",", " ").split()
    try:
        plan = json.loads(value)
        cells = plan["cells"] if isinstance(plan, dict) else plan
        ids = [each["id"] if isinstance(each, dict) else each for each in cells]
        if all(isinstance(each, str) for each in ids):
            return ids
    except (ValueError, KeyError, TypeError):
        pass
    raise click.BadParameter("it is neither a JSON list of cell ids nor the output of `muster plan --json`")


@click.command("report")
@_from
@click.option(
    "--planned",
    metavar="IDS",
    callback=_cell_ids,
    help="The cells that must have a result: ids between commas, a JSON list, or the output of `plan --json`.",
)
@options.out
@options.partial
def report_command(folders: tuple[Path, ...], planned: list[str] | None, out: Path | None, partial: bool) -> None:
    """Make one report of stored results, and fail unless every cell passed.

    Takes each cell's newest attempt, and writes summary.md, junit.xml and the merged coverage to the results folder.
    Needs neither a checkout nor muster.yml.
    """
    from muster.core import console
    from muster.core.context import source_digest
    from muster.report.discovery import find_results
    from muster.report.folder import own_paths
    from muster.report.publishing import red_if_stopped, report_artifacts

    root, out = options.root_and_results(out)
    with red_if_stopped(out):
        findings = find_results(folders or [out], planned)
        tested = {result.source for result in findings.results} - {""}
        if tested and source_digest(root, own_paths(out)) not in ("", *tested):
            console.warning("these results are of another commit or working tree than the one that is here now")
        code = report_artifacts(root, out, findings, planned=planned is not None, partial=partial)
    sys.exit(code)


@click.command("record")
@_from
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="NAME=VALUE",
    callback=options.pairs,
    help="A suite's input, as the run had it. Needed only where it chooses the file to write.",
)
def record_command(folders: tuple[Path, ...], inputs: list[tuple[str, str]]) -> None:
    """Write the tests' `durations` and the baselines of `expect.metrics` from a run's results.

    Takes the time of each test that did not fail, and the metrics of each cell that passed, or that only its baselines
    kept from passing. Other tests and cells keep their entries.
    Exits with 1 if a cell of the results could not be recorded.
    """
    from muster.config.load import load_config
    from muster.core.paths import DEFAULT_RESULTS
    from muster.run.recording import record_results

    config = load_config(Path.cwd())
    sys.exit(record_results(config, folders or [config.root / DEFAULT_RESULTS], dict(inputs)))
