"""Gives the lab's SSH hosts and Slurm nodes a container engine: real podman, real apptainer, or a stand-in for pyxis.

Each is put on PATH by the cluster's `init`. The lab's images hold next to nothing, so every container is also given the
host's /usr and Pythons, read-only, by the engine's own settings.
"""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.hosts.sites import Site
from tests.pipelines.registry import BASE, PASSWORD, USERNAME
from tests.support.engines import PROGRAMS
from tests.support.lab import images
from tests.support.tools import TOOLS, installed, tool
from tests.support.waiting import wait_for

APPTAINER = TOOLS / "apptainer/env/bin"
_PODMAN = f"""
mkdir -p /etc/containers /run/podman/bin /var/lib/cni
echo tester:200000:65536 | tee /etc/subuid >/etc/subgid
install -m 4755 {PROGRAMS}/deb/usr/bin/new[ug]idmap /usr/local/bin
echo {PROGRAMS}/deb/usr/lib/*-linux-gnu >/etc/ld.so.conf.d/engines.conf && ldconfig -X
ln -s {PROGRAMS}/deb/usr/bin/podman /run/podman/bin
install -d -m 700 -o tester /run/podman/{{data,run}}
cd /etc/containers
echo '{{"default": [{{"type": "insecureAcceptAnything"}}]}}' >policy.json
printf '[[registry]]\\nlocation = "127.0.0.1"\\ninsecure = true\\n' >registries.conf
cat >containers.conf <<TOML
[containers]
cgroups = "disabled"
default_ulimits = ["nofile=1024:1024"]
log_driver = "k8s-file"
volumes = {[f"{each}:{each}:ro" for each in images.MOUNTS]}
[network]
network_backend = "netavark"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
conmon_path = ["{PROGRAMS}/deb/usr/bin/conmon"]
helper_binaries_dir = ["{PROGRAMS}/deb/usr/lib/podman"]
runtime = "crun"
runtimes = {{crun = ["{PROGRAMS}/deb/usr/bin/crun"]}}
TOML
"""
_BINDS = ",".join(f"{each}:{each}:ro" for each in images.MOUNTS)
_INIT = {
    # podman's own store is not muster's to remove, and so lies outside the home.
    "podman": "export PATH=/run/podman/bin:$PATH XDG_RUNTIME_DIR=/run/podman/run STORAGE_DRIVER=vfs "
    "XDG_DATA_HOME=/run/podman/data XDG_CONFIG_HOME=/run/podman/data",
    "apptainer": f"export PATH=$PATH:{APPTAINER} APPTAINER_BIND={_BINDS}",
    "pyxis": "export PATH=/shared/pyxis:$PATH",
}


class ContainerSite(Site):
    """A site whose first two nodes have an engine. Whoever makes it closes its `servers`."""

    def __init__(self, platform, engine, hosts, repo, registry):
        super().__init__(platform, hosts, repo)
        self.engine, self.registry, self.nodes = engine, registry, hosts.nodes[:2]
        self.image = BASE.replace("docker.io", registry.host)
        self.node_type["container"] = engine
        self.cluster["init"] = _INIT[engine]
        self.servers = ExitStack()
        installed(APPTAINER)
        if engine == "podman":
            for node in self.nodes:
                hosts.run(node, _PODMAN, "root")
        if engine == "pyxis":
            self._add_pyxis()

    def _add_pyxis(self):
        (folder := self.hosts.shared / "pyxis").mkdir()
        script = shlex.join([sys._base_executable, "-I", str(Path(__file__).with_name("pyxis_stand_in.py"))])
        for name in ("srun", "enroot"):
            (folder / name).write_text(f'#!/bin/sh\nexec {script} {APPTAINER} {_BINDS} {name} "$@"\n')
            (folder / name).chmod(0o755)

    def write_job(self, suite=None, **keys):
        return super().write_job(suite, **{"image": self.image, **keys})

    def log_in(self):
        """Gives the user a login of their own for the registry."""
        self.reach_registry()
        self.cluster["init"] += f"\nexport APPTAINER_DOCKER_USERNAME={USERNAME} APPTAINER_DOCKER_PASSWORD={PASSWORD}"
        for node in self.nodes * (self.engine == "podman"):
            self.run(node, f"podman login --username {USERNAME} --password {PASSWORD} {self.registry.host}")
        return self

    def run(self, node, script):
        return self.hosts.run(node, f"{self.cluster['init']}\n{script}")

    def containers(self, node):
        return self.run(node, "podman ps --all --format '{{.Names}}'").split()

    def image_in_shared(self, name):
        """Makes the lab's Python image a SIF file or a folder, and returns its path on the nodes."""
        images.write_all(folder := self.hosts.shared / "images")
        env = {"PATH": f"{os.environ['PATH']}:{APPTAINER}", "APPTAINER_CONFIGDIR": folder, "APPTAINER_CACHEDIR": folder}
        build = [APPTAINER / "apptainer", "build", *["--sandbox"] * (not name.endswith(".sif"))]
        source, target = f"docker-archive:{images.archive(folder, images.PYTHON)}", self.hosts.shared / name
        subprocess.run([*build, target, source], env=env, check=True, capture_output=True)
        return f"/shared/{name}"

    def reach_registry(self):
        """Serves the registry's files on each node's loopback."""
        for node in self.nodes:
            enter = self.hosts.command(node)[:3]  # only its network
            command = [*enter, tool("docker-registry"), "serve", self.registry.settings]
            server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            self.servers.enter_context(server)
            self.servers.callback(server.kill)
        probe = f": </dev/tcp/127.0.0.1/{self.registry.port} && echo open"
        wait_for(lambda: all(self.hosts.run(each, probe, check=False) for each in self.nodes), "the registries")
        return self

    def assert_nothing_left(self):
        if self.engine == "podman":
            # Until then, a keeper may still call podman.
            wait_for(lambda: not [each for each in self.hosts.leftovers() if "/muster-" in each], "the pools to go")
            for node in self.nodes:
                assert self.containers(node) == []
                # podman keeps these for its user.
                self.run(node, "kill $(cat /run/podman/run/libpod/tmp/pause.pid); rm /dev/shm/libpod_rootless_lock_*")
        super().assert_nothing_left()
        assert list(self.repo.temp.glob("muster-*/logins-*")) == []
