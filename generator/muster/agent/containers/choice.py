"""Finds the engine that a node type's `container` means on an SSH host or a Slurm node."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from .apptainer import Apptainer
from .docker import NAMES, open_engine
from .engine import Engine, EngineError, first_engine
from .pyxis import Pyxis

_UNCONFINED = {"apptainer": Apptainer, "singularity": Apptainer, "pyxis": Pyxis}


def choose_engine(names: Sequence[str], store: Path = Path(), temp: Path = Path()) -> Engine:
    """Returns the first of these engines that this machine has. The folders are for one that is to run something."""

    def open_one(name: str) -> Engine:
        return open_engine(name) if name in NAMES else _UNCONFINED[name](store, temp)

    try:
        return first_engine(names, open_one)
    except EngineError as error:
        fix = "Install one for this user, or put it on PATH with the cluster's `init`"
        raise EngineError(f"containers need an engine, but {error}. {fix}") from error
