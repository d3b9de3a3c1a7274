"""What `muster init` learns from the ways in which projects run their tests."""

import pytest
import yaml

from muster.starter.create import create

PLAIN = "def test_a(): pass\n"
JOINS = "import torch.distributed as dist\ndef test_a():\n    dist.init_process_group('gloo')\n"
MARKED = "import pytest\n@pytest.mark.{}\ndef test_a(): pass\n"
WORKFLOW = ".github/workflows/tests.yml"


@pytest.fixture
def learn(project, monkeypatch, tmp_path):
    """Returns the suites, without `smoke`, that init writes for these files where Python has nothing installed."""
    (tmp_path / "python").write_text("""#!/bin/sh\necho '{"python": "3.11"}'""")
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def suites(files):
        path, drafts = create(project.write(files).root)
        assert project.cells() and not any("refuse" in (each.obstacle or "") for each in drafts)
        found = yaml.load(path.read_text(), yaml.BaseLoader)["suites"]
        assert found.pop("smoke")["on"] == {"pull_request": {"forks": "run"}}
        return found

    return suites


def workflow(*steps, **job):
    steps = [{"run": each} if isinstance(each, str) else each for each in steps]
    return yaml.safe_dump({"on": "push", "jobs": {"j": {"runs-on": "ubuntu-latest", "steps": steps, **job}}})


def how(suite):
    keys = suite["defaults"]
    command = next(keys[key] for key in ("pytest", "pytest-each", "run") if key in keys)
    return keys.get("launcher", "torchrun"), keys.get("processes"), command


COMMANDS = {
    "workflow": (
        {WORKFLOW: workflow("mpirun -n 1 pytest", "mpirun -n 3 pytest --cov tests/a -v tests/b 2>&1 | tee log")},
        ("mpi", "3", "tests/b"),
    ),
    "matrix": (
        {WORKFLOW: workflow("mpiexec -n ${{ matrix.n }} pytest --with-mpi", strategy={"matrix": {"n": [1, 4]}})},
        ("mpi", "4", "tests --with-mpi"),
    ),
    "composite action": (
        {
            WORKFLOW: workflow({"uses": "./.github/actions/t", "with": {"what": "tests/a"}}),
            ".github/actions/t/action.yml": "runs: {steps: [{run: 'torchrun -m pytest ${{ inputs.what }}'}]}",
        },
        ("torchrun", "2", "tests/a"),
    ),
    "make": (
        {"Makefile": "N ?= 3\nRUN = mpiexec -n $(N)\nmpi: b\n  #\n\t@$(RUN) pytest \\\n\t  tests/a -k 'x or y'\n"},
        ("mpi", "3", "tests/a -k 'x or y'"),
    ),
    "tox": (
        {"tox.ini": "[testenv]\ncommands =\n  mpi: {env:MPIEXEC:mpiexec} -n 2 {envpython} -m pytest {posargs:tests/b}"},
        ("mpi", "2", "tests/b"),
    ),
    "nox": (
        {"noxfile.py": "def t(s): s.run('torchrun', '--nproc-per-node=4', '-m', 'pytest', 'tests/a', *s.posargs)"},
        ("torchrun", "4", "tests/a"),
    ),
    "gitlab": (
        {".gitlab-ci.yml": "t: {script: [pip install pytest, mpirun -np 2 python tests/a/test_a.py -v]}"},
        ("mpi", "2", "python tests/a/test_a.py -v"),
    ),
    "unittest": (
        {"README.md": "    $ mpirun -n 2 python3 -m unittest discover tests"},
        ("mpi", "2", "python -m unittest discover tests"),
    ),
    "computed script": (
        {
            "tests/a/ci.sh": """
                ARGS=(
                    --nproc_per_node ${N:-8}
                )
                CMD=$(echo python -m torch.distributed.run ${ARGS[@]} \\
                    -m pytest -m "'not slow and $MORE'" $(choose))
                """
        },
        ("torchrun", "8", "tests/a -m 'not slow'"),
    ),
    "container": (
        {WORKFLOW: workflow('docker exec box bash -c "srun torchrun --nproc_per_node 2 -m pytest tests/b"')},
        ("torchrun", "2", "tests/b"),
    ),
}


@pytest.mark.parametrize("source", COMMANDS)
def test_a_command_that_starts_ranks(learn, source):
    files, expected = COMMANDS[source]
    suites = learn({"tests/a/test_a.py": PLAIN, "tests/b/test_b.py": PLAIN, **files})
    assert [how(each) for each in suites.values()] == [expected]


