"""Coverage runs at full speed on other Pythons than the runner's, or muster says why it does not."""

import os
import socket
import sysconfig
import zipfile

import coverage
import pytest

from muster.agent.hooks.muster_tracer import own_kind
from muster.config.load import load_config
from muster.core.context import RunContext
from muster.model.plan import Selection
from muster.plan.lanes import plan_lanes
from muster.run.tracers import PYTHONS, get_tracers, kinds_for, versions
from tests.results.measuring import measure, merged, merged_lines
from tests.results.test_measuring import WORK, ran
from tests.running.jobs import log, write_job
from tests.support.index import Index
from tests.support.lab import images
from tests.support.tools import MUSTER_CACHE, TOOLS, WHEELHOUSE, installed, tool

SAYS_TRACER = "import coverage; print(coverage.Coverage.current()._collector.tracer_name())\n"
PROGRAM = f"""\
import os, threading
def sign(x):
    if x > 0:
        return 1
    elif x < 0:
        return -1
    return 0
thread = threading.Thread(target=sign, args=[1])
thread.start()
thread.join()
if not os.fork():
    sign(0)
    os._exit(0)
os.wait()
{SAYS_TRACER}"""
ALPINE = "cp312-musl-aarch64"
OWN, NEWER = versions()
# All of it runs, which coverage's sys.monitoring did not see before 7.17.
TRICKY = """\
def handle():
    try:
        int("x")
    except* ValueError:
        pass
def count(n):
    while n:
        n -= 1
        if n == 1:
            continue
    return n
def define():
    class Empty: ...
    return Empty
handle(), count(3), define()
"""
SLOW = "coverage has only its slow tracer"


def on_path(version):
    tool(f"python{version}")
    return f"{TOOLS}/python{version}/env/bin:/usr/bin:/bin"


def wheel_of(version, python=""):
    tags = f"cp{python.replace('.', '')}-manylinux*{os.uname().machine}" if python else "py3-none-any"
    (wheel,) = installed(WHEELHOUSE).glob(f"coverage-{version}-*{tags}.whl")
    return wheel


@pytest.fixture
def cold(tmp_path, monkeypatch):
    """An empty cache, and none of this machine's settings for pip and uv. Returns what sets more variables."""
    installed(MUSTER_CACHE / "installed")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    set_variables(MUSTER_CACHE_DIR=tmp_path / "cache", PIP_CONFIG_FILE=os.devnull, XDG_CONFIG_HOME=tmp_path)
    return set_variables


@pytest.mark.cluster
def test_each_python_of_a_matrix_has_a_fast_tracer_and_the_same_figure(repo, cold):
    tracers = {"3.9": "CTracer", "3.10": "CTracer", "3.12": "CTracer", "3.14": "SysMonitor", "3.15": "SysMonitor"}
    matrix = {"on": [{"name": version, "path": on_path(version)} for version in tracers]}
    write_job(repo, PROGRAM, nodes=1, matrix=matrix, env={"PATH": "${{ matrix.on.path }}"})
    with Index(WHEELHOUSE, login="ci:p@ss") as index:
        cold(PIP_INDEX_URL=index.url.replace("//", "//ci:p%40ss@"))
        repo.muster("run")

    assert len(index.downloads()) == len(PYTHONS)  # less the runner's own, and with the newer coverage
    for cell, result in repo.results().items():
        folder = repo.root / "muster-results" / cell
        assert (folder / "logs/rank-0.log").read_text() == tracers[result["matrix"]["on"]["name"]] + "\n"
        assert result["notes"] == []
        assert 'lines-valid="15" lines-covered="14"' in (folder / "coverage.xml").read_text()
        assert 'branches-valid="6" branches-covered="5"' in (folder / "coverage.xml").read_text()


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("python", "at_hand", "settings", "tracer"),
    [
        ("3.14", "everything", "", "SysMonitor"),
        ("3.15", "everything", "", "SysMonitor"),
        ("3.15", "everything", "core = ctrace", "CTracer"),
        ("3.14", "older wheels", "core = sysmon", "CTracer"),
        ("3.14", "an older one installed", "", "CTracer"),
        ("3.15", "nothing", "", "PyTracer"),
    ],
)
def test_branches_are_right_from_python_3_14_on(repo, cold, tmp_path, python, at_hand, settings, tracer):
    cold(PIP_NO_INDEX=1, PIP_FIND_LINKS=tmp_path if at_hand in ("older wheels", "nothing") else WHEELHOUSE)
    env = {"PATH": on_path(python)}
    if at_hand == "older wheels":
        (tmp_path / wheel_of(OWN, python).name).symlink_to(wheel_of(OWN, python))
    elif at_hand == "an older one installed":
        with zipfile.ZipFile(wheel_of(OWN, python)) as wheel:
            wheel.extractall(tmp_path / "own")
        env["PYTHONPATH"] = str(tmp_path / "own")
    files = {"pkg/__init__.py": TRICKY, ".coveragerc": f"[run]\nbranch = true\n{settings}\n"}
    write_job(repo, f"import pkg\n{SAYS_TRACER}", nodes=1, files=files, coverage={"source": "pkg", "fail-under": 100})
    repo.muster("run", env=env)
    assert log(repo, "rank-0") == f"{tracer}\n"
    assert [SLOW in note for note in repo.result()["notes"]] == [True] * (tracer == "PyTracer")


