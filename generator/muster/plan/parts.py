"""Makes the cells that run only a part of a job's tests: its shards, and the one that `--test` asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from muster.core.errors import BadInput
from muster.model.plan import Cell, Shard
from muster.model.registry import known
from muster.plan.entries import Entries

_SHARD_SUFFIX = re.compile(r"_shard-\d+-of-\d+$")


def whole_id(cell: str) -> str:
    """Returns the id of the cell of which this would be a shard."""
    return _SHARD_SUFFIX.sub("", cell)


def runs_pytest(cell: Cell) -> bool:
    return any(role.pytest for role in cell.job.workload.agent_roles())


def shards_of(cell: Cell, count: int) -> list[Shard]:
    """Returns the shards into which `shards: count` splits the cell. None of them lacks an entry of `pytest-each`."""
    count = min(count, len(cell.job.workload.pytest_entries()) or count)
    return [Shard(cell.id, index, count) for index in range(1, count + 1)]


def most_shards(cells: Iterable[Cell]) -> int:
    """Returns how many shards the most divided of these cells has, which is 1 if none is divided."""
    return max((cell.shard.count for cell in cells if cell.shard), default=1)


def room_for_shards(cells: Sequence[Cell]) -> int | None:
    """Returns how many of a suite's cells always fit on its nodes at once, if it has shards and that is known.

    Any more would wait for the others, and could pass their `start-timeout`.
    """
    sizes = [known()[cell.cluster.provider].size_of(cell.node_type) for cell in cells]
    fitting = [max(1, size // cell.job.nodes.max) for size, cell in zip(sizes, cells, strict=True) if size]
    return min(fitting) if fitting and most_shards(cells) > 1 else None


def why_whole(cell: Cell) -> str | None:
    """Says why a pytest cell cannot be split, if it cannot."""
    if len(cell.job.workload.pytest_entries()) == 1:
        return "its `pytest-each` has only one entry"
    if _asks_for_output(cell.job.settings.expect):
        return "its `expect` asks for output that only one shard might give. Only `logs` with `lacks` can be split"
    return None


def id_from_root(root: Path, test: str) -> str:
    """Returns an id of `--test` with a relative path, since the nodes have the files elsewhere. Raises BadInput."""
    path, separator, name = test.partition("::")
    if not Path(path).is_absolute():
        return test
    # The file itself may be a link that leads out of the repository.
    real = Path(path).resolve() if Path(path).is_dir() else Path(path).parent.resolve() / Path(path).name
    if not real.is_relative_to(root.resolve()):
        raise BadInput(f"--test: {path} is outside {root}, which is all that the nodes get. Give a path within it")
    return real.relative_to(root.resolve()).as_posix() + separator + name


def with_only(root: Path, cell: Cell, tests: Sequence[str]) -> Cell:
    """Returns the cell as it runs just these tests. If it can have none of them, its `only_tests` stay empty."""
    if cell.job.workload.pytest_entries():
        tests = list(filter(Entries(root, cell.job).holding, tests))
    if not (tests and runs_pytest(cell)):
        return cell
    job, bans = cell.job, _bans(cell.job.settings.expect)
    if _asks_for_output(job.settings.expect):
        note = f"with --test, {cell.id} is not held to the output that `expect` asks of all its tests together"
        settings = replace(job.settings, expect={"logs": bans} if bans else {})
        job = replace(job, settings=settings, notes=(*job.notes, note))
    return replace(cell, job=job, only_tests=tuple(dict.fromkeys(tests)))


def _asks_for_output(expect: Mapping[str, Any]) -> bool:
    return bool(expect.get("files") or expect.get("metrics")) or _bans(expect) != _log_checks(expect)


def _log_checks(expect: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    written = expect.get("logs", [])
    return written if isinstance(written, list) else [written]


def _bans(expect: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the expectations that hold for a job exactly if they hold for each part of it."""
    checks = _log_checks(expect)
    return [each for each in checks if each.keys() <= {"lacks", "nodes"} and each.get("nodes") != "any"]
