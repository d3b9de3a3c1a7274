"""The inputs of a workflow that is started by hand or called by another, and what their values select."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from muster.config.model import Suite
from muster.errors import BadInput, Problem
from muster.plan.ids import label
from muster.plan.model import Cell
from muster.workflows.document import given
from muster.workflows.expressions import all_of, literal, plain

EVERY = "(all)"
KEEP = "keep"
MOST_FIELDS = 25


@dataclass(frozen=True)
class Field:
    """`subject` is the axis or the suite's input that it sets."""

    subject: str
    description: str
    default: str
    options: tuple[str, ...]


@dataclass(frozen=True)
class Form:
    """Fields by the name that they have in the workflow."""

    axes: Mapping[str, Field]
    inputs: Mapping[str, Field]

    @classmethod
    def of(cls, suite: Suite, cells: Sequence[Cell]) -> Form:
        taken = {KEEP}

        def free(name: str, prefix: str) -> str:
            name = re.sub(r"[^A-Za-z0-9_-]", "-", name)
            while name.lower() in taken or not re.match("[A-Za-z_]", name):
                name = f"{prefix}-{name}"
            taken.add(name.lower())
            return name

        inputs = {
            free(name, "input"): Field(name, each.description or name, each.default, each.options)
            for name, each in suite.inputs.items()
        }
        axes = {}
        for axis in dict.fromkeys(axis for cell in cells for axis in cell.matrix):
            values = dict.fromkeys(label(cell.matrix[axis]) for cell in cells if axis in cell.matrix)
            axes[free(axis, "only")] = Field(axis, f"Only this {axis}", EVERY, (EVERY, *filter(None, values)))
        # An axis with one value narrows the least, so it is the first to give up its place.
        spare = [name for name, field in axes.items() if len(field.options) <= 2]
        for name in spare[: max(0, len(taken) - MOST_FIELDS)]:
            del axes[name]
        return cls(axes, inputs)

    def declaration(self, suite: Suite, *, choices: bool) -> dict[str, Any]:
        """The trigger's `inputs`. workflow_call has no choices."""
        keep = Field(KEEP, "Hold a failed job's nodes for this long, as in 30m", "", ())
        fields = {**self.axes, **self.inputs, KEEP: keep}
        if len(fields) > MOST_FIELDS:
            message = (
                f"{len(self.axes)} axes, {len(self.inputs)} inputs and `keep` are more than the {MOST_FIELDS} fields "
                "of GitHub's form; remove inputs, or join axes into one whose values are objects"
            )
            raise BadInput(Problem(message, suite.place))
        declared = {}
        for name, field in fields.items():
            for text in (field.description, field.default, *field.options):
                plain(text, f"`{field.subject}`", suite.place)
            options = list(field.options) if choices else []
            kind = "choice" if options else "string"
            declared[name] = given(
                {"description": field.description, "type": kind, "default": field.default, "options": options}
            )
        return declared

    def untouched(self) -> str:
        """The condition that the form asks for the suite as it is written."""
        return all_of(
            *(
                f"!inputs.{name}" + (f" || inputs.{name} == {literal(field.default)}" if field.default else "")
                for name, field in {**self.axes, **self.inputs}.items()
            )
        )

    def only(self, values: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
        return tuple(_changed(self.axes, values).items())

    def given_inputs(self, values: Mapping[str, str]) -> dict[str, str]:
        return _changed(self.inputs, values)


def _changed(fields: Mapping[str, Field], values: Mapping[str, str]) -> dict[str, str]:
    return {
        field.subject: values[name] for name, field in fields.items() if values.get(name, "") not in ("", field.default)
    }
