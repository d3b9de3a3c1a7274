"""A copy of the actions and of muster, for a repository that names no other home for them."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import muster
from muster.action.install import BUNDLE, bundle
from muster.workflows.document import MARK

MARK_FILE = ".gitattributes"
_ATTRIBUTES = f"{MARK}, with all else in this folder. Do not edit.\n* linguist-generated -text\n"
# The repository's own rules may ignore a name such as `results/` or `*.txt`.
_IGNORE = "!*\n__pycache__/\n"
# A formatter's changes would make the copy stale. ruff is the one that reads settings from the folder itself.
_RUFF = 'exclude = ["*"]\nforce-exclude = true\n'


def vendored_files(extras: Iterable[str]) -> dict[str, bytes]:
    """{path inside the copy: content}, laid out like muster's own repository."""
    package, home = Path(muster.__file__).parent, bundle()
    sources = {
        f"generator/muster/{path.relative_to(package).as_posix()}": path
        for path in package.rglob("*")
        if _is_source(path.relative_to(package)) and path.is_file()
    }
    beside = [home / "LICENSE", home / "action.yml", *home.glob("actions/*/action.yml")]
    beside += [home / "locks" / f"{name}.txt" for name in ("base", "uv", *extras)]
    sources |= {path.relative_to(home).as_posix(): path for path in beside}
    files = {name: path.read_bytes() for name, path in sorted(sources.items())}
    return {MARK_FILE: _ATTRIBUTES.encode(), ".gitignore": _IGNORE.encode(), "ruff.toml": _RUFF.encode(), **files}


def _is_source(path: Path) -> bool:
    return not any(part in ("__pycache__", BUNDLE) or part.startswith(".") for part in path.parts)
