"""Installs muster's hooks in every Python that a rank starts. Each loads it, since this folder is on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _load_hidden_sitecustomize() -> None:
    """Runs the environment's own sitecustomize module, which this one hides."""
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != here])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


importlib.import_module("muster_start").install()
_load_hidden_sitecustomize()
