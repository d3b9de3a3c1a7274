"""The checks `code`, `devices` and `world`, on real processes."""

import shutil
import sys

import pytest

from muster.agent import devices
from tests.running.jobs import by_way, gloo, results_by_way, ways, write_job
from tests.support.drivers import driver

RUN = "${{ matrix.way.run }}"
PROVEN, SHOWN = ("ok", "proven"), ("ok", "unproven")


@pytest.mark.cluster
def test_only_the_checkouts_own_code_is_tested_in_its_name(repo, tmp_path):
    files = {"src/pkg/__init__.py": "from pkg import core", "src/pkg/core.py": "FIXED = 1", "main.py": "import pkg"}
    files |= {"src/datasets/__init__.py": "", "src/secrets.py": "", "parts/a/deep/__init__.py": "NEW = 1"}
    copies = {
        "same": files,
        "stale": files | {"src/pkg/core.py": "FIXED = 0", "src/deep/__init__.py": "", "src/renamed/__init__.py": ""},
        "removed": files | {"src/pkg/old.py": "GONE = 1"},
        "namesake": {f"src/datasets/{name}.py": "THEIRS = 1" for name in ("__init__", "arrow", "load")},
    }
    for copy, contents in copies.items():
        for name, text in contents.items():
            (tmp_path / copy / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / copy / name).write_text(text)

    def under(copy, command="python main.py"):
        return f"PYTHONPATH={tmp_path}/{copy}/src {command}"

    forked = "import os\nif not os.fork():\n import pkg; os.kill(os.getpid(), 9)\nos.wait()"
    asks = "import importlib.util as u, secrets, sys; u.find_spec('pkg'); sys.path.insert(0, 'src'); import pkg"
    matrix = ways(
        own="PYTHONPATH=src python main.py",
        same=under("same"),
        only_asks_for_stale=under("stale", "python asks.py"),
        stale=under("stale"),
        stale_in_the_checkouts_build_folder="PYTHONPATH=build/lib python main.py",
        built_and_current="PYTHONPATH=build/lib.linux python main.py",
        stale_from_any_folder=under("stale", "python -c 'import deep'"),
        stale_as_main=under("stale", "python -m pkg.core"),
        stale_in_a_killed_fork=under("stale", "python forked.py"),
        stale_as_a_plugin=under("stale", "python -m pytest -p pkg.core test_it.py"),
        copied_by_the_command=f"cp -r {tmp_path}/stale/src/pkg . && python main.py",
        copied_by_setup={"setup": f"cp -r {tmp_path}/stale/src/pkg .", "run": "python main.py"},
        edited={"setup": "echo >> src/pkg/core.py", "run": "PYTHONPATH=src python main.py"},
        stale_under_another_name=under("stale", "python -c 'import renamed'"),
        written_by_the_program="python writes.py",
        hidden_behind_a_helper=f"python writes.py 0; . /dev/null; {under('stale', sys.executable)} main.py",
        removed=under("removed", "python -c 'import pkg.old'"),
        namesake=under("namesake", "python -c 'import datasets'"),
        unseen=under("stale", "env -u MUSTER_WITNESS python main.py"),
    )
    for way in matrix["way"]:
        way.setdefault("setup", "true")
    files |= {"forked.py": forked, "asks.py": asks, "test_it.py": "def test_it(): pass"}
    files["writes.py"] = "import sys\nif not sys.argv[1:]: print('A = 1', file=open('secrets.py', 'w')); import secrets"
    files |= {"setup.py": "setup(package_dir={'renamed': 'code'})", "code/__init__.py": "NEW = 1"}
    for folder, copy in {"lib": "stale", "lib.linux": "same"}.items():
        files |= {f"build/{folder}/pkg/{name}": copies[copy][f"src/pkg/{name}"] for name in ("__init__.py", "core.py")}
    write_job(repo, files=files, matrix=matrix, nodes=1, run=RUN, setup="${{ matrix.way.setup }}", coverage=False)

    repo.muster("run", "--parallel", "2", code=1)

    wrong = [way["name"] for way in matrix["way"] if way["name"].startswith("stale")] + ["copied_by_the_command"]
    assert by_way(repo, "code") == {
        **dict.fromkeys(("own", "same", "only_asks_for_stale", "built_and_current"), PROVEN),
        **dict.fromkeys(wrong, ("wrong-code", "failed")),
        **dict.fromkeys(("copied_by_setup", "edited", "removed", "namesake", "unseen"), SHOWN),
        **dict.fromkeys(("written_by_the_program", "hidden_behind_a_helper"), SHOWN),
    }
    stale = results_by_way(repo)["stale"]
    assert stale["other_copies"] == [f"{tmp_path}/stale/src/pkg/core.py"]
    assert "is not the checkout's src/pkg/core.py" in stale["message"]


