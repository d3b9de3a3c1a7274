"""Connects a rank's pytest to its node's agent and to node 0.

It is called while a test's mocks are in force, under the rule that muster_pytest.py states.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections import Counter
from typing import Any

import pytest

_RANK_LABEL = re.compile(r"(rank|proc\w*)[\W_]*\d", re.IGNORECASE)
_CLOSED = (
    "\nmuster: a test closed file descriptor {}, over which this rank reports its results."
    " Close only what the test opened, or do it in a subprocess.\n"
)


class _Connection:
    """A socket that carries JSON lines."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        os.set_inheritable(descriptor, False)
        self._requests = open(descriptor, "wb", closefd=False)  # noqa: SIM115
        self._replies = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._encode, self._decode = json.JSONEncoder().encode, json.JSONDecoder().decode
        self._current_pid, self._pid = os.getpid, os.getpid()

    def is_of_this_process(self) -> bool:
        """Is false in a fork that a test has made."""
        return self._current_pid() == self._pid

    def send(self, message: dict[str, Any]) -> None:
        if self.is_of_this_process():
            self._requests.write(self._encode(message).encode() + b"\n")
            self._requests.flush()

    def receive(self) -> Any:
        return self._decode(self._replies.readline().decode() or "{}")


class Agent:
    """The plugin's connections: `channel` to the node's agent, and `line` to node 0. See agent/pytest_channel.py."""

    def __init__(self, channel: int, line: int) -> None:
        self._channel, self._line = _Connection(channel), _Connection(line)
        # Whether the channel has carried something that node 0 must hear before the next question.
        self._said_more = True
        self._console = open(os.dup(2), "wb")  # noqa: SIM115
        self._stat, self._write, self._exit = os.fstat, os.write, os._exit
        self._inodes = {each: os.fstat(each).st_ino for each in (channel, line, self._console.fileno())}
        self.send(type="hello")
        self.orders = self._channel.receive()
        # On one machine each node has a folder of its own, which must not make its tests' ids differ.
        root = self.orders["root"]
        folders = {f"{root}/": "", root: ".", os.environ["MUSTER_NODE_FOLDER"]: "$MUSTER_NODE_FOLDER"}
        folders = {folder: short for folder, short in folders.items() if folder.strip("/")}
        self._folders = folders | {folder.encode("unicode_escape").decode(): short for folder, short in folders.items()}
        # {an id to which the project has added the rank's number: the id without it}
        self._unlabelled: dict[str, str] = {}
        # What earlier launches of this session have run. An id counts as often as it was collected.
        self.done = Counter(self.orders["done"])

    def send(self, **message: Any) -> None:
        self._said_more |= message["type"] not in ("started", "reported") or message.get("outcome") == "failed"
        self._end_if_closed()
        self._channel.send(message)

    def ask(self, **message: Any) -> Any:
        """Returns node 0's answer. Another rank may still need this one's MPI to make progress before it comes."""
        connection, self._said_more = self._channel if self._said_more else self._line, False
        self._end_if_closed()
        connection.send(message)
        if mpi := getattr(sys.modules.get("muster_hook"), "mpi_watch", None):
            mpi.wait_for(connection.descriptor)
        return connection.receive()

    def show(self, heading: str, traceback: str) -> None:
        """Writes a traceback to the rank's log. By the count of its lines, the console can show it only once."""
        self._end_if_closed()
        count = traceback.count("\n") + 1
        self._console.write(f"\n{heading} [muster: {count} lines follow]\n{traceback}\n".encode(errors="replace"))
        self._console.flush()

    def _end_if_closed(self) -> None:
        """Ends the rank if one of the plugin's descriptors was closed. A test's file may have its number by now."""
        for descriptor, inode in self._inodes.items():
            try:
                is_open = self._stat(descriptor).st_ino == inode
            except OSError:
                is_open = False
            if not is_open and self._channel.is_of_this_process():
                try:
                    self._write(2, _CLOSED.format(descriptor).encode())
                finally:
                    self._exit(pytest.ExitCode.INTERNAL_ERROR)

    def short(self, text: str) -> str:
        """Returns a test's id or a path as it is on every node."""
        text = self._unlabelled.get(text, text)
        for folder, short in self._folders.items():
            text = text.replace(folder, short)
        return text

    def note_rank_label(self, item: Any) -> None:
        """Notes a label such as "[Rank 1]" that a conftest has put on a test's id, which is no part of the test."""
        plain = f"{item.parent.nodeid}::{item.name}"
        if plain in item.nodeid and _RANK_LABEL.search(item.nodeid.replace(plain, "")):
            self._unlabelled[item.nodeid] = plain

    def close(self) -> None:
        del self._inodes[self._console.fileno()]  # the plugin still reports how pytest ends
        self._console.close()
