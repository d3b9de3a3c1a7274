"""What every provider of pools must do. It sees only the provider, so it can also be pointed at a real account:

    MUSTER_TEST_REAL_ACCOUNT=muster.yml pytest tests/clouds/test_contract.py -m real_account

That file has a cluster and a node type, both called `cloud`. The tests pay for three of its nodes.
"""

import os
from pathlib import Path

import pytest
import yaml

from muster.core import ownership
from muster.core.retry import until_done, with_retries
from tests.clouds.conftest import enter
from tests.clouds.lane import Lane
from tests.clouds.standins import CLOUDS
from tests.hosts.sites import PLATFORMS, Site
from tests.support.waiting import wait_for

SECONDS = 1800


@pytest.fixture(
    params=[
        *(pytest.param(name, marks=pytest.mark.cluster) for name in [*CLOUDS, *PLATFORMS]),
        pytest.param("real", marks=[pytest.mark.real_account, pytest.mark.timeout(3 * 3600)]),
    ]
)
def config(request, tmp_path, monkeypatch):
    if request.param == "real":
        yield yaml.safe_load(Path(os.environ["MUSTER_TEST_REAL_ACCOUNT"]).read_text())
        return
    if request.param in PLATFORMS:
        site = Site(request.param, request.getfixturevalue("hosts"), request.getfixturevalue("repo"))
        yield site.as_cloud(tmp_path, monkeypatch)
        site.log_out().assert_nothing_left()
        return
    request.getfixturevalue("lab")
    with CLOUDS[request.param](tmp_path, request.getfixturevalue("cluster")) as stand_in:
        yield enter(stand_in, request, monkeypatch).config(gpus=1, spot="prefer")
        stand_in.assert_nothing_left()


@pytest.fixture
def lane(config, tmp_path):
    made = Lane(config, tmp_path, nodes=1)
    yield made
    made.remove(force=True)


def test_a_pool_is_made_found_resized_and_deleted(lane):
    until_done(lambda: lane.provider.cluster.ensure(lane.owner))
    assert [each for each in lane.provider.checks([lane.shape.node_type]) if not each.passed] == []
    assert lane.pools.find(lane.owner.selector()) == []

    lane.pool.begin()
    request = lane.reopen().wait(SECONDS).pool.request
    with_retries(lambda: lane.pools.begin(request))

    assert [node.ready for node in lane.nodes()] == [True]
    (found,) = lane.pools.find(lane.run_tags)
    assert (found.name, found.deleting) == (request.name, False)
    assert ownership.matches(found.tags, request.tags)
    assert lane.pools.find(lane.run_tags | {ownership.ATTEMPT: "2"}) == []

    with_retries(lambda: lane.pools.resize(request, 2), seconds=SECONDS)
    wait_for(lambda: [node.ready for node in lane.nodes()] == [True, True], "a second node", SECONDS)

    assert lane.reopen().remove() == "deleted"
    assert lane.pools.find(lane.run_tags) == []
    lane.pools.begin_delete(found)
    wait_for(lambda: not lane.nodes(), "the nodes to leave the cluster", SECONDS)
    assert lane.provider.cluster.connect().find(lane.run_tags) == []


def test_a_pool_can_be_deleted_as_soon_as_it_is_requested(lane):
    until_done(lambda: lane.provider.cluster.ensure(lane.owner))
    with_retries(lambda: lane.pools.begin(lane.pool.request))
    wait_for(lambda: lane.pools.find(lane.run_tags), "the pool to be listed")

    assert lane.reopen().remove() == "deleted"
    assert lane.pools.find(lane.run_tags) == []