@pytest.mark.cluster
def test_the_driver_is_asked_before_the_tests(repo):
    drivers = {
        "nvidia": driver(2),
        "amd": driver(2, "amd"),
        "too_few": driver(1),
        "hidden": driver(2) | {"CUDA_VISIBLE_DEVICES": ""},
        "mismatched": driver(-803),
        "crashes": driver(-11),
        "none": {},
    }
    matrix = ways(**{name: {"env": env | {"A": "a"}, "run": "echo RAN"} for name, env in drivers.items()})
    matrix["way"] += [{"name": "hidden_later", "env": driver(2), "run": "CUDA_VISIBLE_DEVICES= python -c 1"}]
    defaults = {"launcher": "none", "run": RUN, "env": "${{ matrix.way.env }}", "coverage": False}
    suite = {"matrix": matrix | {"node-type": ["gpu"]}, "defaults": defaults}
    repo.write({"muster.yml": {"node-types": {"gpu": {"cluster": "local", "gpus": 2}}, "suites": {"s": suite}}})

    run = repo.muster("run", code=3)

    failed = dict.fromkeys(("too_few", "hidden", "mismatched", "crashes", "none"), ("no-devices", "failed"))
    assert by_way(repo, "devices") == {"nvidia": PROVEN, "amd": PROVEN, "hidden_later": SHOWN, **failed}
    assert run.stdout.count("RAN") == 2
    said = {way: result["message"] for way, result in results_by_way(repo).items()}
    assert "1 of 2 GPU(s)" in said["too_few"] and "CUDA_VISIBLE_DEVICES=''" in said["hidden"]
    assert "SYSTEM_DRIVER_MISMATCH" in said["mismatched"] and "nvidia-smi" in said["none"]

    shutil.rmtree(repo.root / "muster-results")
    assert "rehearsal differs" in repo.muster("run", "--local", "--only", "way=none").stderr
    assert by_way(repo, "devices") == {"none": SHOWN}


@pytest.mark.cluster
def test_checks_can_be_required_or_turned_off(repo):
    matrix = ways(required={"run": "required"}, off={"run": "off"})
    write_job(repo, matrix=matrix, run="true", checks={"world": RUN}, coverage=False)

    run = repo.muster("run", code=1)

    assert by_way(repo, "world") == {"required": ("unproven", "unproven"), "off": ("ok", "off")}
    assert "proven: ranks; unproven: code; off: world" in run.stderr

    write_job(repo, run="true", checks={"ranks": "off"})
    assert "checks.ranks" in repo.muster("run", code=2).stderr


@pytest.mark.cluster
def test_the_ranks_have_to_meet(repo):
    fake = "from torch.testing._internal.distributed.fake_pg import FakeStore\n"
    fake += "import os, torch.distributed as dist\n"
    fake += "dist.init_process_group('fake', rank=int(os.environ['RANK']), world_size=2, store=FakeStore())"
    files = {"gloo.py": gloo("dist.destroy_process_group()"), "fake.py": fake, "mpi.py": "from mpi4py import MPI"}
    files["late.py"] = "import mpi4py; mpi4py.rc(initialize=False)\nfrom mpi4py import MPI\nMPI.Init(); MPI.Finalize()"
    matrix = ways(
        gloo="python gloo.py",
        fake="python fake.py",
        mpi_of_one="python mpi.py",
        mpi_started_late="python late.py",
        mpirun_on_each_node="mpiexec -n 2 python mpi.py",
    )
    write_job(repo, files=files, matrix=matrix, run=RUN, coverage=False)

    repo.muster("run", code=1)

    apart = ("ranks-apart", "failed")
    assert by_way(repo, "world") == {
        "gloo": PROVEN,
        "fake": SHOWN,
        "mpi_of_one": apart,
        "mpi_started_late": apart,
        "mpirun_on_each_node": SHOWN,
    }


def test_only_a_pod_gets_kubernetes_advice_on_missing_gpus():
    assert "runtimeClassName" in devices.advice({"KUBERNETES_SERVICE_HOST": "10.0.0.1"})
    assert "Kubernetes" not in devices.advice({})