@pytest.mark.parametrize(
    "line",
    ["echo mpirun -n 2 pytest", "# mpirun -n 2 pytest", "pip install deepspeed pytest", "mpirun pytest other/repo"],
)
def test_a_line_that_runs_none_of_its_tests_makes_no_suite(learn, line):
    assert learn({"tests/test_a.py": PLAIN, WORKFLOW: workflow(line)}) == {}


def test_a_marker_with_its_jobs_folder_variables_installs_and_time(learn, project):
    step = {"run": "pytest $DIRS -m DDP --reruns 3", "working-directory": "tests", "env": {"POOL": 1, "HF_TOKEN": "x"}}
    installs = "uv pip install .[a] -r more.txt --index-strategy unsafe torch==2.1 six"
    matrix = {"matrix": {"python-version": ["3.10", "3.12"]}}
    (suite,) = learn(
        {
            WORKFLOW: workflow(
                installs, "pytest -m 'not DDP'", step, env={"X": 1}, strategy=matrix, **{"timeout-minutes": 45}
            ),
            "more.txt": "",
            "pyproject.toml": "[build-system]\nrequires = ['hatch-vcs']",
            "tests/conftest.py": "import os\nos.getenv('POOL'), os.getenv('HF_TOKEN')",
            "tests/unit/test_a.py": MARKED.format("DDP"),
        }
    ).values()

    keys = suite["defaults"]
    assert how(suite) == ("none", None, "unit -m DDP") and suite["on"] == {"pull_request": {"forks": "run"}}
    assert (keys["working-directory"], keys["env"], keys["timeout"]) == ("tests", {"POOL": "1"}, "45m")
    assert keys["setup"].endswith('\npip install -e ".[a]" -r more.txt six pytest\n') and keys["checkout"]["git"]
    assert "tests.yml tests 3.10, 3.12" in (project.root / "muster.yml").read_text()


def test_xdists_workers_as_ranks(learn):
    conftest = "def group(worker_id): init_process_group(world_size=os.environ['WORLD_SIZE'])"
    files = {"tests/conftest.py": conftest, "tests/run.sh": 'more="--dist=each --tx $N*popen"'}
    (suite,) = learn({**files, "tests/test_a.py": MARKED.format("distributed")}).values()
    assert how(suite) == ("none", None, "tests -m distributed --dist=each --tx '2*popen'")
    assert suite["defaults"]["env"] == {"WORLD_SIZE": "2"}


SPAWNER = "import torch.distributed\ndef on_two(work):\n    mp.spawn(work)\n"
FIXTURE = "import pytest, torch.distributed as dist\n@pytest.fixture{}\ndef world():\n    dist.init_process_group()\n"
UNDER_MAIN = "import torch.distributed as dist\ndef test_a(): dist.barrier()\nif __name__ == '__main__':\n    {}\n"
CODE = {
    "mpi4py": ({"tests/test_a.py": "from mpi4py import MPI\ndef test_a(): MPI.COMM_WORLD.barrier()"}, "mpi"),
    "calls mpirun": ({"tests/test_a.py": "def test_a(): run(['mpirun', 'x']); MPI.COMM_WORLD"}, "none"),
    "jax": ({"tests/test_a.py": PLAIN, "tests/conftest.py": "import jax\njax.distributed.initialize()"}, "plain"),
    "library's helper": (
        {"lib/a.py": SPAWNER, "tests/test_a.py": "from lib import on_two\ndef test_a(): on_two()"},
        "none",
    ),
    "fixture": ({"tests/conftest.py": FIXTURE.format(""), "tests/test_a.py": "def test_a(world): pass"}, "torchrun"),
    "autouse": ({"tests/conftest.py": FIXTURE.format("(autouse=True)"), "tests/test_a.py": PLAIN}, "torchrun"),
    "runner under main": ({"tests/test_a.py": JOINS + "if __name__ == '__main__':\n    unittest.main()"}, "torchrun"),
    "tests called by main": ({"tests/test_a.py": JOINS + "if __name__ == '__main__':\n    test_a()"}, "torchrun"),
}


@pytest.mark.parametrize("case", CODE)
def test_the_code_decides_where_no_command_does(learn, case):
    files, launcher = CODE[case]
    bystander = {} if case in ("jax", "autouse") else {"tests/test_other.py": "# world, on_two\n" + PLAIN}
    (suite,) = learn(files | bystander).values()
    assert how(suite) == (launcher, None, ["tests/test_a.py"] if launcher == "none" else "tests/test_a.py")
    assert ("torch" in str(suite)) == ("torch" in str(files))


