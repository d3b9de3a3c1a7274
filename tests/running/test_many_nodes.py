"""What the runner does to stay cheap with many nodes and tests loses no event, and runs out of nothing."""

from muster.agent import events
from muster.agent.follow import EVENTS, Chunk
from muster.run.mirror import Mirror
from tests.running.jobs import write_job
from tests.support.repo import MUSTER


def test_a_line_that_is_no_event_takes_no_other_with_it(tmp_path):
    start, report = events.TestStarted(0, "g", "a"), events.TestReported(0, "g", "a", "passed")
    two_in_one = start.to_line().strip() + b"," + start.to_line()
    mirror = Mirror(tmp_path)

    mirror.write(0, Chunk(EVENTS, 0, start.to_line() + two_in_one + b"\n" + report.to_line()))

    for seen in (list(mirror.new_events()), list(Mirror(tmp_path).new_events())):
        assert [type(each) for each in seen[1:3]] == [events.Fault] * 2
        assert [seen[0], *seen[3:]] == [start, report]


def test_the_limit_on_open_files_is_raised_for_the_nodes(repo):
    write_job(repo, run='[ "$(ulimit -n)" -gt 100 ]', coverage=False)

    repo.spawn("sh", "-c", f"ulimit -Sn 100; exec {MUSTER} run").wait(0)

    assert repo.result()["verdict"] == "passed"
