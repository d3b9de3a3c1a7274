"""A repository with one suite on a cloud's stand-in."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.clouds.lane import REPO
from tests.support.repo import Process, Repo

# Needs its pool to be ready, and then runs nothing on it.
ON_THE_RUNNER = {"runner": "true", "nodes": 2, "coverage": False}


def only(*providers):
    """For what is written once for all clouds, or exists on only some."""
    return pytest.mark.parametrize("provider_name", providers)


class Project(Repo):
    """Its `muster` commands are forked."""

    def __init__(self, folder, forks):
        super().__init__(folder)
        self.env["GITHUB_REPOSITORY_ID"] = REPO
        self._forks = forks

    def configure(self, config, job=ON_THE_RUNNER, matrix=(), **suite):
        suite = {"matrix": {"node-type": ["cloud"], **dict(matrix)}, "defaults": job, **suite}
        return self.write({"muster.yml": config | {"suites": {"s": suite}}})

    def start(self, *arguments, env=()):
        merged = {**os.environ, **self.env, **dict(env)}
        merged = {name: str(value) for name, value in merged.items() if value is not None}
        folder = Path(tempfile.mkdtemp(prefix="command-", dir=self.root.parent))
        self._processes.append(_Forked(arguments, self._forks, self.root, merged, folder))
        return self._processes[-1]


class _Forked(Process):
    def __init__(self, arguments, forks, cwd, env, folder):
        self.command = ["muster", *map(str, arguments)]
        self._out, self._err = folder / "stdout", folder / "stderr"
        self._out.touch()
        self._err.touch()
        self.popen = forks.popen(self.command[1:], cwd, env, folder)
