"""Reads a batch script as sbatch does, and says what muster makes of it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from muster.core.errors import BadInput, Place, Problem
from muster.core.suggest import nearest
from muster.jobfiles.sbatch import values, wrappers
from muster.jobfiles.sbatch.directives import header_length, read_directives, refusal
from muster.jobfiles.sbatch.options import KNOWN, Option, why_dropped, why_refused
from muster.jobfiles.sbatch.other_schedulers import translate_other_directives
from muster.jobfiles.sbatch.overriding import remainder
from muster.jobfiles.sbatch.shape import Shape
from muster.model.job import Nodes

_READ = re.compile(r"#SBATCH|#(SLURM|PBS|BSUB)\s+-")
_MEANT = re.compile(r"\s*#SBATCH\s*-")
# The options of pyxis and Shifter, which are no misspellings.
_OF_PLUGINS = ("container-", "no-container-", "image", "module", "volume")
# The allocation does not get these, and the script does.
_HONOURED_BY_MUSTER = ("chdir", "job-name")


@dataclass(frozen=True)
class BatchScript:
    # All of them, in the order in which sbatch applies them.
    options: tuple[Option, ...]
    # Those for the allocation: the last of each name, and all that muster does not know, which a site may have added.
    passed_on: tuple[Option, ...]
    nodes: Nodes
    gpus_per_node: int | None
    time_limit_seconds: int | None
    # What the script says that will have no effect, or may not have the one that was meant.
    notes: tuple[str, ...]

    def value(self, name: str) -> str | None:
        """Returns the last value of an option, by its long name, whether or not it is passed on."""
        return next((each.value for each in reversed(self.options) if each.name == name), None)

    def line_of(self, *names: str) -> int:
        """Returns the line of the last option with one of these names, or else the first line."""
        return next((each.line for each in reversed(self.options) if each.name in names), 1)


def is_batch_script(text: str) -> bool:
    """Tells whether the text is meant for sbatch, even if it would have to be mended first."""
    lines = text.split("\n")
    in_header = any(map(_READ.match, lines[: header_length(lines)]))
    return in_header or (lines[0].startswith("#!") and any(map(_MEANT.match, lines)))


def read_batch_script(file: str, text: str, *, overridden: Collection[str] = ()) -> BatchScript | None:
    """Returns None if the text is no batch script. Raises BadInput if it cannot be run as one job.

    The text has LF line ends and no byte-order mark, as the copy that runs will. The options in `overridden` are set
    elsewhere, so the script's values for them are neither checked nor used.
    """
    if not is_batch_script(text):
        return None
    _check_file(file, text)
    lines = text.split("\n")
    header = lines[: header_length(lines)]
    _check_is_the_job(file, text, lines, header)
    options = read_directives(file, header)
    if not any(each.name == "ignore-pbs" for each in options):
        options += translate_other_directives(file, lines, options)

    used = [kept for each in options if (kept := remainder(each, overridden))]
    last = {each.name: each for each in used}
    if problems := list(_problems(file, used, last)):
        raise BadInput(*problems)
    shape = Shape({name: each.value or "" for name, each in last.items()})
    nodes = shape.nodes()
    in_force = [each for each in used if each is last[each.name] or each.name not in KNOWN]
    return BatchScript(
        options=tuple(options),
        passed_on=tuple(each for each in in_force if not why_dropped(each)),
        nodes=nodes,
        gpus_per_node=shape.gpus_per_node(nodes),
        time_limit_seconds=values.seconds(last["time"].value or "") if "time" in last else None,
        notes=(*_option_notes(file, in_force), *_line_notes(file, text, lines, header)),
    )


def _check_file(file: str, text: str) -> None:
    if not re.match(r"#![ \t]*\S", text):
        raise refusal(file, 1, "sbatch refuses a script that names no interpreter. Make `#!/bin/bash` its first line")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise refusal(file, line, "sbatch refuses a script with a NUL character. Remove it")


def _check_is_the_job(file: str, text: str, lines: Sequence[str], header: Sequence[str]) -> None:
    """Refuses a wrapper, and a script none of whose directives sbatch would read."""
    has_directives = any(map(_READ.match, header))
    line = wrappers.submitting_line(text) or wrappers.mentioning_line(text)
    if line and (not has_directives or wrappers.only_submits(text)):
        message = (
            "this script only submits other jobs, which muster could neither follow nor remove. "
            "Make the script that it submits the job file"
        )
        raise refusal(file, line, message)
    if not has_directives:
        raise BadInput(next(_unread_lines(file, lines, header)))


def _problems(file: str, options: Sequence[Option], last: dict[str, Option]) -> Iterator[Problem]:
    for option in options:
        if option is last[option.name] and (reason := why_refused(option)):
            yield Problem(f"muster cannot run a script with `{option}`: {reason}", Place(file, option.line))
        elif mistake := values.mistake_in(option, is_last=option is last[option.name]):
            yield Problem(mistake, Place(file, option.line))
    memory = [each for name, each in last.items() if name in ("mem", "mem-per-cpu", "mem-per-gpu")]
    if len(memory) > 1:
        message = f"sbatch refuses `{memory[1]}` together with `{memory[0]}`. Keep one of them"
        yield Problem(message, Place(file, memory[1].line))


def guess_at(option: Option) -> str:
    """Returns a question to add to a sentence if the option looks misspelt, and else nothing."""
    is_known = option.name in KNOWN or option.name.startswith(_OF_PLUGINS)
    close = not is_known and nearest(option.name, sorted(KNOWN))
    return f" Did you mean `--{close}`?" if close else ""


def notes_without_slurm(file: str, text: str) -> tuple[str, ...]:
    """Returns a warning for a batch script that calls srun, and is to run as a script on the runner."""
    if not (is_batch_script(text) and re.search(r"^[^#\n]*\bsrun\b", text, re.MULTILINE)):
        return ()
    return (
        f"{file} calls srun, so it cannot be rehearsed without a cluster with `provider: slurm`. Here it is a plain "
        "script on the runner: its #SBATCH lines are ignored, and only its exit code counts, even if each srun fails.",
    )


def _option_notes(file: str, options: Sequence[Option]) -> Iterator[str]:
    dropped: dict[str, list[Option]] = {}
    for option in options:
        if option.name in _HONOURED_BY_MUSTER or str(option).upper().startswith("--EXPORT=ALL"):
            continue
        if reason := why_dropped(option):
            dropped.setdefault(reason, []).append(option)
        elif option.name not in KNOWN:
            what = f"`--{option.name}` is passed on, and needs a plugin on the cluster that knows it."
            yield f"{Place(file, option.line)}: {what}{guess_at(option)}"
    for reason, group in dropped.items():
        names = ", ".join(f"`--{each.name}`" for each in group)
        yield f"{Place(file, group[0].line)}: {names} {'are' if group[1:] else 'is'} left out: {reason}."


def _line_notes(file: str, text: str, lines: Sequence[str], header: Sequence[str]) -> Iterator[str]:
    if line := wrappers.submitting_line(text):
        yield f"{Place(file, line)}: muster neither follows nor removes the jobs that this script submits."
    # Further down in such a script, the directives are those of the jobs that it submits.
    if unread := next(_unread_lines(file, header if line else lines, header), None):
        yield f"{unread}."


def _unread_lines(file: str, lines: Sequence[str], header: Sequence[str]) -> Iterator[Problem]:
    """Yields the lines that look like directives, and that sbatch passes over in silence."""
    for number, line in enumerate(lines, 1):
        if _MEANT.match(line) and number > len(header):
            message = f"sbatch reads no #SBATCH line after the first command. Move it above line {len(header) + 1}"
            yield Problem(message, Place(file, number))
        elif _MEANT.match(line) and not line.startswith("#"):
            yield Problem("sbatch reads no #SBATCH line that is indented. Remove the indentation", Place(file, number))
