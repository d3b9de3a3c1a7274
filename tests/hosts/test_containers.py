"""Jobs in their images on SSH hosts and Slurm: real podman, Docker and apptainer, and a stand-in for pyxis."""

import base64
import signal

import pytest

from tests.hosts.engines import ContainerSite
from tests.hosts.sites import GATED, Site, host_of
from tests.mpi import libraries
from tests.pipelines.registry import BASE, CREDENTIALS, PASSWORD, USERNAME
from tests.support.engines import PROGRAMS, USER_ID
from tests.support.lab import images
from tests.support.tools import OFFLINE

PODMAN, APPTAINER, PYXIS = "ssh-podman", "slurm-apptainer", "slurm-pyxis"
SHARED = {"/shared": {"host-path": "/shared"}}


def on(*sites):
    return pytest.mark.parametrize("site", sites, indirect=True)


@pytest.fixture(params=[PODMAN, APPTAINER, PYXIS])
def site(request, hosts, repo, registry):
    made = ContainerSite(*request.param.split("-"), hosts, repo, registry)
    with made.servers:
        yield made
        repo.close()


def test_a_built_image_runs_apart_from_its_host_and_is_kept_and_entered(site):
    site.cluster["init"] += "\nexport PYTHONPATH=/of/the/host FROM_INIT=1"
    site.cluster["workdir"] = "/shared/work"
    site.node_type |= {"container": True} | ({"gpus": 1} if site.platform == "slurm" else {})
    (site.hosts.shared / "data").mkdir()
    (site.hosts.shared / "data/set").write_text("samples\n")
    site.hosts.run("n0", "mkdir ~/.local")
    run = """
        echo "$BUILT $(cat /data/set) on GPU ${CUDA_VISIBLE_DEVICES-none}"
        env | grep -E '^SLURM|^SSH_|FROM_INIT|/of/the/host' ||
            ls -d ~/.local /home/tester/.local || touch /data/x || echo apart
        hostname >$MUSTER_SHARED/$RANK; until [ -s $MUSTER_SHARED/0 -a -s $MUSTER_SHARED/1 ]; do sleep 0.05; done
        cat $MUSTER_SHARED/[01] >/muster/work/peers; touch /tmp/litter ~/litter
        exit $RANK
    """
    setup = 'echo "rank at setup: ${RANK-none}"; pip install --quiet --no-deps iniconfig; export FROM_SETUP=yes'
    mounts = {"/data": {"host-path": "/shared", "sub-path": "data", "read-only": True}}
    keys = {"setup": setup, "env": OFFLINE, "mounts": mounts, "shared": True, "checks": {"devices": "off"}}
    site.reach_registry().write_job(image="${{ muster.images.app }}", run=run, keep="10m", **keys)
    built = {"registry": f"{site.registry.host}/{site.engine}", "credentials": CREDENTIALS, "build": {"app": {}}}
    site.repo.write({"Dockerfile": f"FROM {BASE}\nENV BUILT=built\n", "images.yml": {"images": built}})
    site.repo.write({"muster.yml": site.repo.read("muster.yml") + site.repo.read("images.yml")})

    done = site.repo.muster("run", env=site.registry.env, code=1)

    assert (site.outcome(), site.repo.result()["culprit_rank"]) == (("failed", "exit-code"), 1)
    assert f"pulling {site.registry.host}/{site.engine}/app@sha256:" in done.output
    assert f"built samples on GPU {0 if site.platform == 'slurm' else 'none'}\n" in site.log(0)
    assert "apart\n" in site.log(0) and "rank at setup: none" in done.output
    for secret in (PASSWORD, base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()):
        search = (
            "grep -rlsF -D skip -f - /proc/[0-9]*/{cmdline,environ} /shared/work /tmp/muster-* /home /run/podman/run"
        )
        assert site.hosts.run("n0", search, "root", check=False, input=secret) == ""
    command = 'cat peers; python -c "import iniconfig; print(\\"$FROM_SETUP\\")"; ls /tmp/litter; exit 5'
    shell = site.repo.muster("job", "shell", "1", "--", "sh", "-c", command, env=site.registry.env, code=5)
    assert shell.stdout == "n0\nn1\nyes\n/tmp/litter\n"
    site.repo.muster("pool", "delete", "--run", site.repo.result()["run"], "--force", env=site.registry.env)
    site.hosts.run("n0", "rmdir ~/.local /shared/work")
    site.assert_nothing_left()


