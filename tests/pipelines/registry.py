"""A real registry on loopback that asks for a password, and a real buildah that keeps its files in one folder."""

import base64
import json
import os
import socket
import subprocess
import urllib.request

from tests.support.lab import images
from tests.support.tools import TOOLS, tool
from tests.support.waiting import wait_for

USERNAME, PASSWORD = "ci", "registry-password"
SECRETS = {"REGISTRY_USER": USERNAME, "REGISTRY_PASSWORD": PASSWORD}
CREDENTIALS = {"username": "REGISTRY_USER", "password": "REGISTRY_PASSWORD"}
# The lab's Python image goes by this name. Only its pods have Python, so a RUN step must use /busybox.
BASE = "docker.io/library/python:3.12-slim"
_PASSWORD_HASH = "$2b$04$C28eRszs6Bsmz.nqTKaze.IV/wvzq4RJ8dYmDby4bSmz9JS32/t3O"
_MANIFESTS = "application/vnd.docker.distribution.manifest.v2+json, application/vnd.oci.image.manifest.v1+json"

_BUILDAH = """\
#!/bin/sh
export HOME={folder}/home TMPDIR={folder} STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
export CONTAINERS_CONF={folder}/containers.conf
unset XDG_CONFIG_HOME XDG_RUNTIME_DIR
store=${{BUILDAH_STORE:-{folder}/store}}
mkdir -p "$store/lib" "$store/run" "$store/tmp"
exec unshare --mount sh -ec 'mount --bind "$0/lib" /var/lib; mount --bind "$0/run" /run; mount --bind "$0/tmp" /var/tmp
  exec {buildah} "$@"' "$store" "$@"
"""


class Registry:
    """`env` lets muster build and log in. BUILDAH_STORE names another folder for buildah's own layers."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.host = f"127.0.0.1:{self.port}"
        self.buildah, self.settings = folder / "bin/buildah", folder / "registry.yml"
        self.path = f"{self.buildah.parent}:{os.environ['PATH']}"
        self.env = {"PATH": self.path, "MUSTER_BUILDER": "buildah", **SECRETS}
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}},
        }
        files = {
            "registry.yml": json.dumps(settings),
            "htpasswd": f"{USERNAME}:{_PASSWORD_HASH}\n",
            "bin/buildah": _BUILDAH.format(folder=folder, buildah=tool("buildah")),
            "containers.conf": '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n'
            f'[engine]\nhelper_binaries_dir = ["{TOOLS}/images/deb/usr/lib/podman"]\n',
            "home/.config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
            "home/.config/containers/registries.conf": f'[[registry]]\nlocation = "{self.host}"\ninsecure = true\n'
            f'[[registry]]\nprefix = "docker.io"\nlocation = "{self.host}"\ninsecure = true\n',
        }
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        self.buildah.chmod(0o755)
        with open(folder / "registry.log", "wb") as log:
            command = [tool("docker-registry"), "serve", self.settings]
            self._server = subprocess.Popen(command, stdout=log, stderr=log)
        wait_for(self._listens, "the registry")
        self._push_base(folder / "lab-images")

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _push_base(self, folder):
        images.write_all(folder)
        pull = [self.buildah, "pull", "--quiet", f"docker-archive:{images.archive(folder, images.PYTHON)}"]
        image = subprocess.run(pull, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        target = BASE.replace("docker.io", self.host)
        subprocess.run([self.buildah, "push", "--quiet", f"--creds={USERNAME}:{PASSWORD}", image, target], check=True)

    def digest(self, repository, tag):
        login = base64.b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
        headers = {"Authorization": f"Basic {login}", "Accept": _MANIFESTS}
        request = urllib.request.Request(f"http://{self.host}/v2/{repository}/manifests/{tag}", headers=headers)
        with urllib.request.urlopen(request) as reply:
            return reply.headers["Docker-Content-Digest"]

    def close(self):
        self._server.kill()
        self._server.wait()