@pytest.mark.cluster
def test_green_threads_without_a_compiled_tracer_name_the_fix(repo, cold):
    cold(PIP_NO_INDEX=1)
    write_job(repo, "pass", nodes=1, files={".coveragerc": "[run]\nconcurrency = greenlet\n"})
    output = " ".join(repo.muster("run", env={"PATH": on_path("3.15")}).output.split())
    assert "`concurrency = greenlet` needs the compiled tracer" in output and "install coverage in that" in output


def test_a_pod_gets_the_tracer_for_the_python_of_its_image(repo, cluster):
    job = {"image": images.python("3.9"), "nodes": 1, "launcher": "plain", "run": "python main.py"}
    suites = {"s": {"matrix": {"node-type": ["lab"]}, "defaults": job}}
    repo.write({"muster.yml": cluster.config() | {"suites": suites}, "main.py": SAYS_TRACER}).muster("run")
    assert (log(repo, "rank-0"), repo.result()["notes"]) == ("CTracer\n", [])


def test_without_an_index_the_job_runs_and_says_once_why_it_is_slow(repo, cold):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        cold(PIP_INDEX_URL=f"http://ci:hunter2@{host}/simple")
        write_job(repo, SAYS_TRACER, run="python main.py; python main.py")
        done = repo.muster("run", env={"PATH": on_path("3.10")})

    (note,) = repo.result()["notes"]
    assert log(repo, "rank-1") == "PyTracer\n" * 2
    assert f"{SLOW} in the node's Python 3.10" in note and f"since {host} cannot be reached" in note
    assert "PIP_INDEX_URL" in note and "hunter2" not in note and done.output.count(f"notice: {SLOW}") == 1


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("version", "keys", "tracer"),
    [
        ("3.12", {"coverage": {"branch": False}}, "SysMonitor"),
        ("3.10", {"files": {".coveragerc": "[run]\ntimid = true\n"}}, "PyTracer"),
    ],
)
def test_nothing_is_said_where_no_compiled_tracer_is_needed(repo, cold, version, keys, tracer):
    cold(PIP_NO_INDEX=1)
    write_job(repo, SAYS_TRACER, nodes=1, **keys)
    repo.muster("run", env={"PATH": on_path(version)})
    assert (log(repo, "rank-0"), repo.result()["notes"]) == (f"{tracer}\n", [])


@pytest.mark.cluster
@pytest.mark.parametrize(("patch", "tracer"), [("7", "CTracer"), ("5", "PyTracer")])
def test_a_nodes_own_coverage_is_lent_a_tracer_of_its_very_version(repo, tmp_path, patch, tracer):
    pure = wheel_of(OWN)
    setup = f"python -m zipfile -e {pure} ../own; export PYTHONPATH=$PWD/../own\n"
    setup += f"sed -i 's/^version_info = (7, 10, 7/version_info = (7, 10, {patch}/' ../own/coverage/version.py"
    write_job(repo, SAYS_TRACER + "assert '/own/' in coverage.__file__", nodes=1, setup=setup)
    repo.muster("run", env={"PATH": on_path("3.10")})
    assert log(repo, "rank-0") == f"{tracer}\n"
    notes = ["own coverage 7.10.5 has no compiled tracer" in note for note in repo.result()["notes"]]
    assert notes == [True] * (tracer == "PyTracer")


