"""Jobs in their images on SSH hosts and Slurm: real rootless podman, real apptainer, and a stand-in for pyxis."""

import signal

import pytest

from tests.hosts.engines import ContainerSite
from tests.hosts.sites import GATED, Site, host_of
from tests.pipelines.registry import BASE, CREDENTIALS, PASSWORD
from tests.support.tools import OFFLINE
from tests.support.waiting import wait_for

PODMAN, APPTAINER, PYXIS = "ssh-podman", "slurm-apptainer", "slurm-pyxis"
SHARED = {"/shared": {"host-path": "/shared"}}


def on(*sites):
    return pytest.mark.parametrize("site", sites, indirect=True)


@pytest.fixture(params=[PODMAN, APPTAINER, PYXIS])
def site(request, hosts, repo, registry):
    made = ContainerSite(*request.param.split("-"), hosts, repo, registry)
    with made.reaching_registry():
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
        env | grep -E '^SLURM|^SSH_|FROM_INIT|/of/the/host' || ls -d ~/.local /home/tester/.local || touch /data/x || echo apart
        hostname >$MUSTER_SHARED/$RANK; until [ -s $MUSTER_SHARED/0 -a -s $MUSTER_SHARED/1 ]; do sleep 0.05; done
        cat $MUSTER_SHARED/[01] >/muster/work/peers; touch /tmp/litter ~/litter
        exit $RANK
    """
    setup = 'echo "rank at setup: ${RANK-none}"; pip install --quiet --no-deps iniconfig; export FROM_SETUP=yes'
    mounts = {"/data": {"host-path": "/shared", "sub-path": "data", "read-only": True}}
    keys = {"setup": setup, "env": OFFLINE, "mounts": mounts, "shared": True, "checks": {"devices": "off"}}
    site.write_job(image="${{ muster.images.app }}", run=run, keep="10m", **keys)
    built = {"registry": f"{site.registry.host}/{site.engine}", "credentials": CREDENTIALS, "build": {"app": {}}}
    site.repo.write({"Dockerfile": f"FROM {BASE}\nENV BUILT=built\n", "images.yml": {"images": built}})
    site.repo.write({"muster.yml": site.repo.read("muster.yml") + site.repo.read("images.yml")})

    done = site.repo.muster("run", env=site.registry.env, code=1)

    assert (site.outcome(), site.repo.result()["culprit_rank"]) == (("failed", "exit-code"), 1)
    assert f"pulling {site.registry.host}/{site.engine}/app@sha256:" in done.output
    assert f"built samples on GPU {0 if site.platform == 'slurm' else 'none'}\n" in site.log(0)
    assert "apart\n" in site.log(0) and "rank at setup: none" in done.output
    looking = f"cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ; grep -rIhs . /shared/work/*/muster-*/*.json /tmp /home"
    seen = site.hosts.run("n0", f"({looking}) | grep -ac -e '{PASSWORD[:-1]}[d]' -e '\"auth[s]\"'", "root", check=False)
    assert seen == "0\n"
    command = 'cat peers; python -c "import iniconfig; print(\\"$FROM_SETUP\\")"; ls /tmp/litter; exit 5'
    shell = site.repo.muster("job", "shell", "1", "--", "sh", "-c", command, env=site.registry.env, code=5)
    assert shell.stdout == "n0\nn1\nyes\n/tmp/litter\n"
    site.repo.muster("pool", "delete", "--run", site.repo.result()["run"], "--force", env=site.registry.env)
    site.hosts.run("n0", "rmdir ~/.local /shared/work")
    site.assert_nothing_left()
