"""Starts the agent, as `python -I -S FOLDER VERB ...`. FOLDER is this package under any name."""

import gc
import importlib
import os
import sys

if sys.version_info < (3, 9):  # noqa: UP036
    sys.exit("muster needs Python 3.9 or later on a node")

gc.set_threshold(20_000)  # imports make many objects, and little garbage
parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
sys.path[0] = parent
sys.exit(importlib.import_module(package + ".verbs").main(*sys.argv[1:]))
