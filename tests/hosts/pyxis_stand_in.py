"""Stands in for pyxis, in front of the real srun, and for `enroot import`. apptainer makes the containers.

Usage: APPTAINERS_FOLDER BINDS srun|enroot|task ARGUMENT...  Its "squashfs files" are folders. Its rules come from
github.com/NVIDIA/pyxis at 1075199 and github.com/NVIDIA/enroot, and each names its file there.
"""

import os
import re
import sys
from pathlib import Path

folder, binds, program, *arguments = sys.argv[1:]
APPTAINER = f"{folder}/apptainer"
# README.md, "Usage".
WITH_VALUE = ("image", "mounts", "workdir", "name", "save", "env", "unshare")
FLAGS = ("mount-home", "remap-root", "entrypoint")
OPTIONS = re.compile(
    f"--container-({'|'.join(WITH_VALUE)})=.+|--(no-)?container-({'|'.join(FLAGS)})|--container-(writable|readonly)"
)


def srun():
    if arguments == ["--help"]:
        sys.exit(print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
    end = next(index for index, word in enumerate(arguments) if not word.startswith("-"))
    own = [word for word in arguments[:end] if OPTIONS.fullmatch(word)]
    # The real srun refuses any option that pyxis does not have.
    others = [word for word in arguments[:end] if word not in own]
    task = [sys.executable, "-I", __file__, folder, binds, "task", *own] if own else []
    os.execv("/usr/bin/srun", ["srun", *others, *task, *arguments[end:]])


def task():
    end = next(index for index, word in enumerate(arguments) if not word.startswith("-"))
    options = dict(word.partition("=")[::2] for word in arguments[:end])
    # pyxis_slurmstepd.c, slurm_spank_user_init: a named container is left behind, and a path begins with . or /.
    assert "--container-name" not in options and options["--container-image"].startswith("/")
    mounts = options["--container-mounts"].split(",")
    for source in (each.partition(":")[0] for each in mounts):
        if not os.path.exists(source):  # pyxis_slurmstepd.c
            sys.exit(f"pyxis: --container-mounts: source path does not exist: {source}")
    # README.md, --container-mount-home: a site may have made it the default.
    hidden = "home,cwd,tmp" if "--no-container-mount-home" in options else "cwd,tmp"
    # README.md, --container-env: all of the task's variables go in. pyxis_slurmstepd.c, pytorch_remap_list, adds these.
    env = {**os.environ, "RANK": "0", "LOCAL_RANK": "0", "APPTAINER_CONFIGDIR": "/run/lock/apptainer"}
    # apptainer would drop this one, by which enroot's conf/hooks/98-nvidia.sh decides on the driver.
    env["APPTAINERENV_NVIDIA_VISIBLE_DEVICES"] = env.get("NVIDIA_VISIBLE_DEVICES", "")
    how = [f"--no-mount={hidden}", f"--pwd={options['--container-workdir']}", f"--bind={binds},{','.join(mounts)}"]
    os.execve(APPTAINER, [APPTAINER, "exec", *how, options["--container-image"], *arguments[end:]], env)


def enroot():
    verb, option, target, _, uri = arguments
    # doc/cmd/import.md, and docker::_parse_uri in src/docker.sh, whose tag may be a digest.
    found = re.fullmatch(r"docker://([^#/@]+)#([a-z0-9/._-]+)(?::([\w.:-]+))?", uri)
    if (verb, option) != ("import", "--output") or not found:
        sys.exit(f"[ERROR] Invalid image reference: {uri}")
    registry, name, tag = found.groups("latest")
    env = {**os.environ, "PATH": f"/usr/bin:{folder}", "APPTAINER_CONFIGDIR": "/run/lock/apptainer"}
    env |= {"APPTAINER_CACHEDIR": env["ENROOT_CACHE_PATH"]}
    # docker::_authenticate: the machine is the registry without its port.
    logins = Path(env.get("ENROOT_CONFIG_PATH", "/nonexistent"), ".credentials")
    for line in logins.read_text().splitlines() if logins.exists() else ():
        if login := re.fullmatch(rf"machine {re.escape(registry.partition(':')[0])} login (\S+) password (\S+)", line):
            env |= {"APPTAINER_DOCKER_USERNAME": login[1], "APPTAINER_DOCKER_PASSWORD": login[2]}
    source = f"docker://{registry}/{name}{'@' if ':' in tag else ':'}{tag}"
    os.execve(APPTAINER, [APPTAINER, "build", "--sandbox", target, source], env)


{"srun": srun, "task": task, "enroot": enroot}[program]()
