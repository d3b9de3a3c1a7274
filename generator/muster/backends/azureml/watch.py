"""Follows one job in a thread, riding out outages."""

from __future__ import annotations

import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol, TypeVar

from muster.agent.events import Fault, GaveUp, Waiting
from muster.agent.reasons import Reason
from muster.backends.azureml.history import History, Run
from muster.backends.protocol import Sink
from muster.errors import InfrastructureError, TryAgain
from muster.steps.retrying import poll_interval

_Item = TypeVar("_Item")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0
TAIL_BYTES = 8000
_USER_LOG = re.compile(r"user_logs/[^/]+\.txt|azureml-logs/70_driver_log[^/]*\.txt")
_STAGES = {"Preparing": "builds the job's image", "Queued": "waits for nodes"}


class Reporter(Protocol):
    def update(self, run: Run) -> None:
        """Reports what is new. May raise TryAgain at any point, and is then called again."""


@contextmanager
def watching(
    history: History, name: str, reporter: Reporter, sink: Sink, missing: Callable[[], Waiting | Fault]
) -> Iterator[None]:
    """`missing` says what it means that there is no such job."""
    stop = threading.Event()

    def follow() -> None:
        started, said, ran = time.monotonic(), None, False
        while not stop.is_set():
            news: Waiting | Fault | None
            try:
                if (run := history.run(name)) is None:
                    news = missing()
                else:
                    reporter.update(run)
                    if run.ended:
                        return
                    news = _holdup(run, ran)
                    ran = ran or run.status == "Running"
            except TryAgain as error:
                news = Waiting(str(error), Reason.UNREACHABLE)
            except InfrastructureError as error:
                news = Fault(error.reason, str(error), gone=True)
            except Exception as error:
                news = Fault(Reason.NO_EVIDENCE, f"lost sight of the job: {error}", None, True, traceback.format_exc())
            if news and news != said and not stop.is_set():
                sink.emit(said := news)
            if isinstance(news, Fault):
                return
            stop.wait(max(_SHORTEST_PAUSE, poll_interval(time.monotonic() - started, _LONGEST_PAUSE)))

    def follow_to_the_end() -> None:
        follow()
        if not stop.is_set():
            sink.emit(GaveUp())

    threading.Thread(target=follow_to_the_end, name=f"watch {name}", daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def _holdup(run: Run, ran: bool) -> Waiting | Fault | None:
    if run.status in ("Running", "Finalizing", "CancelRequested"):
        return None
    if ran and run.status == "Queued":
        return Fault(Reason.EVICTED, f"Azure ML took the job's nodes away. {run.warnings}".strip(), gone=True)
    doing = _STAGES.get(run.status, "starts the job")
    return Waiting(f"Azure ML {doing} ({run.status}). {run.warnings}".strip())


def user_logs(run: Run) -> dict[str, str]:
    """{path: signed address} of what the job's own processes write, in the order of their ranks."""
    paths = sorted(filter(_USER_LOG.fullmatch, run.logs), key=lambda path: (len(path), path))
    return {path: run.logs[path] for path in paths}


def side_by_side(work: Callable[[_Item], None], items: list[_Item]) -> None:
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, items))


def extend_tail(tail: bytes, data: bytes) -> bytes:
    """Cut between lines, so that no secret is cut in two before it is masked."""
    joined = tail + data
    return joined if len(joined) <= TAIL_BYTES else joined[-TAIL_BYTES:].partition(b"\n")[2]


def platform_fault(run: Run, started: bool) -> Fault | None:
    """Why a job that has ended cannot pass, unless it is Completed or its own code failed."""
    text = run.error or run.warnings
    if run.status == "Completed":
        return None
    if run.status != "Failed":
        timed_out = re.search(r"time.?out|timed out|run duration", text, re.IGNORECASE)
        reason = Reason.TIMEOUT if timed_out else Reason.PROVIDER
        return Fault(reason, f"the job ended as {run.status} in Azure ML. {text}".strip(), gone=True)
    if started and not text.startswith(("ServiceError", "SystemError")):
        return None
    reason = Reason.IMAGE_PULL if re.search(r"image ?(pull|build)|pull\w* .*image", text, re.I) else Reason.PROVIDER
    return Fault(reason, f"Azure ML could not run the job: {text or 'it gives no reason'}", gone=True)
