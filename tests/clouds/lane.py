"""One lane's pool, driven through the steps as `muster run` drives it."""

import secrets
import shutil
import tempfile
from pathlib import Path

import yaml

from muster.config.load import load_config
from muster.core import ownership
from muster.core.context import RunContext
from muster.core.ownership import Owner
from muster.model.config import for_run
from muster.model.job import Nodes
from muster.model.provider import Ready, Shape
from muster.model.registry import open_provider
from muster.run.deletion import by_tags
from muster.run.pool import LanePool
from tests.support.waiting import DEADLINE, wait_for

REPO = "4242"
SUITES = {"suites": {"s": {"matrix": {"node-type": ["cloud"]}, "defaults": {"runner": "true"}}}}


def tags(run="7", *, expires, repo=REPO, attempt="1", keep=0):
    return Owner(repo, run, attempt, "s", "lane", keep=keep).tags(expires)


class Lane:
    """`config` has a cluster and a node type, both called `cloud`. It may name a `known_hosts` in `tmp_path`."""

    def __init__(self, config, tmp_path, *, nodes=2, run=None, attempt="1", lane="lane", keep=0):
        self.folder = Path(tempfile.mkdtemp(dir=tmp_path))
        for name in tmp_path.glob("known_hosts"):
            shutil.copy(name, self.folder)
        (self.folder / "muster.yml").write_text(yaml.safe_dump(config | SUITES))
        loaded = load_config(self.folder)
        self.owner = Owner(REPO, run or f"r{secrets.token_hex(4)}", attempt, "s", lane, lifetime=3600, keep=keep)
        self.cluster = for_run(loaded.clusters["cloud"], RunContext(REPO, self.owner.run, attempt, ""), "s")
        nodes = nodes if isinstance(nodes, Nodes) else Nodes(nodes, nodes)
        self.shape = Shape(loaded.node_types["cloud"], nodes, self.owner.lifetime)
        self.run_tags = ownership.repo_tags(REPO) | {ownership.RUN: self.owner.run}
        self.reopen()

    def reopen(self):
        """Forgets all that a next process would not know."""
        self.provider = open_provider(self.cluster)
        self.pools = self.provider.pools
        self.pool = LanePool(self.pools, self.shape, self.owner, self.folder)
        return self

    def wait(self, seconds=DEADLINE):
        wait_for(lambda: isinstance(self.pool.poll(), Ready), lambda: f"the pool: {self.pool.poll()}", seconds)
        return self

    def nodes(self):
        return self.provider.cluster.connect().nodes(self.pool.request.placement)

    def remove(self, **options):
        return by_tags.delete_tagged(self.provider, self.owner.selector(), **{"wait": True} | options)
