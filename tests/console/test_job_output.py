import re
import threading
import tracemalloc
from pathlib import Path

import pytest

from muster.core import console
from muster.core.console import job_output
from muster.core.console.job_output import JobOutput
from tests.support.waiting import wait_for


def shown(capsys, *chunks, logs=None):
    with JobOutput(logs) as output:
        for chunk in chunks:
            output.write("rank 0", chunk)
    return capsys.readouterr().out.split("\n")[:-1]


def test_lines_keep_their_rank_and_order_when_ranks_write_at_once(capsys):
    def write(label):
        data = "".join(f"{label} é {number}\n" for number in range(300)).encode()
        for start in range(0, len(data), 7):
            output.write(label, data[start : start + 7])

    with JobOutput() as output:
        threads = [threading.Thread(target=write, args=[f"rank {rank}"]) for rank in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 1200
    assert [line for line in lines if "rank 2" in line] == [f"[rank 2] rank 2 é {number}" for number in range(300)]


def test_odd_bytes_crlf_and_a_last_line_without_newline(capsys):
    lines = shown(capsys, b"caf\xe9\x00\x1b[2J\x1b]0;title\x07!\r", b"\n\n\x1b[31mred\x1b[0m\nend")
    assert lines == ["[rank 0] caf\ufffd!", "[rank 0] ", "[rank 0] red", "[rank 0] end"]


def test_output_cannot_issue_workflow_commands(capsys, monkeypatch):
    attempts = [
        b"::error::a\n",
        b"  ::stop-commands::b\n",
        b"x ##[error]c\n",
        b"x\r::set-output name=d::e\n",
        b"#",
        b"#[group]f\n",
        b"##\x00[warning]g #\xe2\x80\x8b#[debug]h ###[[x\n",
    ]
    for github in ("true", ""):
        monkeypatch.setenv("GITHUB_ACTIONS", github)
        lines = [re.sub(r"\x1b\[\d*m", "", line) for line in shown(capsys, *attempts)]
        assert len(lines) == 6
        assert all(line.startswith("[rank 0] ") and "##[" not in line and "\r" not in line for line in lines)


def test_a_progress_bar_is_thinned_to_its_last_frame(capsys):
    bar = [b"\r%d%%" % done for done in range(101)]
    nested = [b"\n\rinner %d\x1b[A" % done for done in range(50)]
    assert shown(capsys, *bar * 50, b"\ndone\n") == ["[rank 0] 100%", "[rank 0] done"]
    assert shown(capsys, b"outer", *nested, b"\ndone\n") == ["[rank 0] outer", "[rank 0] done"]


def test_a_bar_or_an_unfinished_line_is_shown_while_it_lasts(capsys, monkeypatch):
    monkeypatch.setattr(job_output, "GLIMPSE_SECONDS", 0.05)
    with JobOutput() as output:
        output.write("rank 0", b"\r10%\r20%")
        assert wait_for(lambda: capsys.readouterr().out, "a glimpse") == "[rank 0] 20%\n"
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("rest", "lines"),
    [([b"\n"], []), ([b"\n", b"tick 1\n"], ["tick 1"]), ([b"\ntick 1\n"], ["tick 1"]), ([b"0\n"], ["tick 10"])],
)
def test_a_line_that_was_shown_before_its_end_came_is_shown_again_only_if_it_grew(capsys, monkeypatch, rest, lines):
    monkeypatch.setattr(job_output, "GLIMPSE_SECONDS", 0.05)
    with JobOutput() as output:
        output.write("rank 0", b"tick 1")
        assert wait_for(lambda: capsys.readouterr().out, "a glimpse") == "[rank 0] tick 1\n"
        for data in rest:
            output.write("rank 0", data)
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {line}" for line in lines]


def test_a_huge_line_is_cut_without_showing_half_a_secret(capsys):
    console.mask(["topsecretvalue"])
    start = b"x" * (job_output.MAX_LINE_BYTES - 5) + b"topsecretvalue"
    first, second = shown(capsys, start, *[b"y" * 2**18] * 40, b"\nnext\n")
    assert first.endswith("x***yy [... cut; the log has the whole line]")
    assert second == "[rank 0] next"


def test_a_burst_is_capped_with_a_pointer_and_ends_with_its_last_lines(capsys):
    burst = b"".join(b"line %d\n" % number for number in range(400_000))
    chunks = [burst[start : start + 2**18] for start in range(0, len(burst), 2**18)]
    lines = shown(capsys, *chunks, logs=Path("results/cell/logs"))
    *head, pointer = lines[:-10]
    assert head == [f"[rank 0] line {number}" for number in range(len(head))]
    assert 10_000 < len(head) < 100_000
    assert "results/cell/logs" in pointer
    assert lines[-10:] == [f"[rank 0] line {number}" for number in range(399_990, 400_000)]


def test_memory_does_not_grow_with_the_output(capsys, monkeypatch):
    monkeypatch.setattr(job_output, "MAX_LABEL_BYTES", 1000)
    console.mask(["aaaaaaaa"])
    tracemalloc.start()
    with JobOutput() as output:
        for label, unit in {"lines": b"a line\n", "one line": b"endless", "bar": b"\r 50% |#"}.items():
            for _ in range(100):
                output.write(label, unit * 30_000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5_000_000
