"""`${{ matrix.NAME }}` and `${{ muster.NAME }}`. Every other placeholder stays as it is."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from muster.config.source import Map, Node, Seq, Text
from muster.config.suggest import hint, nearest
from muster.errors import BadInput, Place, Problem
from muster.ownership import slug

PLACEHOLDER = re.compile(r"\$\{\{\s*((?:matrix|muster)\.[^{}]*)\}\}")
_FORM = re.compile(r"([\w-]+(?:\.[\w-]+)+)\s*(\|\s*slug\s*)?")
_ATTEMPT = re.compile(r"(?:\$\{\{?|\{\{)\s*(\w+)\.([\w-]+)")
_HARMLESS = re.compile(r"[\w@%+=:,./-]*", re.ASCII)


def is_risky(expression: str, value: str) -> bool:
    """Whether this is an input, which whoever starts the run chooses, and a shell or a parser could act on it."""
    return expression.startswith("muster.inputs.") and not _HARMLESS.fullmatch(value)


def has_placeholder(text: str) -> bool:
    return "${{" in text and PLACEHOLDER.search(text) is not None


def holds_placeholder(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_placeholder, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_placeholder, value))
    return isinstance(value, str) and has_placeholder(value)


@dataclass
class Placeholders:
    """One cell's values. A matrix key that only `siblings`, the suite's other cells, have is unset in this one.

    `guarded` is for text that may be code in a language that muster does not know: a risky input is refused there,
    unless it is a value on its own.
    """

    matrix: Mapping[str, Any]
    muster: Mapping[str, Any]
    siblings: Sequence[Mapping[str, Any]] = ()
    guarded: bool = False
    used: set[str] = field(default_factory=set)

    def fill_map(self, node: Map, problems: list[Problem]) -> Map:
        entries = ((key, self.fill(value, problems)) for key, value in node.items())
        return Map(node.place, ((key, value) for key, value in entries if value is not None))

    def fill(self, node: Node, problems: list[Problem]) -> Node | None:
        """None if the value is just one placeholder, and that is unset: the key or item is then left out."""
        if isinstance(node, Map):
            return self.fill_map(node, problems)
        if isinstance(node, Seq):
            filled = (self.fill(item, problems) for item in node)
            return Seq(node.place, (item for item in filled if item is not None))
        problems += self._near_misses(node)
        if not has_placeholder(node):
            return node
        try:
            value = self._replace(node, node.place)
        except BadInput as error:
            problems.extend(error.problems)
            return node
        return None if value is None else _placed(value, node)

    def _near_misses(self, text: Text) -> Iterator[Problem]:
        """With a brace too few or `matrix` misspelt, it would stay in the text unnoticed."""
        for found in _ATTEMPT.finditer(text):
            if found[2] in self.matrix and not PLACEHOLDER.match(text, found.start()) and nearest(found[1], ["matrix"]):
                message = f"`{found[0]}` does not make a placeholder; write ${{{{ matrix.{found[2]} }}}}"
                yield Problem(message, text.place)

    def expand(self, value: Any, file: str, text: str) -> Any:
        """The same for plain values, which another system's parser made of `text`. Raises BadInput."""
        if isinstance(value, Mapping):
            return {key: self.expand(each, file, text) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.expand(each, file, text) for each in value]
        if not (isinstance(value, str) and (first := PLACEHOLDER.search(value))):
            return value
        before, found, _ = text.partition(first[0])
        filled = self._replace(value, Place(file, before.count("\n") + 1 if found else None))
        return "" if filled is None else filled

    def _replace(self, text: str, place: Place) -> Any:
        if whole := PLACEHOLDER.fullmatch(text):
            return self._value(whole[1], place)
        return self.within(text, place)

    def within(self, text: str, place: Place, insert: Callable[[re.Match[str], str], str] | None = None) -> str:
        """Replaces in one pass, so that no value is read as a placeholder itself."""

        def replacement(match: re.Match[str]) -> str:
            value = self._value(match[1], place)
            if isinstance(value, Mapping):
                example = f"${{{{ {match[1].strip()}.{next(iter(value), 'KEY')} }}}}"
                raise BadInput(Problem(f"{match[0]} is an object; name one of its keys, as in {example}", place))
            if isinstance(value, list):
                raise BadInput(Problem(f"{match[0]} is a list, so it must be the key's whole value", place))
            if self.guarded and is_risky(match[1], value or ""):
                message = f"{match[0]} could be read as code here, so it may hold only letters, digits and @%+=:,./_-"
                raise BadInput(Problem(f"{message}; pass other text through an environment variable", place))
            return insert(match, value or "") if insert else value or ""

        return PLACEHOLDER.sub(replacement, text)

    def _value(self, expression: str, place: Place) -> Any:
        shown = f"${{{{ {expression.strip()} }}}}"
        form = _FORM.fullmatch(expression)
        if not form:
            raise BadInput(
                Problem(f"{shown}: a placeholder is a name, with `| slug` at most; it has no operators", place)
            )
        self.used.add(form[1])
        scope, *path = form[1].split(".")
        value: Any = self.matrix if scope == "matrix" else self.muster
        for depth, step in enumerate(path):
            if not isinstance(value, Mapping) or step not in value:
                others = self.siblings if scope == "matrix" else ()
                if any(_at(other, path) is not None for other in others):
                    return None
                parents = [value, *(_at(other, path[:depth]) for other in others)]
                known = [key for parent in parents if isinstance(parent, Mapping) for key in parent]
                parent = ".".join([scope, *path[:depth]])
                raise BadInput(Problem(f"{shown}: {parent} has no `{step}` here; {hint(step, known)}", place))
            value = value[step]
        if form[2] and not isinstance(value, str):
            raise BadInput(Problem(f"{shown}: only text has a slug; name one of the object's keys", place))
        return slug(value) if form[2] else value


def _at(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


def _placed(value: Any, like: Text) -> Node:
    if isinstance(value, Mapping):
        return Map(like.place, ((key, _placed(each, like)) for key, each in value.items()))
    if isinstance(value, list):
        return Seq(like.place, (_placed(each, like) for each in value))
    return Text(value, like.place, quoted=like.quoted or Text(value, like.place).is_null)