@on("ssh-apptainer")
def test_a_sif_file_runs_without_fuse_and_is_unpacked_once_for_a_lane(site):
    site.node_type["container-args"] = ["--env", "FROM_ARGS=yes"]
    suite = {"reuse": True, "matrix": {"cell": [1, 2]}}
    run = "echo $FROM_ARGS in $(stat -c %i /busybox) ${{ matrix.cell }}"
    done = site.write_job(suite, image=site.image_in_shared("python.sif"), nodes=1, run=run).muster("run")

    first, second = (path.read_text().split() for path in site.repo.root.glob("muster-results/**/logs/rank-0.log"))
    assert first[:-1] == second[:-1] and first[0] == "yes" and first[2].isdigit()
    assert done.output.count("unpacking /shared/python.sif") == 1
    site.assert_nothing_left()


@on(APPTAINER)
def test_two_jobs_on_one_node_do_not_end_each_other_and_give_coverage(site):
    site.node_type["sbatch-args"] = ["--nodelist=n0"]
    keys = {"image": site.image_in_shared("python"), "nodes": 1, "mounts": SHARED}
    slow = site.write_job(run=GATED, **keys).start("run", env={"MUSTER_STATE": site.repo.temp / "slow"})
    host_of(slow, 0)

    site.repo.write({"quick.py": "print('done')\n"})
    quick = site.write_job(run="python quick.py", coverage={"source": ["quick"]}, **keys)
    quick.muster("run", "--out", "muster-results-quick")

    assert 'lines-covered="1"' in site.repo.read("muster-results-quick/coverage.xml")
    site.open_gate()
    slow.wait()
    site.assert_nothing_left()


@on(PODMAN, APPTAINER)
def test_mpi_ranks_form_one_world(site):
    libraries.compile_program(site.repo, "openmpi5")
    keys = libraries.keys("openmpi5") | {"checks": {"world": "required"}}
    site.log_in().write_job(run="./program pass", processes=2, **keys).muster("run")

    assert len(site.repo.result()["image_digests"]) == (site.engine == "podman")
    assert site.log(3).endswith("rank 3 of 4 on node 1\n")
    site.assert_nothing_left()


@on(APPTAINER)
def test_an_image_that_cannot_be_pulled(site):
    done = site.reach_registry().write_job(run="true", nodes=1).muster("run", code=3)

    assert site.outcome() == ("infrastructure", "image-pull")
    assert f"{site.engine} cannot pull {site.image}: " in done.output
    site.assert_nothing_left()


@on(APPTAINER)
def test_an_unfit_image(site):
    image = site.image_in_shared("python")
    site.hosts.run("n0", f"cd {image}; rm bin", "root")

    done = site.write_job(image=image, run="true", nodes=1).muster("run", code=None)

    assert site.outcome()[1] == "image-unfit" and "has no `sh`" in done.output


@on(APPTAINER)
def test_a_pull_that_hangs_ends_at_start_timeout(site):
    silent = "import signal, socket; s = socket.create_server(('127.0.0.1', 5000)); print('up'); signal.pause()"
    site.repo.spawn(*site.hosts.command("n0", "other"), "python3", "-uc", silent).wait_for_line("up")

    run = site.write_job(image="127.0.0.1:5000/slow:1", run="true", nodes=1, start_timeout="6s").muster("run", code=3)

    assert site.outcome()[1] == "image-pull" and "(6s): pulling 127.0.0.1:5000/slow:1" in run.output
    site.assert_nothing_left()


