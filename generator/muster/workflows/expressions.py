"""GitHub's expressions, and how a config's text stays out of them."""

from __future__ import annotations

from muster.errors import BadInput, Place, Problem


def expression(source: str) -> str:
    return f"${{{{ {source} }}}}"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def all_of(*conditions: str) -> str:
    """Empty conditions are true, and so is an empty result."""
    listed = [each for each in conditions if each]
    return " && ".join(f"({each})" if len(listed) > 1 and _is_alternative(each) else each for each in listed)


def _is_alternative(condition: str) -> bool:
    depth = 0
    for character in "".join(condition.split("'")[::2]):
        depth += {"(": 1, ")": -1}.get(character, 0)
        if character == "|" and not depth:
            return True
    return False


def plain(text: str, what: str, place: Place | None) -> str:
    """`text`, for a place in a workflow that has no way to escape an expression."""
    if "${{" in text:
        message = f"{what} holds `${{{{`, which GitHub would evaluate instead of keeping as text; remove it: {text!r}"
        raise BadInput(Problem(message, place))
    return text
