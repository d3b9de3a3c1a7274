"""Brings home what a job that was submitted as written left in its `outputs` folder."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from muster.agent.events import Notice, TestReported
from muster.agent.follow import Chunk
from muster.agent.spec import MAX_FILE_BYTES, MAX_FILES
from muster.backends.azureml.history import History
from muster.backends.azureml.on_node import MEASUREMENTS, ORIGIN
from muster.backends.protocol import Sink
from muster.ownership import digest
from muster.results.model import RAW_COVERAGE

# Azure ML does not say on which node a process or a file was.
NODE = 0
_FOLDER = "outputs"


class Outputs:
    """Without `patterns`, all files come home."""

    def __init__(self, history: History, sink: Sink, experiment: str, patterns: Sequence[str]) -> None:
        self._history, self._sink, self._experiment, self._patterns = history, sink, experiment, patterns
        self._sizes = dict(sink.offsets(NODE))
        self._full = False

    def fetch(self, run_id: str, label: str) -> None:
        """A child job's files go into a folder with its `label`. Safe to repeat."""
        files = self._history.files(self._experiment, run_id, _FOLDER)
        for path, address in files.items():
            parts = PurePosixPath(path).parts
            if parts[:1] != (_FOLDER,) or ".." in parts:
                continue
            if parts[-1] == ".coverage" or parts[-1].startswith(".coverage."):
                origin = files.get("/".join((*parts[:3], ORIGIN))) if parts[1] == MEASUREMENTS else None
                data = self._whole(address)
                data = _renamed(data, json.loads(self._whole(origin))) if origin else data
                self._store(f"{RAW_COVERAGE}/{digest(run_id + path, 12)}/.coverage", [data], 0)
            elif parts[1:2] != (MEASUREMENTS,):
                if path.endswith(".xml"):
                    self._report_tests(self._whole(address), label)
                if self._is_wanted(path):
                    target = str(PurePosixPath("outputs", label, path))
                    held = self._sizes.get(target, 0)
                    self._store(target, self._history.read(address, held), held)

    def _is_wanted(self, path: str) -> bool:
        patterns = [each.replace("**/", "*").rstrip("/") for each in self._patterns] or ["*"]
        return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in patterns)

    def _whole(self, address: str) -> bytes:
        return b"".join(self._history.read(address))

    def _store(self, path: str, blocks: Iterable[bytes], offset: int) -> None:
        if (self._full and path.startswith("outputs/")) or offset != self._sizes.setdefault(path, 0):
            return
        room = MAX_FILE_BYTES - sum(size for name, size in self._sizes.items() if not name.startswith("logs/"))
        if not offset:
            self._sink.write(NODE, Chunk(path, 0, b""))
        for block in blocks:
            room -= len(block)
            if path.startswith("outputs/") and (room < 0 or len(self._sizes) > MAX_FILES):
                self._full = True
                limits = f"{MAX_FILES} files and {MAX_FILE_BYTES >> 20} MiB"
                self._sink.emit(Notice(f"from {path} on, outputs are missing: a job may return {limits}"))
                return
            self._sink.write(NODE, Chunk(path, self._sizes[path], block))
            self._sizes[path] += len(block)

    def _report_tests(self, xml: bytes, label: str) -> None:
        from junitparser import JUnitXml, JUnitXmlError

        cases = []
        with suppress(SyntaxError, JUnitXmlError):  # any other XML
            cases = [case for suite in JUnitXml.fromstring(xml) for case in suite]
        for case in cases:
            test = "::".join(filter(None, (label, case.classname, case.name)))
            outcome = "passed" if case.is_passed else "skipped" if case.is_skipped else "failed"
            message, text = next(((each.message or "", each.text or "") for each in case.result), ("", ""))
            self._sink.emit(TestReported(0, "junit", test, outcome, case.time or 0.0, message, text))


def _renamed(data: bytes, origin: Mapping[str, str]) -> bytes:
    """Coverage data whose files are named from the repository's root. `origin` is {node's folder: code folder}."""
    from coverage import CoverageData, CoverageException

    ((there, here),) = origin.items()

    def rename(path: str) -> str:
        inside = PurePosixPath(path).is_relative_to(there)
        return str(PurePosixPath(here, PurePosixPath(path).relative_to(there))) if inside else path

    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "source"), Path(folder, "target")
        source.write_bytes(data)
        try:
            (recorded := CoverageData(source)).read()
            CoverageData(target).update(recorded, map_path=rename)
        except CoverageException:
            return data  # the report names a damaged file
        return target.read_bytes() if target.exists() else data
