"""A real dockerd and a real podman, in namespaces of their own inside the test run's sandbox, with which they end.

    repo.env |= engines.env("podman")     # `muster` and act, started from `repo`, now find that engine and no other
    engines.add_image("podman", "pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime", like=images.TORCH)

The state is in files, so all workers share them. They have the lab's images, no route out, no cgroup limits and no GPU.
"""

import fcntl
import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.lab import images
from tests.support.tools import TOOLS, tool
from tests.support.waiting import DEADLINE, wait_for

ENGINES = ("docker", "podman")
PROGRAMS = TOOLS / "engines"
# An ordinary user, who is in Docker's group and can run podman without root.
USER_ID = 4321
_PATH = f"/var/lib/bin:{PROGRAMS}/deb/usr/bin:{PROGRAMS}/deb/usr/sbin:{PROGRAMS}/env/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--mount", "--net", "--pid", "--uts", "--ipc")


class Engines:
    def __init__(self, folder):
        self.folder = folder

    def start(self):
        """Starts them, unless another process of this run has."""
        with self._once("started") as is_first:
            if is_first:
                self._boot()
        return self

    def _boot(self):
        images.write_all(self.folder / "images")
        env = {"PATH": _PATH, "PROGRAMS": str(PROGRAMS), "MOUNTS": ":".join(images.MOUNTS), "USER_ID": str(USER_ID)}
        env |= {"GOGC": "400", "GOMAXPROCS": "1"}
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc", "bash", "-c"]
        with open(self.folder / "boot.log", "wb") as log:
            script = Path(__file__).with_suffix(".sh").read_text()
            machine = subprocess.Popen(
                [*command, script], cwd=self.folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
        wait_for(lambda: (self.folder / "booted").exists() or machine.poll() is not None, "the engines' machine")
        assert machine.poll() is None, (self.folder / "boot.log").read_text()
        inner = subprocess.check_output(["pgrep", "-P", str(machine.pid)], text=True).strip()
        enter = f"nsenter --target {inner} {' '.join(_NAMESPACES)}"
        scripts = {
            "enter": f'exec {enter} --wdns="$PWD" "$@"',
            # The socket is named here too, since act's steps have a DOCKER_HOST that leads nowhere.
            "docker/docker": f'DOCKER_HOST=unix://{self.folder}/docker.sock exec {PROGRAMS}/deb/usr/bin/docker "$@"',
            "podman/podman": f'PATH={_PATH} exec {enter} podman "$@"',
        }
        for name, text in scripts.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(f"#!/bin/sh\n{text}\n")
            (self.folder / name).chmod(0o755)
        wait_for(
            lambda: not self.call("docker", "version", check=False).returncode, (self.folder / "dockerd.log").read_text
        )

    def restart_docker(self, signal):
        """Ends dockerd with this signal, and returns when the next one answers. It ends all workers' containers."""
        script = f"pid=$(cat /run/docker.pid); kill -{signal} $pid; while kill -0 $pid; do sleep 0.05; done"
        subprocess.run([self.folder / "enter", "sh", "-c", script], capture_output=True, timeout=DEADLINE)
        wait_for(lambda: not self.call("docker", "version", check=False).returncode, "the next dockerd")

    def env(self, engine):
        """The variables with which a command finds this engine. Its images are there from then on."""
        self._load_images(engine, as_user=False)
        return self._env(engine)

    def _env(self, engine):
        socket = self.folder / "docker.sock" if engine == "docker" else os.devnull
        return {"PATH": f"{self.folder / engine}:{os.environ['PATH']}", "DOCKER_HOST": f"unix://{socket}"}

    def as_user(self, engine):
        """The words before a command that the ordinary user is to run, beside the engines. Its podman is rootless."""
        self._load_images(engine, as_user=engine == "podman")
        return self._as_user()

    def _as_user(self):
        ids = [f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups"]
        env = ["HOME=/var/lib/runner", f"XDG_RUNTIME_DIR=/run/user/{USER_ID}", "DOCKER_HOST=unix:///run/docker.sock"]
        return [self.folder / "enter", "setpriv", *ids, "env", f"PATH={_PATH}", *env]

    def _load_images(self, engine, as_user):
        with self._once(f"{engine}-{as_user}-loaded") as is_first, open(self.folder / "images/all.tar") as archive:
            if is_first:
                self.call(engine, "load", stdin=archive, as_user=as_user)

    def add_image(self, engine, name, like):
        """Gives one of the lab's images a public image's name, such as the one in an example's job file."""
        self._load_images(engine, as_user=False)
        self.call(engine, "tag", like, name if "." in name.partition("/")[0] else f"docker.io/{name}")

    @contextmanager
    def reaching(self, registry):
        """Lets the engines pull from a tests.pipelines.registry.Registry, by serving its files on their loopback."""
        command = [self.folder / "enter", tool("docker-registry"), "serve", registry.settings]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
        probe = [self.folder / "enter", "bash", "-c", f": </dev/tcp/127.0.0.1/{registry.port}"]
        try:
            wait_for(lambda: not subprocess.run(probe, capture_output=True).returncode, "the engines' registry")
            yield
        finally:
            os.killpg(server.pid, 9)
            server.wait()

    def call(self, engine, *arguments, check=True, as_user=False, stdin=subprocess.DEVNULL):
        env = os.environ | self._env(engine)
        command = [*self._as_user(), engine] if as_user else [shutil.which(engine, path=env["PATH"])]
        done = subprocess.run(
            [*command, *arguments], env=env, cwd="/", stdin=stdin, capture_output=True, text=True, timeout=DEADLINE
        )
        assert not (check and done.returncode), f"{engine} {arguments}: {done.stderr}"
        return done

    def things(self, engine, label, **options):
        """The names of the containers, and then of the networks, that have this label, given as KEY=VALUE."""
        listings = (("ps", "--all", "--format={{.Names}}"), ("network", "ls", "--format={{.Name}}"))
        found = [self.call(engine, *each, f"--filter=label={label}", **options).stdout.split() for each in listings]
        return [name for names in found for name in sorted(names)]

    def inspect(self, engine, container):
        return json.loads(self.call(engine, "container", "inspect", container).stdout)[0]

    @contextmanager
    def _once(self, what):
        """Yields whether this is the first time in the run, while the other workers wait."""
        self.folder.mkdir(exist_ok=True)
        with open(self.folder / f"{what}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield not (self.folder / what).exists()
            (self.folder / what).touch()
