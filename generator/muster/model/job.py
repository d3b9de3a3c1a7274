"""What a cell runs (its workload) and under which rules (its settings). Durations are seconds."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from muster.agent.spec import Role, Spec
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text
from muster.core.paths import normalise
from muster.model.config import LOCAL_NODE_TYPE, NodeType

LauncherName = Literal["torchrun", "mpi", "plain", "none", "batch"]


@dataclass(frozen=True)
class Nodes:
    """How many nodes a job needs. An `elastic` one goes on with any number in the range.

    For any other, the platform chooses a number in the range. `request` is what a job's own file asks of a scheduler
    for these nodes, with the node type's keys worked in. Only jobs with the same one can share a pool.
    """

    min: int = 1
    max: int = 1
    elastic: bool = False
    request: tuple[str, ...] = ()
    # For a refusal of `request`: the name of each option from the file, and a sentence that says where it stands.
    origins: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)


class Workload:
    """What a cell runs. Shared code asks these questions, and only a platform looks at which kind it is.

    The defaults fit another system's job, which that system starts and whose file names its images.
    """

    on_runner: ClassVar[bool] = False

    def agent_roles(self) -> tuple[Role, ...]:
        """Returns the commands that muster's agent starts."""
        return ()

    def complete_spec(self, spec: Spec, nodes: Nodes, gpus: int) -> Spec:
        """Returns `spec`, which describes one node with nothing to run, with this workload's commands and size."""
        return replace(spec, roles=list(self.agent_roles()))

    def side_scripts(self) -> tuple[str, ...]:
        """Returns the scripts that run beside those commands, at the root of the checkout."""
        return ()

    def pytest_entries(self) -> tuple[str, ...]:
        """Returns the entries of `pytest-each`, in the order of their launches."""
        return ()

    def main_image(self) -> str | None:
        """Returns the image that the job's `image` key names."""
        return None

    def lacks_image(self) -> bool:
        """Returns whether it could not run in containers, for want of an `image`."""
        return False

    def can_be_rehearsed(self) -> bool:
        """Returns whether `--local` can run a job of this kind."""
        return True

    def without_image(self) -> Workload:
        """Returns it as it runs where there are no containers."""
        return self


@dataclass(frozen=True)
class AgentJob(Workload):
    """A job that muster's agent runs on every node. The roles' nodes add up to the job's most nodes."""

    roles: tuple[Role, ...]
    image: str | None = None
    launcher: LauncherName = "torchrun"
    # Per node. None: the node's GPUs, else 1.
    processes: int | None = None
    restarts: int = 0
    mpirun: str | None = None
    mpi_args: tuple[str, ...] = ()
    # Scripts. With a service on every node, only node 0 runs its role.
    serve: str | None = None
    ready: str | None = None
    entries: tuple[str, ...] = ()

    def agent_roles(self) -> tuple[Role, ...]:
        return self.roles

    def complete_spec(self, spec: Spec, nodes: Nodes, gpus: int) -> Spec:
        return replace(
            spec,
            roles=list(self.roles),
            min_nodes=nodes.min,
            max_nodes=nodes.max,
            elastic=nodes.elastic,
            restarts=self.restarts,
            processes=self.processes or gpus or 1,
            launcher=self.launcher,
            mpirun=self.mpirun,
            mpi_args=list(self.mpi_args),
            serve=self.serve,
            ready=self.ready,
        )

    def side_scripts(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.serve, self.ready)))

    def pytest_entries(self) -> tuple[str, ...]:
        return self.entries

    def main_image(self) -> str | None:
        return self.image

    def lacks_image(self) -> bool:
        return not self.image

    def without_image(self) -> AgentJob:
        return replace(self, image=None)


@dataclass(frozen=True)
class RunnerScript(Workload):
    """A script that runs once, on the runner, with access to the cluster and the pool."""

    on_runner: ClassVar[bool] = True
    command: str

    def agent_roles(self) -> tuple[Role, ...]:
        return (Role(1, script=self.command),)


@dataclass(frozen=True)
class Repository:
    """Another repository, placed at `path` in the nodes' checkout."""

    url: str
    path: str
    ref: str | None = None


