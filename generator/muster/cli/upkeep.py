"""The commands that visit clusters outside a run: `doctor` and `sweep`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from muster.cli import options


@click.command("doctor")
@click.option("--cluster", "names", multiple=True, metavar="NAME", help="Only this cluster.")
@click.option("--setup", is_flag=True, help="Only print the policies and roles, offline.")
def doctor_command(names: tuple[str, ...], setup: bool) -> None:
    """Check logins, clusters, rights and leftovers, and print the policies and roles that this config needs.

    Creates nothing. Exits 3 if a check fails.
    """
    from muster.config.load import load_config
    from muster.core import console, context
    from muster.core.errors import BadInput
    from muster.plan.clusters import find_targets
    from muster.plan.registries import cells_with_images
    from muster.run import doctor

    config = load_config(Path.cwd())
    run = context.detect(config.root)
    targets, problems = find_targets(config, run, names)
    if problems:
        raise BadInput(*problems)
    if not names:
        targets = [each for each in targets if doctor.has_much_to_check(each)] or targets
    if setup:
        for target in targets:
            doctor.validate(target)
    cells, unplanned = cells_with_images(config, run)
    for problem in unplanned:
        console.warning(f"rights in a registry may be missing below: {problem.message}", problem.place)
    # The checks come last, where they are seen without scrolling.
    for target in targets:
        for title, text in doctor.guide(target, cells, config.root).items():
            console.data(f"# {target.cluster.name}: {title}\n{text.rstrip()}\n")
    if setup:
        return
    failed = False
    for target in targets:
        console.data(f"cluster {target.cluster.name} ({target.cluster.provider})")
        for check in doctor.examine(target, run.repo):
            detail = f": {check.detail}".replace("\n", "\n          ") if check.detail else ""
            console.data(f"  {'ok    ' if check.passed else 'FAILED'}  {check.subject}{detail}")
            failed |= not check.passed
    sys.exit(3 if failed else 0)


@click.command("sweep")
@click.option("--cluster", "names", multiple=True, metavar="NAME", help="Only this cluster.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@click.option("--wait/--no-wait", default=True, help="Wait until it is gone, for up to an hour.  [default: wait]")
@options.repo_id
def sweep_command(names: tuple[str, ...], dry_run: bool, wait: bool, repo: str | None) -> None:
    """Delete what this repository's runs left behind.

    That is each pool, job and cluster that has expired, and with GITHUB_TOKEN and GITHUB_REPOSITORY also each whose
    run is over, unless it is being kept. Exits 3 if something could not be deleted.
    """
    from muster.core import console, context
    from muster.core.errors import BadInput
    from muster.plan.clusters import config_for_deleting, find_targets
    from muster.run.deletion.sweep import sweep_all

    config = config_for_deleting(Path.cwd())
    run = context.detect(config.root)
    targets, problems = find_targets(config, run, names, any_input=True)
    succeeded = sweep_all([each.cluster for each in targets], repo or run.repo, dry_run=dry_run, wait=wait)
    for problem in problems:
        console.error(f"a cluster with placeholders may not have been swept: {problem.message}", problem.place)
    sys.exit(3 if not succeeded else BadInput.exit_code if problems else 0)
