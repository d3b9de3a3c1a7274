"""Options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

partial = click.option(
    "--partial", is_flag=True, help="These are only some of the cells or shards: do not apply `fail-under`."
)


def pairs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[tuple[str, str]]:
    """Splits each NAME=VALUE of an option that may be repeated."""
    split = [value.partition("=") for value in values]
    for name, equals, _ in split:
        if not (name and equals):
            raise click.BadParameter(f"{name!r} is not of the form {parameter.metavar}")
    return [(name, value) for name, _, value in split]


def _duration(context: click.Context, parameter: click.Parameter, value: str | None) -> float | None:
    from muster.core.durations import parse_duration

    try:
        return parse_duration(value) if value else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


container = click.option("--container", is_flag=True, help="With --local: each node is a container of the job's image.")


def check_container(local: bool, container: bool) -> None:
    if container and not local:
        raise click.UsageError("--container goes with --local. Without that, a node type's `container` key decides")


_SELECTING = [
    click.argument("suite", required=False),
    click.option("--only", multiple=True, metavar="AXIS=VALUE", callback=pairs, help="Only cells with this value."),
    click.option("--cell", "cells", multiple=True, metavar="ID", help="Only this cell."),
    click.option("--lane", metavar="ID", help="Only this lane."),
    click.option("--input", "inputs", multiple=True, metavar="NAME=VALUE", callback=pairs, help="A suite's input."),
    click.option("--local", is_flag=True, help="Rehearse on this machine, whatever the node type."),
    container,
    click.option("--keep", metavar="DURATION", callback=_duration, help="Hold a failed job's nodes, as in 30m."),
]


def selecting(command: Command) -> Command:
    """Adds SUITE and the options that narrow it. The command receives `selection` and `inputs`."""

    @functools.wraps(command)
    def with_selection(*, only: list[tuple[str, str]], inputs: list[tuple[str, str]], **given: Any) -> None:
        from muster.model.plan import Selection

        chosen: dict[str, Any] = {name: given.pop(name) or None for name in ("suite", "lane")}
        chosen |= {name: given.pop(name) for name in ("cells", "local", "container", "keep")}
        check_container(chosen["local"], chosen["container"])
        selection = Selection(only=tuple(only), **chosen)
        command(selection=selection, inputs=dict(inputs), **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_SELECTING), with_selection)


out = click.option(
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="The results folder.  [default: muster-results in the repository's root]",
)

state = click.option(
    "--state",
    metavar="DIR",
    envvar="MUSTER_STATE",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="The private folder that the steps share (MUSTER_STATE).  [default: in the temporary folder]",
)


run_id = click.option(
    "--run",
    metavar="ID",
    help="The run's id.  [default: MUSTER_RUN, GITHUB_RUN_ID, else the newest in the state folder]",
)

repo_id = click.option(
    "--repo", metavar="ID", help="GitHub's numeric id of the repository, to reach a workflow's run from elsewhere."
)


def root_and_results(out: Path | None) -> tuple[Path, Path]:
    """Returns the repository's root and the results folder. No config has to be there."""
    from muster.core.paths import DEFAULT_RESULTS, find_config, repository_root

    found = find_config(Path.cwd())
    root = found[0] if found else repository_root(Path.cwd())
    return root, out or root / DEFAULT_RESULTS
