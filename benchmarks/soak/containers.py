"""The soak on this machine's containers. Each worker has engines of its own, which a run may restart."""

import re
import subprocess

from benchmarks.soak.machines import COMMON_FAULTS, MachinesTrial
from benchmarks.soak.trial import LOST, PASSED
from tests.containers.conftest import Box, write_config
from tests.support.engines import Engines
from tests.support.lab import images
from tests.support.waiting import wait_for

_FAULTS = (*COMMON_FAULTS, "container-killed", "container-cut", "starter-killed")
_BYSTANDER = "muster-bystander"


class ContainersTrial(MachinesTrial):
    @classmethod
    def start_labs(cls, folder, workers):
        return [Engines(folder / f"engines-{number}").start() for number in range(workers)]

    def prepare(self, lab):
        self.engines, self.boxes = lab, []
        self.gate = self.write_config(self.repo, "tester")
        # It has the tags of another repository, and they have expired.
        labels = [f"--label=muster-{each}" for each in ("v=1", "repo=another", "job=its-job", "expires=1")]
        self.call("run", "--detach", f"--name={_BYSTANDER}", "--network=none", *labels, images.PYTHON, "sleep", "3600")

    def call(self, *arguments, check=True):
        return self.engines.call(self.platform, *arguments, check=check)

    def write_config(self, repo, user):
        """Has every run be root's."""
        self.boxes.append(Box(repo, self.engines, self.platform))
        (gate := repo.root.parent / "gate").mkdir()
        write_config(repo, self.job_keys("/gate") | {"mounts": {"/gate": {"host-path": str(gate)}}}, self.platform)
        return gate

    def has_begun(self, level):
        return list(self.repo.temp.glob(f"muster-*/local/*/{('tags.json', 'container-0.log')[level]}"))

    def check_nothing_left(self):
        state = self.engines.inspect(self.platform, _BYSTANDER)["State"]
        assert state["Running"] or self.fault == "engine-restarted", "the bystander was stopped"
        for box in self.boxes:
            left = [*box.things(), *box.repo.temp.glob("muster-*/local/*")]
            assert not left, f"these are left: {left}"

    def _victim(self):
        """Returns the container of this run's `rank` once it runs, or None if the job is over."""

        def running():
            names = self.call("ps", "--format={{.Names}}", f"--filter=label=muster-repo={self.boxes[0].id}").stdout
            return next((name for name in names.split() if name.endswith(f"-{self.rank}")), None)

        found = wait_for(lambda: running() or self.is_over(), "the container")
        return None if found is True else found

    def fault_container_killed(self):
        if container := self._victim():
            self.call(*self.random.choice([["kill"], ["stop"], ["rm", "--force"]]), container, check=False)
        return LOST

    def fault_container_cut(self):
        if container := self._victim():
            self.call("network", "disconnect", container.rpartition("-")[0], container, check=False)
        return "infrastructure", "network"

    def fault_starter_killed(self):
        """Kills the process that has started the containers, once they run. They do not depend on it."""
        wait_for(lambda: len(re.findall("is on", self.run.output)) >= 2 or self.is_over(), "both ranks")
        for folder in self.repo.temp.glob("muster-*/local/*"):
            for pid in subprocess.run(["pgrep", "-f", f"starter {folder.name}$"], capture_output=True).stdout.split():
                subprocess.run(["kill", "-KILL", pid], capture_output=True)
        return PASSED

    def close(self):
        super().close()
        if names := self.call("ps", "--all", "--quiet").stdout.split():
            self.call("kill", *names, check=False)
            self.call("rm", "--force", *names)


class DockerTrial(ContainersTrial):
    platform = "docker"
    faults = (*_FAULTS, "engine-restarted")

    def fault_engine_restarted(self):
        """Stops dockerd, in order or not. It starts again by itself, without the containers."""
        self.engines.restart_docker(self.random.choice(["TERM", "KILL"]))
        return LOST


class PodmanTrial(ContainersTrial):
    """There is no engine to restart, since podman has no server."""

    platform = "podman"
    faults = _FAULTS
