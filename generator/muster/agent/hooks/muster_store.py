"""Writes what one process has run into data files, from any thread and while the measuring goes on.

`Coverage.save` does not do for that. It forgets the lines that run while it writes, a forked child's file lacks its
kind, and another tool's file is that tool's to write. So coverage's collectors are only read here, never emptied.
"""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import posix  # tests mock the functions of `os`, and leave these alone
import sys
from typing import Any

_HOOKS = os.path.dirname(os.path.realpath(__file__)) + "/"
_SECONDS_TO_WAIT_FOR_LOCK = 10
_NOTHING: frozenset[Any] = frozenset()
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Store:
    """Writes this process's coverage data files.

    `switch` turns the measurement off and on. `label` goes into each file, and says what the job asked for.
    """

    def __init__(self, coverage: Any, measurement: Any, switch: Any, label: str) -> None:
        self._new_data = coverage.CoverageData
        self._ours, self._switch, self._label = measurement, switch, label
        self._base_name = measurement.config.data_file
        self._lock = _thread.RLock()
        self._journal = _Journal(self._base_name, label)
        # Both by collector and source file: what has been written, and how much the collector then held.
        self._saved: dict[Any, dict[str, set[Any]]] = {measurement._collector: {}}
        self._sizes: dict[Any, dict[str, int]] = {}
        never_run = {path: () for path, _ in measurement._inorout.find_possibly_unexecuted_files()}
        (self._journal.add_arcs if measurement._collector.branch else self._journal.add_lines)(never_run)
        self._seen = {measurement._collector}
        self._follow_other_tools(type(measurement._collector))
        os.register_at_fork(before=self.hold, after_in_parent=self.release, after_in_child=self._begin_in_child)

    def save(self, also_others: bool) -> str:
        """Saves the new lines, and returns what went wrong, if anything. A later save makes up for a failure.

        With `also_others`, it also saves what other tools, such as pytest-cov, have measured.
        """
        if not self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_LOCK):
            return "another thread kept the data file"
        try:
            for collector in list(self._saved) if also_others else [self._ours._collector]:
                self._save_from(collector)
        except Exception as error:
            self.start_over()
            return f"{type(error).__name__}: {error}"
        finally:
            self._lock.release()
        return ""

    def settle(self, scratch: str) -> None:
        """Puts what has been saved into coverage's own format, for other tools. On a failure the journal stays."""
        if self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_LOCK):
            with contextlib.suppress(Exception):
                journal, self._journal = self._journal, _Journal(self._base_name, self._label)
                journal.convert(self._new_data, scratch)
            self._lock.release()

    def start_over(self) -> None:
        """Makes the next save write everything into a new file, since the one in use may be incomplete."""
        self._journal = _Journal(self._base_name, self._label)
        self._sizes, self._saved = {}, {collector: {} for collector in list(self._saved)}

    def hold(self) -> None:
        """Keeps other threads from saving, since a save that is cut short is lost."""
        self._lock.acquire(timeout=_SECONDS_TO_WAIT_FOR_LOCK)

    def release(self) -> None:
        with contextlib.suppress(RuntimeError):  # the wait for it ran out
            self._lock.release()

    def _begin_in_child(self) -> None:
        self._lock, self._journal = _thread.RLock(), _Journal(self._base_name, self._label)

    def _save_from(self, collector: Any) -> None:
        saved, sizes = self._saved[collector], self._sizes.setdefault(collector, {})
        # A set only grows, so one of the same size has nothing new. The size is read first, as it may grow meanwhile.
        grown = [
            (name, size, found)
            for name, found in collector.data.copy().items()
            if (size := len(found)) != sizes.get(name, 0)
        ]
        if fresh := {name: new for name, _, found in grown if (new := _less(found, saved.get(name, _NOTHING)))}:
            # Only a collector knows how its version packs branches, so a copy of it does the writing.
            writer = object.__new__(type(collector))
            vars(writer).update(vars(collector), covdata=self._journal, tracers=[], file_tracers={})
            vars(writer).update(mapped_file_dict=dict, _activity=lambda: True, _clear_data=lambda: None)
            writer.data = {name: set(found) for name, found in fresh.items()}
            type(collector).flush_data(writer)
            for name, found in fresh.items():
                saved.setdefault(name, set()).update(found)
        sizes.update((name, size) for name, size, _ in grown)

    def _follow_other_tools(self, collector_class: Any) -> None:
        """Takes lines from pytest-cov and `coverage run`, whose measurements pause this one."""
        start = collector_class.start

        def start_followed(collector: Any) -> None:
            if collector not in self._seen:
                self._seen.add(collector)
                _keep_out_of_hooks(collector)
                self._pause_with_pytest_cov()
                if self._switch.goes_on_beside(collector):
                    collector.start()  # as the switch has arranged it
                    return
                self._follow(collector)
            start(collector)

        collector_class.start = start_followed

    def _pause_with_pytest_cov(self) -> None:
        """Honours pytest-cov's `no_cover`. It stops that measurement for a test, which would let this one go on."""
        controller = getattr(sys.modules.get("pytest_cov.engine"), "CovController", None)
        if controller is None or controller.pause.__module__ == __name__:
            return
        pause, resume = controller.pause, controller.resume

        def pause_both(theirs: Any) -> None:
            pause(theirs)
            self._switch.off()

        def resume_both(theirs: Any) -> None:
            self._switch.on()
            resume(theirs)

        controller.pause, controller.resume = pause_both, resume_both

    def _follow(self, collector: Any) -> None:
        """Has the collector trace our sources too, and keeps those out of its own data."""
        should_trace, flush_data, mapped = collector.should_trace, collector.flush_data, collector.mapped_file_dict
        only_ours: set[str] = set()

        def should_either_trace(filename: str, frame: Any) -> Any:
            theirs = should_trace(filename, frame)
            if theirs.trace:
                only_ours.discard(theirs.source_filename)
            elif (ours := self._ours._should_trace(filename, frame)).trace and not ours.file_tracer:
                theirs.trace, theirs.source_filename = True, ours.source_filename
                only_ours.add(ours.source_filename)
            return theirs

        def save_and_flush() -> Any:
            self.hold()
            try:
                self.save(True)
                return flush_data()
            finally:
                self._sizes.pop(collector, None)  # it has been emptied
                self.release()

        self._saved[collector] = {}
        collector.should_trace, collector.flush_data = should_either_trace, save_and_flush
        collector.mapped_file_dict = lambda data: mapped({k: v for k, v in data.copy().items() if k not in only_ours})


