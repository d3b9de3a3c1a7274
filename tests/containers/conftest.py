import os
import secrets

import pytest

from tests.support.engines import ENGINES
from tests.support.lab import images
from tests.support.waiting import wait_for

on_docker = pytest.mark.parametrize("box", ["docker"], indirect=True)
on_podman = pytest.mark.parametrize("box", ["podman"], indirect=True)


def write_config(repo, job, container=True, node_type=None, **top):
    """Writes a muster.yml whose only cell runs this job on two containers."""
    defaults = {"image": images.PYTHON, "nodes": 2, "launcher": "plain", "coverage": False, "infra-retries": 0} | job
    config = {
        "node-types": {"box": {"cluster": "local", "container": container, **(node_type or {})}},
        "suites": {
            "s": {"matrix": {"node-type": ["box"]}, "defaults": {k: v for k, v in defaults.items() if v is not None}}
        },
    }
    return repo.write({"muster.yml": config | top})


class Box:
    """A repository on a machine with one engine. Other tests use that engine meanwhile, under other ids."""

    def __init__(self, repo, engines, engine):
        self.repo, self.engines, self.engine = repo, engines, engine
        self.id = str(secrets.randbelow(10**12))
        repo.env |= engines.env(engine) | {"GITHUB_REPOSITORY_ID": self.id}

    def call(self, *arguments):
        return self.engines.call(self.engine, *arguments).stdout

    def things(self):
        """The repository's containers, and then its networks."""
        return self.engines.things(self.engine, f"muster-repo={self.id}")

    def await_ranks(self, count=2):
        """Waits until that many ranks have run `touch started`."""
        wait_for(lambda: len(list(self.repo.temp.glob("muster-*/local/*/node-*/work/started"))) == count, "the ranks")

    def assert_nothing_left(self):
        assert self.things() == []
        assert list(self.repo.temp.glob("muster-*/local/*")) == []


@pytest.fixture(params=ENGINES)
def box(request, repo, engines):
    return Box(repo, engines, request.param)


@pytest.fixture
def nvidia_smi(tmp_path):
    """Returns the variables with which a stand-in for nvidia-smi lists so many GPUs."""

    def listing(count, path=os.environ["PATH"]):
        program = tmp_path / "nvidia" / "nvidia-smi"
        program.parent.mkdir()
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{index}, GPU-{index}abc'\n" for index in range(count)))
        program.chmod(0o755)
        return {"PATH": f"{program.parent}:{path}"}

    return listing
