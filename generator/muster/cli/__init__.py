"""The `muster` command. Each subcommand imports the rest of muster only when it runs, so that all start quickly."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading
from pathlib import Path

import click

from muster import __version__
from muster.cli import authoring, job, pool, reference, results, running, upkeep
from muster.core.errors import Cancelled
from muster.run.signals import cancellable


@click.group(
    commands=[
        authoring.init_command,
        reference.keys_command,
        authoring.plan_command,
        authoring.render_command,
        authoring.generate_command,
        running.run_command,
        running.images_group,
        running.cluster_group,
        pool.pool_group,
        job.job_group,
        results.coverage_command,
        results.report_command,
        results.record_command,
        upkeep.doctor_command,
        upkeep.sweep_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "-C",
    "directory",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Run as if started in DIR.",
)
@click.version_option(__version__, message="muster %(version)s")
def muster(directory: Path | None) -> None:
    """Run multi-node tests from GitHub Actions or a laptop, and leave nothing running."""
    if directory:
        os.chdir(directory)


def main() -> None:
    """Runs the command, and turns whatever it raises into a message and an exit code."""
    # Imports make many objects and little garbage, and at the end nothing needs collecting.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Python has None for a stream that the caller has closed, as with `>&-`.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115 (it stays open)
    try:
        with cancellable():
            muster(prog_name="muster")
    except SystemExit:
        raise
    except BaseException as error:
        from muster.cli.failure import explain

        code = explain(error)
        if isinstance(error, Cancelled) and sum(not each.daemon for each in threading.enumerate()) > 1:
            # Python would wait for these, as for an SDK's workers that go on uploading.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(code)
        sys.exit(code)
