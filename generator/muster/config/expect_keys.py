"""The keys under a job's `expect`."""

from __future__ import annotations

from collections.abc import Mapping

from muster.config.keys import STRING, Schema, listing, mapping, record, text

_TEXT_CHECKS = {
    "equals": {**STRING, "description": "It is this text, but for line breaks at the end."},
    "contains": text("It holds this text."),
    "matches": text("It holds a match of this regular expression."),
    "lacks": text("It holds no match of this regular expression."),
}
_FOLDER_CHECKS = {
    "directory": {"type": "boolean", "description": "It is a directory, or with `false` a file."},
    "files": listing("It is a directory that holds exactly these files, at any depth.", STRING),
}
_WHERE = {"enum": ["any", "every"], "description": "Where it has to hold. Default: any, but every with `lacks`."}


def _expectations(description: str, keys: Mapping[str, Schema]) -> Schema:
    """Returns the schema of one expectation with these keys, or of a list of such."""
    one = {"type": "object", "properties": {**keys, "nodes": _WHERE}, "additionalProperties": False}
    return {**one, "type": ["object", "array"], "items": one, "description": description}


EXPECT = record(
    "What a job that passed must also have printed or written.",
    {
        "logs": _expectations("A check on the ranks' logs, or a list of checks.", _TEXT_CHECKS),
        "files": mapping(
            "Checks by the path of an output file. `{}` asks only that it is there.",
            _expectations("A check, or a list of checks.", {**_TEXT_CHECKS, **_FOLDER_CHECKS}),
        ),
    },
)
