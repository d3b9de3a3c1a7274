"""Source text into the types that a schema asks for. What does not fit is left for validation to report."""

from __future__ import annotations

import re
from typing import Any

from muster.config.keys import Schema, forms, types
from muster.config.source import Map, Node, Seq, Text

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_NUMBER = re.compile(r"[-+]?([0-9]{1,18}\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


def coerce(node: Node, schema: Schema) -> Any:
    by_type = {name: form for form in reversed(forms(schema)) for name in types(form)}
    if isinstance(node, Seq):
        return [coerce(item, _schema(by_type.get("array", {}).get("items"))) for item in node]
    if isinstance(node, Map):
        if "object" not in by_type and "array" in by_type:
            return coerce(Seq(node.place, [node]), schema)
        return {key: coerce(value, _property(by_type.get("object", {}), key)) for key, value in node.items()}
    return _scalar(node, by_type) if by_type else _untyped(node)


def _property(form: Schema, key: str) -> Schema:
    return _schema(form.get("properties", {}).get(key, form.get("additionalProperties")))


def _schema(found: Any) -> Schema:
    return found if isinstance(found, dict) else {}


def _scalar(text: Text, by_type: dict[str, Schema]) -> Any:
    if text.is_null:
        return {} if "object" in by_type else [] if "array" in by_type else None
    if "boolean" in by_type and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if ("integer" in by_type or "number" in by_type) and _INTEGER.fullmatch(text):
        return int(text)
    if "number" in by_type and _NUMBER.fullmatch(text):
        return float(text)
    # `a, b` without brackets is more likely a list than one value.
    if "array" in by_type and "string" not in by_type and (text.quoted or ", " not in text):
        return [coerce(text, _schema(by_type["array"].get("items")))]
    if by_type.get("string", {}).keys() & {"minLength", "pattern", "enum"} and "\n" not in text[:-1]:
        return text.removesuffix("\n")  # a name or a path, written after `>` or `|`
    return str(text)


def _untyped(text: Text) -> Any:
    """As YAML 1.2 reads it, except that a number which would lose digits, such as 3.10 or 007, stays text."""
    if text.is_null:
        return None
    if not text.quoted:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if re.fullmatch("0o[0-7]{1,18}", text):
            return int(text, 8)
        if _INTEGER.fullmatch(text):
            return int(text) if str(int(text)) == text else str(text)
        if _NUMBER.fullmatch(text) and ("e" in text.lower() or str(float(text)) == text):
            return float(text)
    return str(text)
