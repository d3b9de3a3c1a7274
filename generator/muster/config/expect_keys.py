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


_METRIC = {
    "log": text("A regular expression whose one group is the number. The last match in each rank's log counts."),
    "file": text("A JSON file that the job writes, in the checkout or in `$MUSTER_OUTPUT`."),
    "key": text("Where the number is in `file`, as in `train.loss` or `history.-1.loss`. Default: the whole file."),
    "min": {"type": "number", "description": "The number is at least this."},
    "max": {"type": "number", "description": "The number is at most this."},
    "baseline": text("A committed JSON file with each cell's usual number. `muster record` writes it."),
    "within": {
        **STRING,
        "pattern": r"^[-+]?[0-9]{1,9}(\.[0-9]{1,18})?%$",
        "patternErrorMessage": "give a percentage: -5% limits a fall, +5% a rise, and 5% both",
        "description": "How far from the baseline the number may be: `-5%` limits a fall, `+5%` a rise, `5%` both.",
    },
}

EXPECT = record(
    "What a job that passed must also have printed or written.",
    {
        "logs": _expectations("A check on the ranks' logs, or a list of checks.", _TEXT_CHECKS),
        "files": mapping(
            "Checks by the path of an output file. `{}` asks only that it is there.",
            _expectations("A check, or a list of checks.", {**_TEXT_CHECKS, **_FOLDER_CHECKS}),
        ),
        "metrics": mapping(
            "Numbers from the logs or from JSON files, by name, each held to bounds or to a baseline.",
            record("Where the number is, and what it has to hold to.", _METRIC),
        ),
    },
)
