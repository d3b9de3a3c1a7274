"""`preload`: launches that are forked from a process that has done the imports."""

import re
import socket
from textwrap import dedent

import pytest

from muster.agent.links import is_listening
from tests.mpi import libraries
from tests.mpi.libraries import each_mpi
from tests.running.jobs import assert_nothing_left, ending, hit_lines, log, results_by_way, write_job
from tests.running.test_pytest import outcomes

# Each import of it leaves a line in the file `imports` beside it.
COUNTED = """
import os
IMPORTED_IN = os.getpid()
with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
    file.write("x\\n")
"""


def install(repo, **modules):
    """Makes modules that are not the project's, and returns their folder."""
    folder = repo.root.parent / "site-packages"
    folder.mkdir()
    for name, source in modules.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(dedent(source))
    repo.env |= {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return folder


def test_each_launch_is_a_fork_with_nothing_left_of_the_last(repo):
    extras = """
import tempfile
STATE, RANK, FOLDER = [], os.environ["RANK"], tempfile.TemporaryDirectory()
os.environ["SET_BY_IMPORT"] = "yes"
ALL, SOURCE = dict(os.environ), open(__file__)
print("hello from the import")
"""
    site = install(repo, heavy=COUNTED + extras)
    tests = """
        import os, pathlib, sys, time, heavy
        def check():
            assert heavy.IMPORTED_IN != os.getpid() == os.getsid(0)
            assert (heavy.STATE, heavy.RANK, os.environ["SET_BY_IMPORT"]) == ([], os.environ["RANK"], "yes")
            assert "LEFT" not in os.environ and os.path.isdir(heavy.FOLDER.name)
            assert sys.modules["__main__"].__spec__.name == "pytest.__main__" and sys.argv[0].endswith("__main__.py")
            heavy.STATE.append(1); assert heavy.SOURCE.read()
            os.environ["LEFT"] = "1"
            print("port", os.environ["MASTER_PORT"])
        def test_leaves_a_daemon():
            check()
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                os.setsid(); os.closerange(0, 3); os.write(writing, b"."); time.sleep(1000)
            os.read(reading, 1)
            pathlib.Path("daemon").write_text(str(pid))
        def test_crashes():
            check()
            os.abort()
        def test_last():
            check()
            status = pathlib.Path("/proc", pathlib.Path("daemon").read_text(), "status")
            assert not status.exists() or "zombie" in status.read_text()
    """
    each = [f"test_it.py::test_{name}" for name in ("leaves_a_daemon", "crashes", "last")]
    write_job(repo, files={"test_it.py": tests}, pytest_each=each, preload=["heavy"])

    repo.muster("run", code=1)

    result = repo.result()
    assert outcomes(result) == {
        "test_leaves_a_daemon": ("passed", []),
        "test_crashes": ("failed", [0, 1]),
        "test_last": ("passed", []),
    }
    assert "SIGABRT" in result["tests"][1]["message"] and "fork_server" not in result["tests"][1]["text"]
    assert (site / "imports").read_text().count("x") == 2
    assert log(repo, "rank-1").count("hello from the import") == 3
    assert len({line.split("port ")[1] for line in log(repo, "rank-0").splitlines() if " port " in line}) == 3
    assert {1, 3, 11, 21, 23} <= hit_lines(repo, "test_it.py")
    assert not any("preload" in note for note in result["notes"])
    assert list(repo.temp.glob("tmp*")) == []
    assert_nothing_left(repo)


def test_a_module_that_cannot_be_forked_is_named_and_the_others_are_still_preloaded(repo):
    unfit = {
        "threads": "import threading, time\nthreading.Thread(target=time.sleep, args=[1000], daemon=True).start()",
        "connects": "import socket\nLINE = socket.socketpair()",
        "stale": "import os\nPORT = os.environ['MASTER_PORT']",
        "uses_project": "import mine",
        "uses_mpi": "try:\n    from mpi4py import MPI\nexcept ImportError:\n    pass",
        "locks": "import multiprocessing\nLOCK = multiprocessing.Lock()",
        "crashes": "import os\nprint('last words')\nos._exit(3)",
    }
    install(repo, heavy=COUNTED, **unfit)
    tests = """
        import os, threading, heavy, threads, stale, uses_project
        def test_one():
            assert heavy.IMPORTED_IN != os.getpid()
            assert threading.active_count() == 2 and stale.PORT == os.environ["MASTER_PORT"]
        test_two = test_one
    """
    files = {"test_it.py": tests, "mine.py": "X = 1\n"}
    each = ["test_it.py::test_one", "test_it.py::test_two"]
    write_job(repo, files=files, nodes=1, pytest_each=each, preload=["missing", *unfit, "heavy"])

    run = repo.muster("run")

    said = {note.split()[0]: note.partition(": it ")[2] for note in repo.result()["notes"] if "not preloaded" in note}
    assert said == {
        "missing": "cannot be imported (ModuleNotFoundError: No module named 'missing')",
        "threads": "starts a thread when it is imported, which a fork would lack",
        "connects": "opens a socket or a pipe when it is imported, which all launches would share",
        "stale": "reads MASTER_PORT when it is imported, which changes with each launch",
        "uses_project": "runs the project's own module mine, whose coverage and asserts would be lost",
        "uses_mpi": "starts MPI when it is imported, which each launch has to do for itself",
        "locks": "makes a lock or memory for several processes when it is imported, which all launches would share",
        "crashes": "exited with code 3 as it was imported (last words)",
    }
    assert "threads is not preloaded" in run.stdout + run.stderr
    assert hit_lines(repo, "mine.py") == {1}
    assert_nothing_left(repo)


@pytest.mark.cluster
def test_what_the_tests_set_before_their_import_counts_as_it_does_without_preload(repo):
    reads = "import os\nos.get_exec_path()\nMODE = os.environ.get('MODE')"
    modules = {"inner": reads + COUNTED, "outer": "import inner", "second": "import inner"}
    modules |= {"warns": "import warnings\nwarnings.warn('old')", "package/__init__": "", "package/sub": reads}
    install(repo, **modules, default="import os\nX = os.environ.setdefault('X', 'its own')")
    sets = "import importlib, os, pytest\nos.environ['MODE'] = 'x'\n"
    files = {
        "before.py": sets + "import inner\ndef test(): assert inner.MODE == 'x'",
        "by_call.py": sets + "def test(m=pytest.importorskip('outer')): assert m.inner.MODE == 'x'",
        "after.py": f"import outer\n{sets}def test():\n import inner\n assert inner.IMPORTED_IN != os.getpid()",
        "in_test.py": "def test(monkeypatch):\n monkeypatch.setenv('MODE', 'x')\n import outer",
        "skips.py": "import os, pytest\ndef test_a(): pass\ndef test_b():\n os.environ['MODE'] = 'x'\n import inner"
        "\n pytest.skip('no')",
        "shared.py": sets + "import second\ndef test(): assert second.inner.MODE == 'x'",
        "submodule.py": f"import package\n{sets}import package.sub\ndef test(): assert package.sub.MODE == 'x'",
        "defaults.py": "import os\nos.environ.setdefault('X', 'x')\nimport default as d\ndef test(): assert d.X == 'x'",
        "cleans_up.py": f"import atexit, os\nos.mkdir('lock')\natexit.register(os.rmdir, 'lock')\n{sets}import inner\n"
        "def test(): pass",
        "warning.py": "import warns\ndef test(): pass",
    }
    ways = [{"name": name[:-3], "args": name} for name in files] + [{"name": "error", "args": "-Werror warning.py"}]
    keys = {"pytest": "${{ matrix.way.args }}", "nodes": 1, "coverage": False}
    keys["preload"] = ["outer", "second", "warns", "package.sub", "default"]
    write_job(repo, files=files, matrix={"way": ways}, **keys)

    repo.muster("run", code=1)

    results = results_by_way(repo)
    assert {way: (each["reason"], "starts afresh" in str(each["notes"])) for way, each in results.items()} == {
        **dict.fromkeys(("before", "by_call", "shared", "submodule", "defaults", "cleans_up"), ("ok", True)),
        **dict.fromkeys(("after", "warning"), ("ok", False)),
        **dict.fromkeys(("in_test", "skips"), ("unproven", False)),
        "error": ("test-failed", True),
    }
    assert "inner reads MODE when it is imported" in results["in_test"]["message"]
    assert "UserWarning: old" in results["error"]["tests"][0]["message"]


@pytest.mark.cluster
def test_a_launch_starts_afresh_once_an_exit_handler_has_removed_what_the_import_made(repo):
    install(repo, tidy="import atexit, os, tempfile\nFOLDER = tempfile.mkdtemp()\natexit.register(os.rmdir, FOLDER)")
    tests = "import os, tidy\ndef test_one(): assert os.path.isdir(tidy.FOLDER)\ntest_two = test_one"
    each = ["test_it.py::test_one", "test_it.py::test_two"]
    write_job(repo, files={"test_it.py": tests}, nodes=1, pytest_each=each, preload=["tidy"])

    assert "an earlier launch removed it" in repo.muster("run").stderr


@pytest.mark.cluster
def test_an_import_that_hangs_is_named(repo):
    install(repo, hangs="import time\ntime.sleep(1000)")
    write_job(repo, files={"test_it.py": "def test(): pass"}, pytest="test_it.py", preload=["hangs"], timeout="5s")

    repo.muster("run", code=1)

    assert ending(repo.result())[:2] == ("timed-out", "timeout")
    assert "`preload` was still importing hangs when the job ended" in repo.result()["notes"]
    assert_nothing_left(repo)


@pytest.mark.cluster
def test_torchrun_and_its_ranks_are_forked_and_each_launch_has_a_new_group(repo):
    site = install(repo, heavy=COUNTED + "RANK = os.environ['RANK']")
    tests = """
        import os, numpy, pytest, torch, torch.distributed as dist, heavy
        @pytest.fixture(autouse=True)
        def group():
            assert not dist.is_initialized() and os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True"
            dist.init_process_group("gloo")
            print("random", torch.rand(1).item(), numpy.random.rand())
        def test_leaves_the_other_waiting():
            assert dist.get_rank() == 0
            dist.barrier()
        def test_sums():
            total = torch.tensor([float(heavy.RANK)])
            dist.all_reduce(total)
            assert total.item() == 1
            dist.destroy_process_group()
    """
    keys = {"nodes": 1, "processes": 2, "launcher": "torchrun", "grace": "2s"}
    write_job(
        repo, files={"test_it.py": tests}, pytest="test_it.py", preload=["torch", "numpy.random", "heavy"], **keys
    )

    repo.muster("run", code=1)

    result = repo.result()
    assert outcomes(result) == {"test_leaves_the_other_waiting": ("failed", [1]), "test_sums": ("passed", [])}
    assert "line 9 in test_leaves" in result["tests"][0]["text"].split("Stack of rank 0")[1]
    assert result["checks"]["world"]["state"] == "proven"
    assert (site / "imports").read_text().count("x") == 2
    drawn = re.findall(r"random (\S+) (\S+)", log(repo, "rank-0") + log(repo, "rank-1"))
    assert len({number for pair in drawn for number in pair}) == 8
    assert hit_lines(repo, "test_it.py") == set(range(1, 15))
    assert_nothing_left(repo)


@pytest.mark.cluster
def test_another_nodes_torchrun_is_forked_only_after_node_0s_in_each_launch(repo):
    heavy = """
import os, pathlib, time
rank, forks = os.environ["RANK"], pathlib.Path(__file__).with_name("forks")
if rank == "1":
    forks.touch()
while not forks.exists():  # so node 0 is ready last
    time.sleep(0.5)
def note():
    with forks.open("a") as file:
        file.write(rank)
os.register_at_fork(before=lambda server=os.getpid(): os.getpid() == server and note())
"""
    site = install(repo, heavy=heavy)
    tests = """
        import torch.distributed as dist
        def test_one():
            dist.init_process_group("gloo")
            dist.barrier()
        test_two = test_one
    """
    each = ["test_it.py::test_one", "test_it.py::test_two"]
    keys = {"nodes": 2, "launcher": "torchrun", "coverage": False}
    write_job(repo, files={"test_it.py": tests}, pytest_each=each, preload=["torch", "heavy"], **keys)

    repo.muster("run")

    assert [outcome for outcome, _ in outcomes(repo.result()).values()] == ["passed", "passed"]
    # Each launch forks the two torchruns, and then the two ranks.
    assert re.search("(01(01|10)){2}$", (site / "forks").read_text())


@pytest.mark.parametrize(("family", "address"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::")])
def test_a_port_is_seen_to_listen_only_while_it_does(family, address):
    with socket.socket(family) as server:
        server.bind((address, 0))
        port = server.getsockname()[1]
        assert not is_listening(port)
        server.listen()
        assert is_listening(port)
    assert not is_listening(port)


@pytest.mark.cluster
@each_mpi
def test_under_mpi_each_fork_joins_a_new_world(repo, mpi):
    install(repo, heavy=COUNTED)
    tests = """
        import os, heavy
        from mpi4py import MPI
        def test_one(): assert MPI.COMM_WORLD.allreduce(heavy.IMPORTED_IN != os.getpid()) == 2
        test_two = test_one
    """
    each = ["test_it.py::test_one", "test_it.py::test_two"]
    write_job(repo, files={"test_it.py": tests}, pytest_each=each, preload=["heavy"], **libraries.keys(mpi))

    repo.muster("run")

    assert [outcome for outcome, _ in outcomes(repo.result()).values()] == ["passed", "passed"]
    assert_nothing_left(repo)


def test_a_fork_warns_of_nothing_that_muster_has_left_open(repo):
    install(repo, heavy="")
    repo.write({"test_a.py": "def test_a(): pass"})
    env = {"PYTHONDEVMODE": "1", "TESTS_COLLECT_RARELY": ""}
    write_job(repo, pytest="test_a.py", preload=["heavy"], coverage=False, env=env)

    repo.muster("run")

    assert "test_a PASSED" in log(repo, "rank-0") and "ResourceWarning" not in log(repo, "rank-0")
