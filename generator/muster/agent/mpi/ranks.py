"""Ties one rank to the stub that mpirun takes for it."""

from __future__ import annotations

import contextlib
import mmap
import re
import shutil
from collections.abc import Mapping
from typing import Protocol

from ..events import MpiStarted, Notice
from ..links import Link, Message
from ..rank import NodeContext, Rank
from .lines import open_line

_SECONDS_BETWEEN_LOOKS = 0.25
# On a communicator of one, MPICH's MPI_Abort prints this and exits, without a word to mpirun.
_ABORTED_ALONE = "application called MPI_Abort("
# As C and Fortran compilers spell it among a program's symbols.
_STARTS_MPI = re.compile(rb"\0(MPI_Init(_thread)?|mpi_init(_thread)?(_f08)?_)\0")


class Listener(Protocol):
    """Hears of what ends a whole launch."""

    def aborted(self, rank: int) -> None: ...

    def lost_stub(self, rank: int) -> None: ...


class MpiRank:
    """Reports how a rank joins and leaves its world.

    The stub of a rank that passed exits, so that mpirun judges it as ever. That of a rank that failed stays: mpirun
    would answer its end by killing the evidence.
    """

    def __init__(
        self, context: NodeContext, group: str, number: int, stub: Link, env: Mapping[str, str], listener: Listener
    ) -> None:
        self._context, self._group, self._number, self._stub, self._listener = context, group, number, stub, listener
        self._released = False
        self.line = open_line(env, stub, self._on_join, lambda: listener.aborted(number))
        stub.listen(self.line.hear, self._on_stub_closed)

    def watch(self, rank: Rank) -> None:
        """Tells node 0 when the rank waits in MPI_Finalize, where it stays until all the others come. Blocks."""
        told = ""
        while not rank.ended.wait(_SECONDS_BETWEEN_LOOKS):
            if (state := rank.leaving()) != told:
                self._tell({"type": "rank-leaving", "state": state})
                told = state

    def on_exit(self, passed: bool, tail: str) -> None:
        """Is called when the rank's process has ended, before anyone else hears of that."""
        if passed:
            self.line.finish()
        if not self.line.joined and self.line.sees_joining:
            self._tell({"type": "rank-never-joined"})
            if passed and self._names_mpi_program():
                self._context.recorder.emit(MpiStarted(self._number, self._group, 1))
        if self.line.unfinalized and _ABORTED_ALONE in tail:
            self._listener.aborted(self._number)
        elif passed and self.line.unfinalized:
            # MPICH's mpirun would kill those ranks that are a moment later, and else pass. So it is not asked.
            self._context.recorder.emit(Notice("a rank exited without calling MPI_Finalize"))
            self._tell({"type": "rank-unfinalized"})
        elif passed:
            self.close()
            self._stub.send({"exit_code": 0})

    def close(self) -> None:
        self._released = True
        self.line.close()

    def _on_join(self) -> None:
        self._context.recorder.emit(MpiStarted(self._number, self._group, self._context.spec.world_size))
        self._tell({"type": "rank-joined"})

    def _on_stub_closed(self) -> None:
        if not self._released:
            self._listener.lost_stub(self._number)

    def _names_mpi_program(self) -> bool:
        """Says whether a command of the job is a compiled MPI program. One built for another MPI runs alone."""
        script, workdir = self._context.spec.role().script or "", self._context.workdir
        for word in re.findall(r"(?:^|[;&|]|\bexec )[ \t]*(?:env +)?(?:\w+=\S* +)*([\w./+-]+)", script, re.MULTILINE):
            program = shutil.which(workdir / word if "/" in word else word, path=self.line.env.get("PATH"))
            with contextlib.suppress(OSError, ValueError), open(program or "", "rb") as file:
                if _STARTS_MPI.search(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)):
                    return True
        return False

    def _tell(self, message: Message) -> None:
        self._context.tell({**message, "rank": self._number, "group": self._group})