@pytest.mark.cluster
@pytest.mark.parametrize("version", [OWN, NEWER])
def test_measuring_goes_on_beside_pytest_covs_sys_monitoring_and_after_it(repo, tmp_path, version):
    test = """
        import atexit, os, pkg, pytest
        def test_a(): pkg.a(pkg.late(0))
        @pytest.mark.no_cover
        def test_b(): pkg.b(pkg.c())
        def test_c():
            pkg.c(atexit.register(pkg.late, 1))
            if not os.fork():
                os._exit(pkg.d())
            os.wait()
    """
    late = "def late(x):\n    if x:\n        return 1\n"
    repo.write({"pkg/__init__.py": WORK + "from pkg.more import late", "pkg/more.py": late, "test_a.py": test})
    with zipfile.ZipFile(wheel_of(version, "3.14")) as wheel:
        wheel.extractall(tmp_path / "own")
    # This environment's pytest also runs on that Python.
    python = f"PYTHONPATH=$PYTHONPATH:{tmp_path}/own:{sysconfig.get_path('purelib')} {tool('python3.14')} -B"
    measure(repo, f"{python} -m pytest -q -p pytest_cov --cov=pkg --cov-branch", ["pkg"])
    assert (merged(repo).notes, ran(repo), merged_lines(repo)["pkg/more.py"]) == ([], "acd", {1, 2, 3})


def test_a_save_that_was_cut_short_costs_only_its_own_lines(repo):
    program = "import muster_hook, pkg\npkg.a()\nmuster_hook.save_coverage(True)\npkg.b()\n"
    program += "muster_hook.save_coverage(True)\nimport posix\nposix._exit(0)"
    measure(repo.write({"pkg/__init__.py": WORK, "main.py": program}), "python main.py", ["pkg"])
    (data,) = repo.root.glob("muster-results/*/raw-coverage/*/.coverage.*")
    data.write_bytes(data.read_bytes()[:-5])
    assert not any("damaged" in note for note in merged(repo).notes) and ran(repo) == "a"


def test_coverage_itself_reads_the_raw_data_of_processes_that_ended_in_order(repo):
    program = "import os, pkg\nif not os.fork():\n    os._exit(pkg.a())\nos.wait()\npkg.b()\n"
    measure(repo.write({"pkg/__init__.py": WORK, "main.py": program}), "python main.py", ["pkg"])
    lines = set()
    for path in repo.root.glob("muster-results/*/raw-coverage/*/.coverage.*"):
        (data := coverage.CoverageData(path)).read()
        lines.update(line for file in data.measured_files() if "/pkg/" in file for line in data.lines(file))
    assert {2, 4} <= lines and 6 not in lines


@pytest.mark.parametrize(
    ("job", "matrix", "pythons", "each"),
    [
        ({}, {}, (), 0),
        ({"setup": "uv pip install -e ."}, {}, (), 0),
        ({"python": "3.10"}, {}, ["cp310"], 1),
        ({"run": "sh ci.sh"}, {}, PYTHONS, 1),
        ({"image": "i"}, {"node-type": ["pods"]}, PYTHONS, 4),
        ({"image": "i"}, {"node-type": ["box"]}, PYTHONS, 2),
        ({"image": "i"}, {"node-type": ["pods"], "python": ["3.8", "3.9", "3.13"]}, ["cp39", "cp313", "cp313t"], 4),
        ({"python": "3.16"}, {}, ["cp316"], 1),
        ({"image": "i", "coverage": False}, {"node-type": ["pods"]}, (), 0),
    ],
)
def test_only_the_tracers_that_a_job_may_need_are_wanted(repo, job, matrix, pythons, each):
    places = {"pods": {"cluster": "k"}, "box": {"cluster": "local", "container": True}}
    suite = {"defaults": {"run": "python main.py", **job}} | ({"matrix": matrix} if matrix else {})
    config = {"clusters": {"k": {"provider": "kubernetes"}}, "node-types": places, "suites": {"s": suite}}
    repo.write({"muster.yml": config, "ci.sh": "conda run -n other pytest"})
    lanes = plan_lanes(load_config(repo.root), Selection(), RunContext("1", "1", "1", ""))

    kinds = kinds_for([cell for lane in lanes for cell in lane.cells], repo.root)

    assert sorted(kind.partition("-")[0] for kind in kinds) == sorted([*pythons] * each)


