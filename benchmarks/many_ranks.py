"""The runner's side of a pytest job on 1,000 nodes of one rank each, against the same job on 100.

A real job on two nodes is recorded: 300 tests, of which one fails on all ranks but the first, with coverage. Node 1's
folder then stands for each further node. A whole `muster run` gets them as frames, from a thread for each node, in
place of the local backend's. It starts with a limit of 1,024 open files. The figures are its processor time and its
peak resident memory.
"""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from muster.agent.follow import EVENTS, Chunk, Decoder, Heartbeat, Manifest, encode
from muster.cli import main as muster
from muster.model.backend import Launch, Payload, Sink
from muster.platforms.local.backend import LocalBackend

FEW, MANY = 100, 1000
MAX_MEGABYTES = 500
TESTS = 300
# How many frames a node's events, and its log, come in.
FRAMES = 30
PROGRAMS = Path(sys.executable).parent
SUITE = f"""\
import os
import pytest
from library import double

@pytest.mark.parametrize("number", range({TESTS - 1}))
def test_double(number):
    assert double(number) == 2 * number

def test_fails():
    assert os.environ["RANK"] == "0"
"""


def write_project(folder: Path, nodes: int) -> None:
    job = {"nodes": nodes, "launcher": "plain", "pytest": "test_it.py"}
    (folder / "muster.yml").write_text(json.dumps({"suites": {"s": {"defaults": job}}}))
    (folder / "test_it.py").write_text(SUITE)
    (folder / "library.py").write_text("def double(number):\n    return 2 * number\n")


def environment(folder: Path) -> dict[str, str]:
    return {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "HOME": str(folder), "PYTHONPATH": str(Path(__file__).parents[1])}


def record(project: Path, recording: Path) -> None:
    """Runs the job on two nodes, and keeps the runner's copies of their folders."""
    write_project(project, 2)
    subprocess.run(["git", "init", "--quiet"], cwd=project, check=True)
    state, env = recording.with_name("state"), environment(project) | {"MUSTER_RUN": "recording"}

    def step(*words: str) -> None:
        subprocess.run(["muster", *words, "--state", str(state)], cwd=project, env=env, capture_output=True)

    try:
        step("pool", "create")
        step("job", "wait")
        shutil.copytree(next(state.glob("*/*/nodes")), recording)
    finally:
        step("pool", "delete")


def frames(files: dict[str, bytes], node: int, nodes: int) -> Iterator[Chunk | Manifest]:
    """Yields a recorded node's files as this node's: its log and its events in turns, and then the rest."""
    changes = {b'"world_size": 2': b'"world_size": %d' % nodes}
    if node:
        changes |= {name + b"1": name + b"%d" % node for name in (b'"rank": ', b'"node": ', b"logs/rank-")}

    def scaled(data: bytes) -> bytes:
        for old, new in changes.items():
            data = data.replace(old, new)
        return data

    held = {}
    for turn in range(FRAMES + 1):
        for name, whole in files.items():
            path, data = scaled(name.encode()).decode(), whole if turn == FRAMES else b""
            if name == EVENTS or name.startswith("logs/"):
                start, end = (whole.find(b"\n", len(whole) * each // FRAMES) + 1 for each in (turn, turn + 1))
                data = scaled(whole[start if turn else 0 : end or None]) if turn < FRAMES else b""
            if data:
                size, checksum = held.get(path, (0, 0))
                held[path] = [size + len(data), zlib.crc32(data, checksum)]
                yield Chunk(path, size, data)
    yield Manifest(held)


def replay(recording: Path) -> None:
    """Is `muster run`, with the recorded nodes in place of real ones."""
    recorded = [
        {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}
        for top in sorted(recording.iterdir())
    ]
    for files in recorded:  # spaced as `frames` expects it
        files[EVENTS] = b"".join(json.dumps(json.loads(line)).encode() + b"\n" for line in files[EVENTS].splitlines())

    @contextlib.contextmanager
    def observe(backend: LocalBackend, launch: Launch, payload: Payload, sink: Sink) -> Iterator[None]:
        nodes = launch.spec.max_nodes
        start = threading.Barrier(nodes)

        def stream(node: int) -> None:
            decoder = Decoder()
            with open(os.devnull), open(os.devnull), open(os.devnull):  # as the pipes to an ssh would be
                start.wait()
                for sent in frames(recorded[min(node, 1)], node, nodes):
                    for frame in decoder.feed(encode(sent)):
                        assert not isinstance(frame, Heartbeat)
                        sink.write(node, frame)

        for node in range(nodes):
            threading.Thread(target=stream, args=(node,), daemon=True).start()
        yield

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    sys.argv = ["muster", "run"]
    with mock.patch.multiple(LocalBackend, submit=lambda *_: None, observe=observe):
        muster()


def measure(project: Path, recording: Path, nodes: int) -> tuple[float, float]:
    """Returns the replay's seconds of processor time, and its peak memory in MB."""
    write_project(project, nodes)
    results = project / "muster-results"
    shutil.rmtree(results)
    command = [sys.executable, "-m", "benchmarks.many_ranks", str(recording)]
    env, quiet = environment(project), subprocess.DEVNULL
    with subprocess.Popen(command, cwd=project, env=env, stdout=quiet, stderr=subprocess.PIPE) as run:
        assert run.stderr
        said = run.stderr.read().decode()
        usage = os.wait4(run.pid, 0)[2]
    result = json.loads((results / "s/result.json").read_bytes())
    assert result["reason"] == "test-failed" and len(result["ranks"]) == nodes, said
    assert [test["ranks"] for test in result["tests"]] == [[]] * (TESTS - 1) + [list(range(1, nodes))], said
    assert len(list(results.glob("s/logs/rank-*.log"))) == nodes, said
    assert all((results / name).exists() for name in ("junit.xml", "summary.md", "coverage.xml")), said
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        project, recording = Path(scratch, "project"), Path(scratch, "recording")
        project.mkdir()
        record(project, recording)
        (few, few_megabytes), (many, megabytes) = (measure(project, recording, nodes) for nodes in (FEW, MANY))
    print(f"{MANY:,} ranks: {many / few:.1f}x the time of {FEW} (target: at most {MANY // FEW}x); ", end="")
    print(f"{many:.1f} s against {few:.1f} s")
    print(f"their memory: {megabytes:.0f} MB (target: under {MAX_MEGABYTES} MB), against {few_megabytes:.0f} MB")
    return int(many / few > MANY / FEW or megabytes >= MAX_MEGABYTES)


if __name__ == "__main__":
    sys.exit(replay(Path(sys.argv[1])) if sys.argv[1:] else main())
