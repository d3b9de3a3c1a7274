"""Installs muster's hooks in this process, as far as its variables ask for them."""

from __future__ import annotations

import importlib
import os
import sys


def install() -> None:
    if os.environ.get("MUSTER_HOOK"):
        importlib.import_module("muster_hook").install(os.environ["MUSTER_HOOK"])
        if sys.version_info >= (3, 12):
            importlib.import_module("muster_forks").install()
    # After coverage has started, whose own look at the sources runs none of them.
    if os.environ.get("MUSTER_WITNESS") and sys.version_info >= (3, 8):
        importlib.import_module("muster_witness").install(os.environ["MUSTER_WITNESS"])