def _less(found: Any, saved: Any) -> Any:
    return (set(found) if isinstance(found, dict) else found).difference(saved)  # coverage 5 collects in dicts


def _keep_out_of_hooks(collector: Any) -> None:
    should_trace = collector.should_trace

    def unless_a_hook(filename: str, frame: Any) -> Any:
        decision = should_trace(filename, frame)
        if filename.startswith(_HOOKS):
            decision.trace = False
        return decision

    collector.should_trace = unless_a_hook


class _Journal:
    """One process's data while it runs, which a collector takes for coverage's own. report/coverage/data.py reads it.

    It has a line of JSON for the label, and one for each save. Appending is some fifty times cheaper than a transaction
    of SQLite, and a kill can damage only the last line.
    """

    def __init__(self, base_name: str, label: str) -> None:
        self._path = f"{base_name}.{posix.getpid()}.{posix.urandom(6).hex()}.jsonl"
        self._label = label
        self._found: dict[str, dict[str, list[Any]]] = {}
        self._heading = _encode({"muster-coverage": 1, "label": label}) + "\n"

    def add_lines(self, found: dict[str, Any]) -> None:
        self._append("lines", found)

    def add_arcs(self, found: dict[str, Any]) -> None:
        self._append("arcs", found)

    def add_file_tracers(self, found: dict[str, str]) -> None:
        """Does nothing, since the report has no plugins."""

    def convert(self, new_data: Any, scratch: str) -> None:
        """Replaces the journal with a data file for each kind. Each is drafted in `scratch`, so none is half done."""
        for kind, found in self._found.items():
            data = new_data(draft := f"{scratch}/coverage.{posix.getpid()}.{posix.urandom(6).hex()}")
            data.set_context(self._label)
            # A context is written with the first measurement, and even an empty one will do.
            getattr(data, f"add_{kind}")({_HOOKS: [], **found})
            data.touch_files(list(found))
            posix.replace(draft, self._path.removesuffix("jsonl") + kind)
        posix.unlink(self._path)

    def _append(self, kind: str, found: dict[str, Any]) -> None:
        so_far = self._found.setdefault(kind, {})  # also with no file, to show that the process was measured
        for name, each in found.items():
            so_far.setdefault(name, []).extend(each)
        record = _encode({kind: {name: list(each) for name, each in found.items()}})
        data = f"{self._heading}{record}\n".encode()
        # Opened each time, since the program may close descriptors that it does not know.
        file = posix.open(self._path, posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND, 0o644)
        try:
            while data:
                data = data[posix.write(file, data) :]
        finally:
            posix.close(file)
        self._heading = ""
