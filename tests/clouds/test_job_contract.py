"""What every provider must do with a job, whether or not it has pools. test_contract.py has the pools' part."""

import os
import sys
import tempfile
import time

import pytest

from muster.config.load import load_config
from muster.core import ownership
from muster.core.context import detect
from muster.model.plan import Selection
from muster.plan.lanes import plan_lanes
from muster.platforms.local.containers.inventory import engine_behind
from muster.run.deletion.by_tags import delete_job, delete_tagged
from muster.run.lane import LaneRun
from muster.run.mirror import Mirror
from muster.run.results import claim_cells
from muster.run.steps.create_pool import create_pool, open_lane
from muster.run.steps.launch_job import launch_job
from tests.containers.conftest import Box, write_config
from tests.hosts.sites import PLATFORMS, Site
from tests.kube.jobs import write_job
from tests.support.engines import ENGINES
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
JOB = {"run": "echo one; echo two; sleep 600", "keep": "10m"}


@pytest.fixture(params=[*ENGINES, *PLATFORMS, "kubernetes"])
def run(request, repo, tmp_path, monkeypatch):
    """A lane with one two-node job, in this process. Nothing of it may be left at the end."""
    if request.param in ENGINES:
        is_empty = Box(repo, request.getfixturevalue("engines"), request.param).assert_nothing_left
        write_config(repo, JOB)
    elif request.param in PLATFORMS:
        site = Site(request.param, request.getfixturevalue("hosts"), repo)
        site.write_job(**JOB)

        def is_empty():
            site.log_out().assert_nothing_left()
    else:
        cluster = request.getfixturevalue("cluster")
        write_job(repo, cluster, **JOB)
        repo.env, is_empty = repo.env | cluster.env, cluster.wait_until_empty
    for name, value in repo.env.items():
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(tempfile, "tempdir", None)
    engine_behind.cache_clear()
    config, context, out = load_config(repo.root), detect(repo.root), tmp_path / "results"
    (lane,) = plan_lanes(config, Selection(), context)
    claim_cells(out, lane.cells, context, "")
    with open(os.devnull) as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        yield open_lane(config, lane, Selection(), context, tmp_path / "states", out, "")
    is_empty()


def observed_logs(run):
    """Observes the job afresh until both ranks have printed both lines, and returns their logs."""
    cell = run.lane.cells[0]
    mirror = Mirror((launch := run.launch_of(cell)).folder)

    def logs():
        return [path.read_text() for path in launch.folder.glob("nodes/*/logs/rank-*.log")]

    with run.backend_for(cell).observe(launch, run.payload_for(cell), mirror):
        wait_for(lambda: [each.endswith("two\n") for each in logs()] == [True, True], "both ranks' lines")
    return logs()


def test_a_job_is_submitted_once_found_by_its_tags_held_and_deleted(run):
    cell, lane_tags = run.lane.cells[0], run.owner.selector()
    assert run.access.find(lane_tags) == []
    create_pool(run, wait=True)
    launch_job(run)
    launch = run.launch_of(cell)
    run.backend_for(cell).submit(launch, run.payload_for(cell))

    assert observed_logs(run) == ["one\ntwo\n"] * 2
    run = LaneRun.resume(run.state)
    assert observed_logs(run) == ["one\ntwo\n"] * 2

    found = run.access.find(lane_tags)
    assert {each.tags[ownership.JOB] for each in found} == {launch.name}
    assert all(ownership.epoch(each.tags, ownership.EXPIRES) > time.time() for each in found)
    for key in (ownership.REPO, ownership.RUN, ownership.ATTEMPT, ownership.LANE):
        assert run.access.find(lane_tags | {key: "another"}) == []

    run.backend_for(cell).hold(launch, int(time.time()) + 600)
    assert delete_tagged(run.provider, lane_tags, wait=True) == "kept"
    assert run.backend_for(cell).shell(launch, 1, ["sh", "-c", "exit $((MUSTER_NODE_RANK + 4))"]) == 5

    delete_job(run.access, launch.name, wait=True)
    assert run.access.find(lane_tags) == []
    for each in found:
        run.access.begin_delete(each)
    assert delete_tagged(run.provider, lane_tags, wait=True) == "deleted"
