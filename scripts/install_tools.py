#!/usr/bin/env python3
"""Installs the programs that the tests drive into one cache folder (MUSTER_TEST_TOOLS), and nothing outside it.

usage: install_tools.py [GROUP...]

A group that is up to date costs nothing. One that cannot be installed here is named, and its tests are skipped.
"""

import fcntl
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.tools import OTHER_PYTHONS, TOOLS


@dataclass(frozen=True)
class Group:
    """`programs` are paths inside the group's folder, which get a link in TOOLS/bin."""

    conda: tuple[str, ...] = ()
    debian: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()


def in_bin(*names):
    return tuple(f"env/bin/{name}" for name in names)


GROUPS = {
    "kubernetes": Group(
        conda=(
            *("kubernetes-server=1.34", "kubernetes-node=1.34", "kubernetes-client=1.34"),
            *("etcd", "coredns", "cni-plugins", "crun", "jq"),
        ),
        debian=("containerd", "busybox-static"),
        programs=in_bin("kubectl"),
    ),
    "workflows": Group(
        conda=("act=0.2.87", "actionlint=1.7.12", "shellcheck=0.11"), programs=in_bin("act", "actionlint", "shellcheck")
    ),
    "images": Group(
        conda=("buildah=1.43",),
        debian=("docker-registry", "netavark"),
        programs=(*in_bin("buildah"), "deb/usr/bin/docker-registry"),
    ),
    **{f"python{each}": Group(conda=(f"python={each}",), programs=in_bin(f"python{each}")) for each in OTHER_PYTHONS},
}


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def install(name):
    group, folder = GROUPS[name], TOOLS / name
    folder.mkdir(parents=True, exist_ok=True)
    stamp, wanted = folder / "installed", json.dumps(vars(group))
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"installing {name}", flush=True)
        shutil.rmtree(folder)
        (folder / "deb").mkdir(parents=True)
        run("micromamba", "create", "-y", "-q", "-p", folder / "env", "-c", "conda-forge", *group.conda)
        if group.debian:
            run("apt-get", "download", "-qq", *group.debian, cwd=folder)
            for package in folder.glob("*.deb"):
                run("dpkg", "-x", package, folder / "deb")
                package.unlink()
        (TOOLS / "bin").mkdir(exist_ok=True)
        for program in group.programs:
            link = TOOLS / "bin" / Path(program).name
            link.unlink(missing_ok=True)
            link.symlink_to(folder / program)
        stamp.write_text(wanted)


if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(install, sys.argv[1:] or GROUPS))
