"""Where the config and the repository's root are."""

from __future__ import annotations

from pathlib import Path

from muster.errors import BadInput

CONFIG_FILES = ("muster.yml", "muster.yaml", ".github/muster.yml", ".github/muster.yaml")


def find_config(start: Path) -> tuple[Path, str] | None:
    """The root, and the config's path in it. Looks from `start` upwards, to the top of the git repository."""
    start = start.resolve()
    for folder in (start, *start.parents):
        found = [name for name in CONFIG_FILES if (folder / name).is_file()] if folder.name != ".github" else []
        if len(found) > 1:
            raise BadInput(f"{folder} has both {found[0]} and {found[1]}; keep one")
        if found:
            return folder, found[0]
        if (folder / ".git").exists():
            break
    return None


def repository_root(start: Path) -> Path:
    """The top of the git repository, or `start` outside one."""
    start = start.resolve()
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), start)
