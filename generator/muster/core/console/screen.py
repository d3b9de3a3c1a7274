"""Does all writing to stdout and stderr, and keeps a line of progress below what it writes."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from typing import TextIO

from muster.core.console.text import defused, duration, styled
from muster.core.context import on_github

REMINDER_SECONDS = 30.0
_FRAME_SECONDS = 0.1
_SPINNER = "|/-\\"
_ERASE_LINE = "\r\x1b[K"


def has_terminal() -> bool:
    """Says whether both the input and the output are a terminal, as an interactive shell needs."""
    return sys.stdin.isatty() and sys.stdout.isatty()


def has_colours(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and (on_github() or _is_terminal(stream))


def _is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _is_live() -> bool:
    """Says whether the line of progress can be redrawn in place."""
    # act gives steps a terminal, but what it keeps is a log.
    return _is_terminal(sys.stderr) and not os.environ.get("NO_COLOR") and not on_github()


def _send(stream: TextIO, text: str) -> None:
    # A reader that has gone away, as after `| head`, must not keep muster from deleting the nodes.
    try:
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    except (OSError, ValueError):
        pass


class _Screen:
    """Writes whole lines from any thread. While there is a phase, a thread redraws or repeats it."""

    def __init__(self) -> None:
        # Reentrant, because a signal handler may print.
        self._lock = threading.RLock()
        self._phase: str | None = None
        self._phase_began = self._last_written = 0.0
        self._drawn = False
        self._ticker: threading.Thread | None = None

    def write(self, stream: TextIO, lines: str) -> None:
        with self._lock:
            self._erase()
            _send(stream, lines + "\n")
            self._last_written = time.monotonic()

    def set_phase(self, text: str | None) -> None:
        with self._lock:
            if text == self._phase:
                return
            self._phase, self._phase_began = text, time.monotonic()
            if text is None:
                self._erase()
                return
            if _is_live():
                self._draw(text)
            else:
                self.write(sys.stderr, defused(text))
            if self._ticker is None:
                self._ticker = threading.Thread(target=self._tick, name="muster-progress", daemon=True)
                self._ticker.start()

    def _tick(self) -> None:
        while True:
            time.sleep(_FRAME_SECONDS)
            with self._lock:
                if self._phase is None:
                    self._ticker = None
                    return
                if _is_live():
                    self._draw(self._phase)
                elif time.monotonic() - self._last_written >= REMINDER_SECONDS:
                    self.write(sys.stderr, defused(f"{self._phase} (for {self._elapsed()} now)"))

    def _elapsed(self) -> str:
        return duration(time.monotonic() - self._phase_began)

    def _draw(self, text: str) -> None:
        try:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        except OSError:
            columns = 80
        spinner = _SPINNER[int(time.monotonic() / _FRAME_SECONDS) % len(_SPINNER)]
        elapsed = self._elapsed()
        # A line that wraps cannot be erased.
        text = text[: max(0, columns - len(elapsed) - 4)]
        _send(sys.stderr, f"{_ERASE_LINE}{styled(spinner, 'cyan')} {text} {styled(elapsed, 'dim')}")
        self._drawn = True

    def _erase(self) -> None:
        if self._drawn:
            _send(sys.stderr, _ERASE_LINE)
            self._drawn = False


SCREEN = _Screen()
atexit.register(SCREEN.set_phase, None)
