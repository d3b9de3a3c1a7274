"""Recognises the steps that scripts for Ray and Dask leave running as a matter of course."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

_SERVER = re.compile(r"(^| )(ray start( \S*)* --block|dask[ -](cuda[ -])?(scheduler|worker))( |$)")
_SHELL_OPTION = re.compile(r"-[a-z]*c")
# They prepare a shell for the server, and are no work that could be cut off.
_PREPARATIONS = {".", "source", "export", "unset", "cd", "ulimit", "module", "conda", "set", "echo"}


def is_only_a_server(arguments: Sequence[str]) -> bool:
    """Tells whether srun's arguments start a server that blocks until it is stopped, and do no other work."""
    for shell, option, text in zip(arguments, arguments[1:], arguments[2:]):
        if os.path.basename(shell) in ("sh", "bash", "zsh") and _SHELL_OPTION.fullmatch(option):
            *before, last = _commands(text) or [[]]
            return all(each[0] in _PREPARATIONS for each in before) and is_only_a_server(last)
    words = ("_" if len(each.split()) > 1 else os.path.basename(each) for each in arguments)
    return bool(_SERVER.search(" ".join(words)))


def _commands(text: str) -> list[list[str]]:
    """Returns the words of each command in a shell's text, or nothing if that cannot be made out."""
    words = shlex.shlex(re.sub(r"\\\n|\d?>&\d", " ", text), posix=True, punctuation_chars=";&|\n")
    words.whitespace, words.whitespace_split = " \t", True
    commands: list[list[str]] = [[]]
    try:
        for word in words:
            if word.strip(";&|\n"):
                commands[-1].append(word)
            else:
                commands.append([])
    except ValueError:
        return []
    return [each for each in commands if each]
