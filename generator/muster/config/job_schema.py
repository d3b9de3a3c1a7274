"""The keys of a job file, which are also the keys of a suite's `defaults`."""

from __future__ import annotations

from muster.config.expect_keys import EXPECT
from muster.config.keys import (
    STRING,
    VARIABLE,
    WORDS,
    Schema,
    duration,
    either,
    flag,
    integer,
    listing,
    mapping,
    number,
    record,
    text,
)
from muster.config.kubernetes_keys import POD_KEYS

MAX_NODES = 1000
COMMAND_KEYS = ("run", "pytest", "pytest-each", "runner")

_COUNT: Schema = {"type": "integer", "minimum": 1, "maximum": MAX_NODES}
_MODULE: Schema = {
    "type": "string",
    "pattern": r"^(?!([Tt]rue|[Ff]alse)$)[A-Za-z_]\w*(\.[A-Za-z_]\w*)*$",
    "patternErrorMessage": "name one module as `import` would, and list several as [torch, lightning]",
}
_ARGUMENTS = (STRING, {"type": "array", "items": STRING})

_CHECKOUT = {
    "git": flag("Also ship `.git`, with the history that the checkout has and without credentials or hooks."),
    "submodules": flag("Also ship the submodules."),
    "lfs": flag("Fetch Git LFS files, and ship them in place of their pointers."),
    "include": listing("Files, folders or globs to ship although git ignores them."),
    "repos": listing(
        "Other repositories, fetched on the runner with the runner's own git credentials.",
        record(
            "A repository.",
            {
                "url": text("What `git clone` would be given."),
                "path": text("Its folder in the nodes' checkout."),
                "ref": text("A branch, tag or commit.", default="HEAD"),
            },
            required=["url", "path"],
        ),
    ),
}

_COVERAGE = {
    "source": listing("Packages or folders to measure. Default: the project's coverage settings, else the checkout."),
    "branch": {
        "type": "boolean",
        "description": "Measure branches. Default: on if the project has no coverage settings at all. If it has any, "
        "off unless they set `branch`.",
    },
    "fail-under": number("Fail if the merged coverage is below this percentage.", maximum=100),
    "after-marker": text("The job measures itself: it prints this line, and then its `.coverage` file in base64."),
}

_CHECKS = {
    "code": "The project's modules that the ranks ran have the checkout's content.",
    "versions": "The Python that the ranks ran had the matrix's versions.",
    "devices": "Each node's driver shows the node type's GPUs.",
    "world": "One PyTorch, MPI or JAX group had all the ranks.",
}