@pytest.mark.parametrize(("platform", "engine"), [("ssh", True), ("slurm", "pyxis")])
def test_a_missing_engine(hosts, repo, platform, engine):
    site = Site(platform, hosts, repo)
    site.node_type["container"] = engine
    site.write_job(image="python", run="true", nodes=1)
    said = (
        "docker is not on PATH; podman is not on PATH; neither apptainer"
        if engine is True
        else "pyxis is not installed"
    )

    assert said in " ".join(repo.muster("doctor", code=3).output.split())
    assert said in repo.muster("run", code=3).output
    site.assert_nothing_left()


def test_an_image_without_container_gets_a_note(hosts, repo):
    Site("ssh", hosts, repo).write_job(image="unused:1", run="true", nodes=1).muster("run")

    assert "the image unused:1 was not used" in repo.result()["notes"][0]


@on(PODMAN)
def test_deletion_after_everything_was_killed_removes_only_the_jobs_own_container(site):
    site.repo.env["MUSTER_RUN"] = "7"
    # Files of another of the container's users, which the host's user cannot remove.
    run = f"mkdir -p theirs/in && chown -R 5:5 theirs && {GATED}"
    run = site.log_in().write_job(run=run, nodes=1, mounts=SHARED).start("run")
    host_of(run, 0)
    (name,) = site.containers("n0")
    # All its labels, as a container has them whose image is a `podman commit` of it.
    template = "{{range $key, $value := .Config.Labels}}--label={{$key}}={{$value}} {{end}}"
    site.run("n0", f"podman create --name=bystander $(podman inspect --format='{template}' {name}) {site.image} true")
    run.signal(signal.SIGKILL).wait(None)
    site.hosts.run("n0", "pkill -KILL -u tester -f 'muster_agent contai[n]|import binasci[i]|podman ru[n]'", "root")
    assert len(site.containers("n0")) == 2

    site.repo.muster("pool", "delete")

    assert site.containers("n0") == ["bystander"]
    site.run("n0", "podman rm bystander")
    site.assert_nothing_left()


@on(PODMAN)
def test_a_lease_that_ends_by_itself_takes_its_container_along(site):
    site.log_in().write_job(run="exit 1", nodes=1, keep="5s").muster("run", code=1)

    site.assert_nothing_left()


@on(APPTAINER)
def test_preemption_leaves_no_container(site):
    image = site.image_in_shared("python")
    run = site.write_job(image=image, run=f"setsid sleep 600 & {GATED}", nodes=1, mounts=SHARED).start("run")
    host_of(run, 0)

    site.hosts.preempt()

    run.wait(3)
    assert site.outcome() == ("infrastructure", "evicted")
    site.assert_nothing_left()


def test_docker_on_a_host_removes_what_root_has_written(hosts, repo, engines):
    """The daemon is that of tests/support/engines.py. The host gets its socket, and a folder under the same path."""
    engines.env("docker")
    (hosts.shared / "docker.sock").hardlink_to(engines.folder / "docker.sock")
    joining = f"echo docker:x:{USER_ID}:tester >>/etc/group; ln -s {PROGRAMS}/deb/usr/bin/docker /usr/local/bin"
    hosts.run("n0", f"{joining}; mkdir -p {hosts.shared}; mount --bind /shared {hosts.shared}", "root")
    site = Site("ssh", hosts, repo)
    site.cluster |= {"workdir": str(hosts.shared), "init": "export DOCKER_HOST=unix:///shared/docker.sock"}
    site.node_type |= {"hosts": [hosts.address("n0")], "container": True, "container-args": ["--user=0"]}
    run = "mkdir -p of/root ${UV_CACHE_DIR:?}/of/root; echo user $(id -u) in $PWD"
    site.write_job({"matrix": {"n": [1, 2]}, "reuse": True}, image=images.PYTHON, nodes=1, run=run)
    repo.env["GITHUB_REPOSITORY_ID"] = "170017"

    assert "docker" in repo.muster("doctor").output
    assert repo.muster("run").stdout.count("user 0 in /muster/work\n") == 2

    assert engines.things("docker", "muster-repo=170017") == []
    site.assert_nothing_left()
