"""The project's Markdown pages, parsed."""

import re
from dataclasses import dataclass
from functools import cache

from markdown_it import MarkdownIt

from tests.support.tools import REPOSITORY

PAGES = sorted(
    path.relative_to(REPOSITORY).as_posix()
    for pattern in ("*.md", "docs/**/*.md", "examples/*.md", "examples/*/*.md")
    for path in REPOSITORY.glob(pattern)
)


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str


@cache
def tokens(page):
    return MarkdownIt("gfm-like", {"linkify": False}).parse((REPOSITORY / page).read_text(encoding="utf-8"))


def blocks(page):
    return [Block(page, each.map[0] + 1, each.info, each.content) for each in tokens(page) if each.type == "fence"]


def inline(page, kind):
    return [child for each in tokens(page) for child in each.children or () if child.type == kind]


def anchors(page):
    """As GitHub makes them of the headings."""
    parsed = tokens(page)
    headings = (parsed[index + 1] for index, each in enumerate(parsed) if each.type == "heading_open")
    texts = ("".join(child.content for child in each.children) for each in headings)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}