JOB_KEYS: dict[str, Schema] = {
    "image": text(
        "The container image. It needs `sh` and Python 3.9 or later. "
        "`local`, `ssh` and `slurm` use it with `container`."
    ),
    "nodes": either(
        "How many nodes. A range makes the job elastic.",
        _COUNT,
        record(
            "A range.",
            {
                "min": {**_COUNT, "description": "The job starts with this many nodes, and goes on while it has them."},
                "max": {**_COUNT, "description": "The job takes in nodes up to this many."},
            },
            required=["min", "max"],
        ),
        default=1,
    ),
    "restarts": integer("How often an elastic job may restart its ranks.", maximum=1000, default=3),
    "processes": integer("Ranks on each node. Default: the node's GPUs, else 1.", minimum=1, maximum=1024),
    "launcher": {
        "enum": ["torchrun", "mpi", "plain", "none"],
        "default": "torchrun",
        "description": "`mpi` uses Open MPI's or MPICH's mpirun. `plain` sets torchrun's variables without PyTorch. "
        "`none` runs once per node and sets no rank variables, for code that starts its own workers. "
        "With `serve`, the default is `none`.",
    },
    "mpirun": text("The program for `launcher: mpi`, by name or path. Default: `mpirun`, else `mpiexec`."),
    "mpi-args": either("More options for mpirun. muster gives the hosts and the number of ranks.", *_ARGUMENTS),
    "python": text("The Python version of an environment that uv makes on each node."),
    "packages": listing("Requirements to install on each node."),
    "index-url": text("The package index for `packages`."),
    "pre": flag("Allow pre-releases among `packages`."),
    "setup": text("A shell script, run once on each node before the ranks. What it exports reaches them."),
    "run": text("A shell script, run once per rank."),
    "pytest": either("Arguments for pytest, which runs on every rank in step.", *_ARGUMENTS),
    "pytest-each": either(
        "A list of tests, or a file with one test per line. Each entry gets a fresh launch.",
        WORDS,
        {"type": "array", "items": WORDS, "minItems": 1},
    ),
    "pytest-args": either("More arguments for each launch of `pytest` or `pytest-each`.", *_ARGUMENTS),
    "preload": listing(
        "Modules, such as `torch`, that are imported once. Each fresh launch of pytest is then forked from there.",
        _MODULE,
    ),
    "durations": text(
        "A file of test durations in pytest-split's format, by which the suite's `shards` are balanced. "
        "`muster record` writes it."
    ),
    "runner": text("A shell script, run once on the runner with access to the cluster and the pool."),
    "working-directory": text(
        "The folder of the checkout in which the command starts. Other keys' scripts and paths stay at the root."
    ),
    "serve": text(
        "A shell script that runs on every node for as long as the job lasts. The command then runs on node 0 alone."
    ),
    "ready": text("A shell script that is repeated on node 0 until it succeeds, after `serve` and before the command."),
    "allow-no-tests": flag("Pass when pytest, or the job's JUnit files, have no test or only skipped ones."),
    "junit": listing(
        "The JUnit files that the command writes, as files or globs. They become the cell's tests. "
        "Default: `$MUSTER_OUTPUT/junit.xml`, if it is there; `[]` reads none."
    ),
    "checks": record(
        "Makes a gap in a check red, or turns the check off. By default a gap is shown beside a green verdict.",
        {name: {"enum": ["required", "off"], "description": claim} for name, claim in _CHECKS.items()},
    ),
    "env": mapping("Environment variables.", propertyNames=VARIABLE),
    "secrets": either(
        "Names of secrets, or `{VARIABLE: SECRET_NAME}`. Their values come from the caller's environment.",
        {"type": "array", "items": VARIABLE},
        {"type": "object", "additionalProperties": VARIABLE, "propertyNames": VARIABLE},
    ),
    "checkout": either(
        "What the nodes get beside the tracked files and the untracked ones that git does not ignore. Another "
        "system's job file gets no checkout unless this is set.",
        {"type": "boolean"},
        record("Additions.", _CHECKOUT),
    ),
    "coverage": either(
        "How coverage is measured, or `false`. It is off for another system's job file unless this is set.",
        {"type": "boolean"},
        record("Settings.", _COVERAGE),
    ),
    "outputs": listing("Files or globs to bring back from each node's checkout."),
    "expect": EXPECT,
    **POD_KEYS,
    "pod": {"type": "object", "description": "Merged over the pod template on Kubernetes."},
    "timeout": duration("How long the job may run.", default="30m"),
    "start-timeout": duration("How long to wait for the nodes, and then for the job to start on them.", default="15m"),
    "silence-timeout": duration("End the job when no rank has printed anything for this long."),
    "test-timeout": duration("How long one pytest test may run."),
    "grace": duration("How long the other ranks may go on after one has failed.", default="15s"),
    "infra-retries": integer("More tries after a failure of the infrastructure.", maximum=20, default=1),
    "test-retries": integer("More tries after a failed test. A later pass counts as flaky.", maximum=20, default=0),
    "retry": {
        "enum": ["job", "failed-tests"],
        "default": "job",
        "description": "What `test-retries` repeats: the whole job, or only those of pytest's tests that did not pass.",
    },
    "keep": duration("Hold a failed job's nodes for this long."),
}

# A suite's `defaults` may also have these, for other systems' job files.
FOREIGN_KEYS: dict[str, Schema] = {
    "replace": mapping("Text in another system's job file, such as `{SHA}`, and what replaces it before it is parsed."),
    "set": {
        "type": "object",
        "description": "Fields of another system's job file, by path, and their new values. `null` removes a field.",
    },
    "with": listing(
        "Files of Kubernetes manifests, such as an etcd, that start before the job and end with it.", STRING
    ),
    "args": listing("Arguments for a Python or shell script that is given as `job`.", STRING),
    "operator": {
        "type": "boolean",
        "description": "Whether a PyTorchJob or an MPIJob goes to its operator, or runs without it. "
        "By default it goes to the operator where the cluster serves the kind.",
    },
    "unique-names": flag(
        "`false` keeps the names in Kubernetes manifests, for code that has them built in. "
        "Two runs can then not share a namespace.",
        default=True,
    ),
}

JOB = record("A job that muster runs on one or more nodes.", JOB_KEYS)
DEFAULTS = record("Job keys for all of the suite's jobs. A job file's own keys win.", JOB_KEYS | FOREIGN_KEYS)