@pytest.mark.parametrize(("call", "launcher"), [("dist.init_process_group()", "torchrun"), ("mp.spawn(f)", "none")])
def test_a_group_that_forms_under_main_needs_a_script(learn, call, launcher):
    (suite,) = learn({"tests/test_a.py": UNDER_MAIN.format(call)}).values()
    assert how(suite) == (launcher, None, "python tests/test_a.py")
    assert ("checks" in suite["defaults"]) == (launcher != "none")


def test_scripts_and_modules_that_are_started_side_by_side_are_cells_of_one_suite(learn):
    lines = ["mpiexec -n 2 coverage run -p -m tests.ringTests", "mpiexec -n 2 python $PWD/tests/test_a.py -v"]
    lines += ["mpiexec -n 4 python tests/test_a.py", "mpiexec -n 2 python examples/test_it.py"]
    files = dict.fromkeys(("tests/ringTests.py", "tests/test_a.py", "examples/test_it.py"), "")
    (suite,) = learn({WORKFLOW: workflow(*lines), **files}).values()
    assert how(suite) == ("mpi", "2", "python ${{ matrix.script }}")
    assert suite["matrix"]["script"] == ["-m tests.ringTests", "./tests/test_a.py -v"]


def test_there_are_as_many_ranks_as_a_test_needs(learn):
    (suite,) = learn({"test_a.py": MARKED.format("mpi(min_size=5)")}).values()
    assert (suite["defaults"]["nodes"], suite["defaults"]["processes"]) == ("2", "3")


def test_nothing_that_looks_like_a_credential_is_copied(learn, project):
    secrets = {"GH_PAT": "s3cret", "DB_PASS": "s3cret", "DB": "pg://u:s3cret@db", "ID": "s3cret" + "a1" * 10}
    env = {**secrets, "KEYS_PATH": "keys", "PYTHONPATH": "lib:/opt/lib", "PASSES": "3"}
    conftest = f"import os\nos.environ, {list(env)}\ndef f(parser): parser.addoption('--api-token')"
    files = {"conftest.py": conftest, "lib/a.py": "", "test_a.py": PLAIN}
    (suite,) = learn({WORKFLOW: workflow("mpirun -n 2 pytest --api-token s3cret", env=env), **files}).values()
    assert "s3cret" not in (project.root / "muster.yml").read_text()
    assert suite["defaults"]["env"] == {"PASSES": "3", "PYTHONPATH": "$MUSTER_CHECKOUT/lib"}


CANNOT_RUN = {
    "task for GPUs": {"Makefile": "test-gpu:\n\ttorchrun -m unittest discover -s tests"},
    "only NCCL": {"tests/test_a.py": JOINS.replace("gloo", "nccl").replace("def ", "@skipif(NO_GPU)\ndef ")},
    "system libraries": {WORKFLOW: workflow("apt install -y fftw", "mpirun pytest"), "setup.py": "ext_modules"},
    "another Python": {"pyproject.toml": "[project]\nrequires-python = '>=3.12'", ".python-version": "3.11"},
}


@pytest.mark.parametrize("why", CANNOT_RUN)
def test_what_cannot_be_expected_to_run_is_not_switched_on(learn, why):
    (suite,) = learn({"tests/test_a.py": JOINS, **CANNOT_RUN[why]}).values()
    assert suite["on"] == ["workflow_dispatch"]


def test_a_jobs_container_is_used_on_githubs_runner(learn, project):
    (suite,) = learn({WORKFLOW: workflow("mpirun -n 2 pytest", container="fem:1"), "test_a.py": PLAIN}).values()
    assert suite["defaults"]["image"] == "fem:1" and project.cells(suite="mpi")[0].node_type.container


def test_no_file_is_left_out_of_a_long_list(learn):
    files = {f"tests/test_{number}.py": JOINS if number % 2 else PLAIN for number in range(40)}
    (suite,) = learn(files | {f"tests/all/test_{number}.py": JOINS for number in range(5)}).values()
    assert set(suite["defaults"]["pytest"]) == {"tests/all", *(name for name in files if files[name] == JOINS)}


def test_a_gpu_runner_and_its_image_are_taken_but_not_switched_on(learn, project):
    job = {"runs-on": ["self-hosted", "a100"], "container": {"image": "ml:1", "options": "--gpus all"}}
    files = {WORKFLOW: workflow("torchrun --nproc_per_node 4 -m pytest", **job), "tests/test_a.py": PLAIN}
    (suite,) = learn(files).values()
    assert (suite["on"], suite["defaults"]["image"]) == (["workflow_dispatch"], "ml:1")
    node_type = project.config().node_types["multi-node"]
    assert (node_type.gpus, node_type.container) == (4, "any")