@pytest.mark.parametrize("way", ["pip.conf", "uv.toml", "UV_DEFAULT_INDEX"])
def test_a_tracer_comes_from_the_configured_mirror_once(cold, tmp_path, way):
    with Index(WHEELHOUSE) as index:
        (tmp_path / "pip.conf").write_text(f"[global]\nindex_url = {index.url}\n")
        (tmp_path / "uv.toml").write_text(f'[[index]]\nurl = "{index.url}"\ndefault = true\n')
        variable = {"pip.conf": "PIP_CONFIG_FILE", "uv.toml": "UV_CONFIG_FILE"}.get(way)
        cold(**{variable: tmp_path / way} if variable else {way: index.url})
        first, second = get_tracers([ALPINE, own_kind()]), get_tracers([ALPINE])

    assert {*first.files} >= {*second.files} == {f"{OWN}/{ALPINE}.so.zlib", f"{OWN}/{own_kind()}.so"}
    assert len(index.asked) == 2 and "musllinux" in index.asked[1]


def test_a_wheel_with_another_hash_is_not_taken(cold, tmp_path):
    (wheel,) = WHEELHOUSE.glob("coverage-*-cp312-musllinux*aarch64.whl")
    (tmp_path / wheel.name).write_bytes(wheel.read_bytes() + b"\0")
    cold(PIP_NO_INDEX=1, PIP_FIND_LINKS=tmp_path)
    refused = get_tracers([ALPINE])
    assert "does not have the hash" in refused.why_missing and f"{OWN}/{ALPINE}.so.zlib" not in refused.files

    cold(PIP_FIND_LINKS=f"{tmp_path} {WHEELHOUSE}")
    assert get_tracers([ALPINE]).why_missing == ""


@pytest.mark.parametrize("way", ["UV_DEFAULT_INDEX", "UV_CONFIG_FILE"])
def test_the_login_that_uv_has_for_a_named_index_is_used(cold, tmp_path, way):
    with Index(WHEELHOUSE, login="ci:p@/ss") as index:
        (tmp_path / "uv.toml").write_text(f'[[index]]\nname = "our-own"\nurl = "{index.url}"\ndefault = true\n')
        cold(**{way: tmp_path / "uv.toml" if way == "UV_CONFIG_FILE" else f"our-own={index.url}"})
        cold(UV_INDEX_OUR_OWN_USERNAME="ci", UV_INDEX_OUR_OWN_PASSWORD="p@/ss")
        assert get_tracers([ALPINE]).why_missing == ""


@pytest.mark.parametrize(
    "login",
    [
        *(f"http://localhost:S3cr{sign}S3cr" for sign in "/?#@[, "),
        *(f"{scheme}localhost:S3cr" for scheme in ("", "//", "http:/", "htp://", "HTTP://", "file://[")),
    ],
)
@pytest.mark.parametrize("variable", ["PIP_INDEX_URL", "UV_FIND_LINKS"])
def test_no_malformed_address_shows_its_password(cold, variable, login):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cold(PIP_NO_INDEX=variable != "PIP_INDEX_URL")
        cold(**{variable: f"{login}@127.0.0.1:{closed.getsockname()[1]}/simple"})
        why = get_tracers([ALPINE]).why_missing
    assert ("127.0.0.1" in why or "`@`" in why) and "S3cr" not in why and "localhost" not in why


@pytest.mark.parametrize(
    ("link", "why"),
    [
        ("http://[bad/", "lacks wheels"),
        ("file:///%00/", "it is not a valid address"),
        ("pure/", "is not what its name says"),
    ],
)
def test_a_bad_link_or_wheel_is_only_a_reason(cold, tmp_path, link, why):
    (wheel,) = WHEELHOUSE.glob("coverage-*-cp312-musllinux*aarch64.whl")
    (tmp_path / "pure").mkdir()
    (tmp_path / "pure" / wheel.name).symlink_to(wheel_of(OWN))
    (tmp_path / "index.html").write_text(f'<a href="{link}{wheel.name}">')
    cold(PIP_NO_INDEX=1, PIP_FIND_LINKS=tmp_path)
    assert why in get_tracers([ALPINE]).why_missing


@pytest.mark.cluster
def test_an_index_that_does_not_answer_is_not_waited_for_twice(cold):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        cold(PIP_INDEX_URL=f"http://127.0.0.1:{silent.getsockname()[1]}/simple")
        reasons = {get_tracers([ALPINE]).why_missing for _ in range(2)}
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert ["cannot be reached" in each for each in reasons] == [True]
