"""Makes coverage's reports without parsing a file again for each of them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from coverage import Coverage


class Reporter(Coverage):
    """Reports data that is complete before the first report.

    `parsed` holds the files that have been parsed, and can be shared by all who report with the same settings. coverage
    itself would parse each file once for the table, once for the XML and twice for the HTML, and again for each cell.
    """

    def __init__(self, parsed: dict[Any, Any]) -> None:
        super().__init__(data_file=None, config_file=False)
        self._parsed = parsed
        self._analysed: dict[Any, Any] = {}

    def _get_file_reporter(self, morf: Any) -> Any:  # type: ignore[override]
        if morf not in self._parsed:
            self._parsed[morf] = super()._get_file_reporter(morf)
        return self._parsed[morf]

    def _analyze(self, morf: Any) -> Any:  # type: ignore[override]
        if morf not in self._analysed:
            try:
                self._analysed[morf] = super()._analyze(morf)
            except Exception:
                # Asked again, it would pass for a file without statements.
                self._parsed.pop(morf, None)
                Coverage._get_file_reporter.cache_clear()
                raise
        return self._analysed[morf]


@contextlib.contextmanager
def fewer_collections() -> Iterator[None]:
    """Has the garbage collector run less often, since it would walk through every syntax tree again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
