"""What a node's log is called in the results and on the console."""

from __future__ import annotations

import re


def result_path(path: str) -> str:
    """An elastic job's nodes write a numbered part for each round."""
    return re.sub(r"^(logs/rank-\d+)\.\d+\.log$", r"\1.log", path)


def label(path: str) -> str:
    name = result_path(path).removeprefix("logs/").removesuffix(".log")
    return name.replace("-", " ") if re.fullmatch(r"(rank|setup-node)-\d+", name) else name