@dataclass(frozen=True)
class Checkout:
    """What the nodes get beside the repository's files."""

    git: bool = False
    submodules: bool = False
    lfs: bool = False
    include: tuple[str, ...] = ()
    repos: tuple[Repository, ...] = ()


@dataclass(frozen=True)
class Coverage:
    """How a job's coverage is measured, and what it must reach."""

    source: tuple[str, ...] = ()
    # None: as the project's coverage settings say, and on where it has none.
    branch: bool | None = None
    fail_under: float | None = None
    after_marker: str | None = None


@dataclass(frozen=True)
class Settings:
    """The job keys that apply to a workload of any kind."""

    # None: no checkout is shipped. Only another system's job file can be without one.
    checkout: Checkout | None = Checkout()
    coverage: Coverage | None = Coverage()
    env: Mapping[str, str] = field(default_factory=dict)
    # {variable in the job: name of the secret, which is also the variable in the caller's environment}
    secrets: Mapping[str, str] = field(default_factory=dict)
    setup: str | None = None
    working_directory: str = "."
    python: str | None = None
    packages: tuple[str, ...] = ()
    index_url: str | None = None
    pre: bool = False
    outputs: tuple[str, ...] = ()
    expect: Mapping[str, Any] = field(default_factory=dict)
    allow_no_tests: bool = False
    preload: tuple[str, ...] = ()
    durations: str | None = None
    # None: the usual file, if the job writes it.
    junit: tuple[str, ...] | None = None
    # {check: "required" or "off"}
    checks: Mapping[str, str] = field(default_factory=dict)
    # None: no shared folder.
    shared: Mapping[str, str] | None = None
    # The keys that only some platforms read, spelt as in the file.
    options: Mapping[str, Any] = field(default_factory=dict)
    start_timeout: float = 900
    timeout: float = 1800
    silence_timeout: float | None = None
    test_timeout: float | None = None
    grace: float = 15
    infra_retries: int = 1
    test_retries: int = 0
    retry: Literal["job", "failed-tests"] = "job"
    keep: float = 0


@dataclass(frozen=True)
class Job:
    """A workload with its nodes and settings. `file` is None for a job that a suite's `defaults` describe in full."""

    file: str | None
    workload: Workload
    nodes: Nodes = Nodes()
    settings: Settings = field(default_factory=Settings)
    # Told to the user at launch.
    notes: tuple[str, ...] = ()
    # Files and folders that it is made from, beside `file` and those that its commands name. For a suite's `paths`.
    code: tuple[str, ...] = ()
    # What runs in its place on a cluster that lacks the operator for it.
    fallback: Job | None = None


@dataclass(frozen=True)
class ForeignFile:
    """Another system's job file, with all that is needed to read it.

    `defaults` are the suite's job keys, validated, spelt as in the file and with their placeholders replaced.
    `settings` and `nodes` are what they come to; `nodes` is None where they do not say. `expand` replaces muster's
    placeholders in all the strings of a parsed value. `provider` is that of the cluster on which the job will run,
    `node_type` is that of its nodes, and `in_image` says whether it runs in containers there.
    """

    root: Path
    file: str
    text: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    nodes: Nodes | None = None
    expand: Callable[[Any], Any] = lambda value: value
    kinds: tuple[Mapping[str, Any], ...] = ()
    provider: str = "kubernetes"
    in_image: bool = True
    # Gives {name: value} of the inputs that have gone into the job so far, and that could be read as code.
    risky_inputs: Callable[[], Mapping[str, str]] = dict
    node_type: NodeType = LOCAL_NODE_TYPE

    def refusal(self, message: str, key: str = "") -> BadInput:
        """Returns the error for a mistake in this file."""
        return BadInput(Problem(message, Place(self.file, key=key)))

    def beside(self, path: str, key: str) -> str:
        """Turns a path that starts at the job's file into one that starts at the repository's root."""
        return normalise(posixpath.join(posixpath.dirname(self.file), path), Place(self.file, key=key))

    def read(self, file: str) -> str:
        return read_text(self.root, file)
