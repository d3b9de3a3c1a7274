import jsonschema
import pytest

from muster.results import expect
from muster.results.model import RankResult

RANKS = [RankResult(rank, rank // 2, 0, "passed", f"logs/rank-{rank}.log") for rank in range(4)]
FILES = {
    "logs/rank-0.log": b"loss 0.25\ndone\n",
    "logs/rank-1.log": b"\xff\n",
    "logs/rank-2.log": b"",
    "logs/rank-3.log": b"done\nNCCL WARN slow\n",
    "logs/setup-node-0.log": b"installed\n",
    "outputs/node-0/final.txt": b"42\n",
    "outputs/node-1/final.txt": b"43\n",
    "outputs/node-0/ckpt/a.pt": b"",
    "outputs/node-0/ckpt/deep/b.pt": b"",
}


@pytest.mark.parametrize(
    ("checks", "wanted"),
    [
        ({"logs": [{"matches": r"^loss 0\.\d+$"}, {"contains": "done", "nodes": "every"}, {"lacks": "nan"}]}, []),
        ({"logs": {"matches": "loss", "nodes": "every"}}, ["the log has no match of /loss/ (node 1)"]),
        ({"logs": {"contains": "installed"}}, ["the log does not contain 'installed' (every node)"]),
        ({"logs": {"lacks": "WARN"}}, ["the log has a match of /WARN/: 'WARN slow' (node 1)"]),
        ({"files": {"final.txt": {"equals": "43"}, "ckpt": {"directory": True}, "./ckpt/a.pt": {}}}, []),
        ({"files": {"final.txt": {"equals": "42", "nodes": "every"}}}, ["final.txt is '43', not '42' (node 1)"]),
        ({"files": {"absent": {}}}, ["absent is missing (every node)"]),
        ({"files": {"absent": {"lacks": "x"}}}, ["absent is missing (every node)"]),
        ({"files": {"final.txt": {"directory": True}}}, ["final.txt is a file, not a directory (every node)"]),
        ({"files": {"ckpt": {"equals": ""}}}, ["ckpt is a directory, not a file (node 0); is missing (node 1)"]),
        ({"files": {"ckpt": {"files": ["deep/b.pt", "./a.pt"]}}}, []),
        (
            {"files": {"ckpt": {"files": ["a.pt", "c.pt"]}}},
            ["ckpt lacks c.pt and also holds deep/b.pt (node 0); is missing (node 1)"],
        ),
    ],
)
def test_checks(tmp_path, checks, wanted):
    for name, content in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    jsonschema.validate(checks, expect.SCHEMA)
    assert expect.mistakes(checks) == []
    assert expect.unmet(checks, tmp_path, 2, RANKS) == wanted


def test_no_log_at_all_meets_no_check(tmp_path):
    assert expect.unmet({"logs": {"lacks": "x"}}, tmp_path, 2) == ["the log did not arrive from any node"]


def test_checks_that_cannot_work_are_found_beforehand():
    files = {"../up": {}, "*.pt": {}, "d": {"directory": True, "equals": ""}}
    found = expect.mistakes({"logs": [{"nodes": "any"}, {"matches": "("}], "files": files})
    assert [route for route, _ in found] == [("logs", 0), ("logs", 1, "matches"), *(("files", name) for name in files)]
