"""The commands that act on a whole run: `run`, `images` and `cluster`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from muster.cli import options

if TYPE_CHECKING:
    from muster.model.plan import Selection


def _test_ids(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    if not all(each.strip() for each in values):
        raise click.BadParameter("it is empty; give an id such as tests/test_a.py::test_b")
    return values


@click.command("run")
@options.selecting
@click.option(
    "--test",
    "tests",
    multiple=True,
    metavar="ID",
    callback=_test_ids,
    help="Only this test of pytest, or those in this file or class. The cell is then not split into shards.",
)
@click.option(
    "--parallel",
    metavar="N",
    type=click.IntRange(min=1),
    help="Lanes at once.  [default: the suite's max-parallel, else its shards; 1 with --local]",
)
@options.out
@options.state
def run_command(
    selection: Selection,
    inputs: dict[str, str],
    tests: tuple[str, ...],
    parallel: int | None,
    out: Path | None,
    state: Path | None,
) -> None:
    """Create the nodes, run the jobs, delete the nodes and report."""
    from dataclasses import replace

    from muster.cli.planning import begin_login, plan_new_run
    from muster.plan.parts import id_from_root
    from muster.run.state import state_root

    root, results = options.root_and_results(out)
    try:
        selection = replace(selection, tests=tuple(id_from_root(root, each) for each in tests))
        plan = plan_new_run(selection, inputs, out)
    except BaseException:
        from muster.report.publishing import red_if_stopped  # which the login need not wait for

        with red_if_stopped(results):
            raise
    begin_login(plan)
    from muster.run.steps.in_sequence import run_lanes

    states = state_root(plan.config.root, state)
    # Whoever names the folder or the run will look for the results where they belong.
    may_move = not (out or plan.run_is_known)
    sys.exit(run_lanes(plan.config, plan.lanes, selection, plan.context, states, plan.out, parallel, may_move=may_move))


@click.group("images")
def images_group() -> None:
    """Build the images of muster.yml."""


@images_group.command("build")
@options.selecting
@click.option("--image", "keys", multiple=True, metavar="NAME", help="Only this image, or only this variant of it.")
@click.option(
    "--out",
    metavar="DIR",
    envvar="MUSTER_IMAGES",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Record the digests here. A run with MUSTER_IMAGES set to this folder builds nothing again.",
)
def build(selection: Selection, inputs: dict[str, str], keys: tuple[str, ...], out: Path | None) -> None:
    """Build and push the images that the cells use, and print each one's name and digest.

    The builder is Docker's buildx if its engine answers, else buildah; MUSTER_BUILDER chooses.
    """
    import tempfile

    from muster.config.load import load_config
    from muster.core import console, context
    from muster.core.errors import BadInput
    from muster.core.suggest import hint
    from muster.plan import needs
    from muster.plan.lanes import plan_lanes
    from muster.run.builds import ImageBuilds, check_records

    config = load_config(Path.cwd())
    lanes = plan_lanes(config, selection, context.detect(config.root, inputs))
    builds = needs.builds_of(cell for lane in lanes for cell in lane.cells)
    if not builds:
        raise BadInput(f"these cells use none of the `images` of {config.file}, so there is nothing to build")
    known = dict.fromkeys(name for each in builds for name in (each.name, each.key))
    if unknown := [key for key in keys if key not in known]:
        raise BadInput(*(f"these cells use no image `{key}`; {hint(key, known)}" for key in unknown))
    chosen = [each for each in builds if not keys or each.name in keys or each.key in keys]
    if out:
        check_records(out, chosen)
    with (
        tempfile.TemporaryDirectory(prefix="muster-images-") as scratch,
        ImageBuilds(config.root, chosen, out or Path(scratch), afresh=True) as building,
    ):
        for each in building.finish():
            console.data(f"{each.key} {each.reference}")


@click.group("cluster")
def cluster_group() -> None:
    """Bring whole clusters up, and take them down."""


@cluster_group.command("up")
@options.selecting
@click.option("--no-prepare", is_flag=True, help="Leave the `prepare` steps, and their images, for later.")
def up(selection: Selection, inputs: dict[str, str], no_prepare: bool) -> None:
    """Make what is missing of the cells' clusters, and run their `prepare` steps.

    Safe to repeat. For a cluster per run, or to prepare only once, later commands need the same MUSTER_RUN.
    """
    from muster.config.load import load_config
    from muster.run.clusters import cluster_up

    cluster_up(load_config(Path.cwd()), selection, inputs, prepare=not no_prepare)


@cluster_group.command("down")
@click.argument("suite", required=False)
@click.option("--only", multiple=True, metavar="AXIS=VALUE", callback=options.pairs, help="Only such cells' clusters.")
@click.option("--input", "inputs", multiple=True, metavar="NAME=VALUE", callback=options.pairs, help="A suite's input.")
@click.option("--keep", default="", metavar="PARTS", help="Parts of an Azure ML set-up to leave, as in aks,workspace.")
@click.option("--no-wait", is_flag=True, help="Return once the deletion of a cluster per run is requested.")
@click.option("--force", is_flag=True, help="Also where a failed job is being kept.")
def down(
    suite: str | None, only: list[tuple[str, str]], inputs: list[tuple[str, str]], keep: str, no_wait: bool, force: bool
) -> None:
    """Run the `teardown` steps, and delete the clusters that muster made.

    A cluster per run is found by its run, which MUSTER_RUN or GITHUB_RUN_ID names. A cluster that muster did not make
    is never deleted.
    """
    from muster.model.plan import Selection
    from muster.plan.clusters import config_for_deleting
    from muster.run.clusters import cluster_down

    parts = [part.strip() for part in keep.split(",") if part.strip()]
    selection = Selection(suite=suite or None, only=tuple(only))
    cluster_down(config_for_deleting(Path.cwd()), selection, dict(inputs), keep=parts, wait=not no_wait, force=force)