def test_a_batch_script_gives_a_cluster(learn, project):
    script = "#!/bin/bash\n#SBATCH -N 2 -p gpu -A ml --gpus-per-node=4\nsrun pytest tests\n"
    (suite,) = learn({"ci.sbatch": script, "tests/test_a.py": JOINS}).values()
    assert (how(suite), suite["on"]) == (("torchrun", "2", "tests"), ["workflow_dispatch"])
    assert (project.config().node_types["hpc"].options["partition"], project.config().node_types["hpc"].gpus) == (
        "gpu",
        4,
    )


def test_a_job_with_a_secret_is_not_for_forks(learn):
    assert learn({"job.yml": "run: 'true'\nsecrets: [TOKEN]"})["jobs"]["on"] == ["pull_request"]


GROUPS = "[project]\ndependencies = ['numpy>1']\n[dependency-groups]\ndev = []\ntest = []\n"
INSTALLS = {
    "application": ({"pyproject.toml": GROUPS}, "pip install 'numpy>1' --group test pytest torch"),
    "package": ({"pyproject.toml": GROUPS + "[build-system]"}, "pip install -e . --group test pytest torch"),
    "lock": (
        {"pyproject.toml": GROUPS, "uv.lock": 'name = "torch"\nversion = "2.5.1"'},
        'uv sync --frozen --inexact --active --python "$(command -v python)" --group test',
    ),
    "tox": (
        {"tox.ini": "[testenv]\nextras = io\ndeps =\n  six>1  # why\ncommands = torchrun -m pytest", "setup.py": ""},
        """pip install 'six>1' -e ".[io]" pytest torch""",
    ),
    "nox": (
        {"noxfile.py": "def t(s): s.install('six'); s.run('torchrun', '-m', 'pytest')"},
        "pip install six pytest torch",
    ),
    "subfolder": (
        {WORKFLOW: workflow("cd py && pip install -e .", "torchrun -m pytest"), "py/setup.py": ""},
        "pip install -e ./py pytest torch",
    ),
    "conda": ({"setup.py": "", "environment.yml": "- torch\n- scipy\n- sphinx"}, "pip install -e . scipy pytest torch"),
}


@pytest.mark.parametrize("kind", INSTALLS)
def test_what_setup_installs(learn, kind):
    files, last_line = INSTALLS[kind]
    (suite,) = learn({"test_a.py": "import scipy\n" + JOINS, **files}).values()
    assert suite["defaults"]["setup"].splitlines()[-1] == last_line
    assert suite["matrix"].get("torch") == (["2.5"] if kind == "lock" else None)


@pytest.mark.parametrize(
    "text", ["", "[", "- 1", "jobs: {a: 1, b: {steps: [1, {run: [x]}], env: 3}}", "a: &a [*a]", "\0'"]
)
def test_files_of_any_shape_are_passed_over(learn, text):
    names = (WORKFLOW, ".gitlab-ci.yml", "tox.ini", "Makefile", "noxfile.py", "pyproject.toml", "a.sh", "conftest.py")
    (suite,) = learn({**dict.fromkeys(names, text), "test_a.py": JOINS}).values()
    assert how(suite) == ("torchrun", None, "test_a.py")


@pytest.mark.parametrize(("package", "is_installed"), [("lib", True), ("mpi4py", False), ("src/mpi4py", False)])
def test_a_package_that_is_the_project_itself_is_not_installed_over_it(learn, package, is_installed):
    test = "from mpi4py import MPI\ndef test_a(): MPI.COMM_WORLD.barrier()"
    (suite,) = learn({"tests/test_a.py": test, f"{package}/__init__.py": "", "setup.py": ""}).values()
    assert ("mpi4py" in suite["defaults"]["setup"].splitlines()[-1].split()) == is_installed


@pytest.mark.cluster
def test_its_mpi_suite_runs_in_the_active_python_and_installs_only_elsewhere(repo):
    test = "from mpi4py import MPI\ndef test_a():\n    import helper\n    assert MPI.COMM_WORLD.allreduce(1) == 2"
    files = {"test_a.py": test, "lib/helper.py": "", "requirements.txt": "not-to-be-had"}
    repo.write({**files, "ci.sh": "PYTHONPATH=$PWD/lib mpiexec -n 2 pytest"}).muster("init")

    repo.muster("run", "mpi", "--local")
    assert repo.result()["checks"]["world"]["state"] == "proven"

    for env in ({"GITHUB_ACTIONS": "true"}, {"MUSTER_OWN_MACHINE": ""}):
        assert "not-to-be-had" in repo.muster("run", "mpi", env=env, code=1).output
