"""The keys of muster.yml. Validation, editor completion and the reference page all come from these."""

from __future__ import annotations

from functools import cache

from muster.config.job_schema import DEFAULTS
from muster.config.keys import (
    STRING,
    VARIABLE,
    WORDS,
    Schema,
    either,
    flag,
    integer,
    listing,
    mapping,
    number,
    record,
    text,
)
from muster.config.kubernetes_keys import KINDS, NVIDIA_GPU, POD_KEYS
from muster.config.runner_keys import runs_on_key
from muster.model import registry

# Defaults of the `argo` section.
DEFAULT_SECRET = "muster"
DEFAULT_SIZE = "10Gi"

# The parts of an image's name.
_HOST = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9-]+(?=:))(:[0-9]+)?"
_PATH_PART = r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*"

_IMAGE_NAME: Schema = {
    "type": "string",
    "maxLength": 60,
    "pattern": r"^[a-z0-9]+([_-][a-z0-9]+)*$",
    "patternErrorMessage": "an image's name has lower-case letters and digits, with single - or _ between them",
}
_REPLACED_IMAGE: Schema = {
    **WORDS,
    "pattern": f"^({_HOST}/)?{_PATH_PART}(/{_PATH_PART})*$",
    "patternErrorMessage": "give an image's name without its tag or digest, as in ghcr.io/my-org/trainer",
}

BUILD = record(
    "An image.",
    {
        "dockerfile": text("The Dockerfile. Default: `Dockerfile` in the context."),
        "context": text("The folder that the build sees.", default="."),
        "args": mapping("Build arguments. With a matrix value in them, the image is built once for each value."),
        "target": text("The stage to build."),
        "platform": text("The nodes' platform, as in `linux/amd64`. Default: the builder's."),
        "secrets": mapping("`{ID: SECRET_NAME}`, for `RUN --mount=type=secret,id=ID`.", VARIABLE),
        "cache": flag("Keep the layers in the registry for the next build.", default=True),
        "replaces": listing("Public images that this one stands in for, whatever their tag.", _REPLACED_IMAGE),
    },
)

REGISTRY_KEYS: dict[str, Schema] = {
    "registry": text(
        "Where images are pushed: a host, and perhaps a path.",
        pattern=f"^{_HOST}(/{_PATH_PART})*/?$",
        patternErrorMessage="give a host and perhaps a path, in lower case and without https://, as in ghcr.io/my-org",
    ),
    "credentials": record(
        "Log in with these secrets. ECR, ACR, Artifact Registry and GHCR need none.",
        {
            "username": {**VARIABLE, "description": "The name of the secret that holds the user name."},
            "password": {**VARIABLE, "description": "The name of the secret that holds the password or token."},
        },
        required=["username", "password"],
    ),
    "pull-secret": flag("Give the job's pods the registry's login, in a Secret that ends with the lane.", default=True),
}

IMAGES = record(
    "Images that are built from the commit under test, before any node is requested.",
    REGISTRY_KEYS | {"build": mapping("Images by name.", BUILD, propertyNames=_IMAGE_NAME, minProperties=1)},
    required=["registry", "build"],
)

ARGO = record(
    "For `muster generate --format argo`.",
    {
        "repository": text("The address that the workflow clones."),
        "image": text("The steps' image. It needs `sh`, git and muster, and buildah if there are `images`."),
        "service-account": text("The steps' service account."),
        "secret": text(
            "The Secret that holds each of the suite's secrets under its name, and GIT_TOKEN for a private repository.",
            default=DEFAULT_SECRET,
        ),
        "privileged-builds": flag("Build images in privileged containers, which buildah needs on many clusters."),
        "workspace": record(
            "The ReadWriteMany claim that the steps share.",
            {
                "size": text("The claim's size.", default=DEFAULT_SIZE),
                "storage-class": text("The claim's class. Default: the cluster's default class."),
            },
        ),
        "mounts": {
            **POD_KEYS["mounts"],
            "description": "More volumes for the steps, by the path at which they appear.",
        },
    },
    required=["repository", "image"],
)

# Letters of any script are welcome, and editors' regular expressions have no \w for them.
_NEVER_IN_NAMES = r"\x00-\x1f\x21-\x2c\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\xa0"
NAME: Schema = {
    "type": "string",
    "maxLength": 60,
    "pattern": f"^[^{_NEVER_IN_NAMES} ._-][^{_NEVER_IN_NAMES}]*$",
    "patternErrorMessage": "a name starts with a letter or a digit, and may also have spaces, dots, - and _",
}
_ONE_LINE = {"pattern": r"^[^\x00-\x1f]*$", "patternErrorMessage": "it must be one line"}
IDENTIFIER: Schema = {
    "type": "string",
    "pattern": r"^[A-Za-z_][A-Za-z0-9_-]*$",
    "patternErrorMessage": "use letters, digits, - and _, and start with a letter",
}

_BRANCH_FILTERS = {
    "branches": listing("Only these branches."),
    "branches-ignore": listing("All branches but these."),
}
_PATH_FILTERS = {
    "paths": listing("Only when one of these files changed. A required check then stays pending otherwise."),
    "paths-ignore": listing("Not when only these files changed."),
}
_TAG_FILTERS = {"tags": listing("Only these tags."), "tags-ignore": listing("All tags but these.")}
_FORKS: Schema = {
    "enum": ["never", "run", "reviewed"],
    "default": "never",
    "description": "How a fork's pull request is tested. `run`: like any other, in a suite on `local` with no secret. "
    "`reviewed`: when a maintainer pushes its commit to a branch under `muster-reviewed/`.",
}
_TRIGGERS = {
    "push": record("Run on a push, with GitHub's filters.", _BRANCH_FILTERS | _TAG_FILTERS | _PATH_FILTERS),
    "pull_request": record(
        "Run on a pull request, with GitHub's filters.",
        {"label": text("Only while the pull request has this label.", **_ONE_LINE), "forks": _FORKS} | _BRANCH_FILTERS,
    ),
    "merge_group": record("Run in the merge queue.", {}),
    "schedule": listing(
        "`hourly`, `nightly`, `weekly` or cron lines, in UTC.",
        {"anyOf": [WORDS, record("As GitHub writes it.", {"cron": text("A cron line.")}, required=["cron"])]},
        minItems=1,
    ),
    "workflow_call": record("Let other workflows call this one.", {}),
    "workflow_dispatch": record("Run by hand. This is always on.", {}),
}

_EVENTS = [name for name in _TRIGGERS if name != "schedule"]
_EVENT: Schema = {"enum": _EVENTS, "errorMessage": f"list {', '.join(_EVENTS)}, or write `on: {{schedule: nightly}}`"}

_COMBINATIONS: Schema = {"type": "object", "minProperties": 1, "propertyNames": IDENTIFIER}
_AXIS: Schema = {"type": "array", "minItems": 1, "items": {"type": ["string", "object"]}}
_MATRIX: Schema = {
    "type": "object",
    "description": "Any axes, each a list of texts or objects. Each combination is a cell.",
    "properties": {
        "job": listing("Job files, or globs for them. Without it, `defaults` describe the job.", minItems=1),
        "node-type": listing("Names from `node-types`.", minItems=1, default="local"),
        "include": listing("Additions to cells, or further cells, by GitHub's rules.", _COMBINATIONS),
        "exclude": listing("Combinations to leave out, by GitHub's rules.", _COMBINATIONS),
    },
    "additionalProperties": _AXIS,
    "propertyNames": IDENTIFIER,
}

_INPUT = {
    "default": {**STRING, "description": "The value when none is given. Default: the first option, else empty."},
    "description": text("Shown in the dispatch form."),
    "options": listing("The only values allowed."),
}
_CODECOV = {
    "flags": listing("Codecov flags for the upload."),
    "token-secret": {**VARIABLE, "description": "The secret that holds the token.", "default": "CODECOV_TOKEN"},
}
_STEP_KINDS = ("run", "uses", "wait", "wait-all", "cancel", "parallel")
_STEP_KEYS = "name id if with env shell working-directory timeout-minutes continue-on-error background"
# GitHub judges the values. A wrong key would keep the whole workflow, cleanup included, from starting.
_STEP: Schema = {
    "type": "object",
    "propertyNames": {"enum": [*_STEP_KINDS, *_STEP_KEYS.split()]},
    "anyOf": [{"required": [kind]} for kind in _STEP_KINDS],
}

SUITE = record(
    "A matrix of jobs, with one workflow and one check.",
    {
        "on": either(
            "When the workflow runs: events, or events with their filters. It can always be run by hand.",
            {"type": "array", "items": _EVENT},
            record("Events.", _TRIGGERS),
        ),
        "matrix": _MATRIX,
        "defaults": DEFAULTS,
        "inputs": mapping(
            "Values for `${{ muster.inputs.NAME }}`, from the dispatch form, a calling workflow or `--input`.",
            record("An input.", _INPUT),
            propertyNames=IDENTIFIER,
        ),
        "shards": integer(
            "Split each `pytest` or `pytest-each` cell into this many, which run side by side.",
            minimum=1,
            maximum=256,
            default=1,
        ),
        "max-parallel": integer("The most lanes that run at once.", minimum=1),
        "reuse": flag("Run cells that need the same nodes in turn on one pool."),
        "paths": listing(
            "A pull request runs only the cells for which one of these files, the job file, a file that its commands "
            "name, or muster.yml changed. Globs, braces, `!` and matrix placeholders work."
        ),
        "budget": number("Refuse a run whose worst-case cost is above this."),
        "codecov": either("Upload the merged coverage to Codecov.", {"type": "boolean"}, record("Settings.", _CODECOV)),
        "runs-on": runs_on_key(
            "The GitHub runner of every job, but for the lanes whose node type names its own.", default="ubuntu-24.04"
        ),
        "runner-container": text("The image in which every job of the workflow runs, for runners that demand one."),
        "checkout-secret": {
            **VARIABLE,
            "description": "The secret with a token that can read this repository and its private submodules.",
        },
        "environment": text("The GitHub environment of the jobs that create nodes."),
        "cleanup-environment": text("The GitHub environment of cleanup and sweep. It must not need a reviewer."),
        "steps": record(
            "Your own GitHub steps in each test job.",
            {"before": listing("Before the nodes are requested.", _STEP), "after": listing("After the job.", _STEP)},
        ),
    },
)

CLUSTER_KEYS: dict[str, Schema] = {
    "provider": {"enum": list(registry.known()), "description": "What kind of cluster it is."},
    "namespace": text(
        "The Kubernetes namespace of the jobs.",
        pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
        patternErrorMessage="use at most 63 lower-case letters, digits and inner hyphens",
    ),
}

_TOLERATION = {
    "key": text("The taint's key."),
    "operator": {"enum": ["Equal", "Exists"], "description": "How to compare.", "default": "Equal"},
    "value": {**STRING, "description": "The taint's value."},
    "effect": {"enum": ["NoSchedule", "PreferNoSchedule", "NoExecute"], "description": "Default: all effects."},
    "tolerationSeconds": integer("How long a `NoExecute` taint is tolerated."),
}
NODE_TYPE_KEYS: dict[str, Schema] = {
    "cluster": text("A name from `clusters`."),
    "machine": listing("Machine types for a pool made for the run, best first. Without it: nodes already there."),
    "gpus": integer("GPUs on each node.", maximum=1024, default=0),
    "gpu-resource": text("The Kubernetes resource that stands for a GPU.", default=NVIDIA_GPU),
    "spot": {
        "enum": [True, False, "prefer"],
        "default": False,
        "description": "Use spot machines. `prefer` falls back to on-demand ones.",
    },
    "selector": mapping("Labels of the nodes to use."),
    "tolerations": listing("Kubernetes tolerations for the job's pods.", record("A toleration.", _TOLERATION)),
    "price-per-hour": number("What one node costs at most, for `plan`, `budget` and the summary."),
}

# A cluster's and a node type's keys depend on the provider, so `cluster` and `node_type` below check them.
_BY_PROVIDER: Schema = {"type": "object"}

CONFIG = record(
    "muster's configuration.",
    {
        "action": text("Where workflows find muster's actions: `OWNER/REPO@REF` or `./path`. Default: a copy."),
        "currency": text("The unit of prices and budgets.", default="USD", maxLength=8),
        "clusters": mapping("Clusters by name. `local` always exists.", _BY_PROVIDER, propertyNames=NAME),
        "node-types": mapping("Kinds of node by name. `local` always exists.", _BY_PROVIDER, propertyNames=NAME),
        "suites": mapping("Suites by name.", SUITE, propertyNames=NAME, minProperties=1),
        "images": IMAGES,
        "argo": ARGO,
        "kinds": KINDS,
    },
    required=["suites"],
)

# The keys of each section, for telling the user where a misplaced key belongs.
HOMES: dict[str, Schema] = {
    "in a job file, or in a suite's `defaults`": DEFAULTS["properties"],
    "in muster.yml, directly under a suite's name": SUITE["properties"],
    "in a suite's `matrix`": _MATRIX["properties"],
    "under a suite's `on`": _TRIGGERS,
    "in muster.yml, in one of the `node-types`": NODE_TYPE_KEYS,
    "at the top of muster.yml": CONFIG["properties"],
}


@cache
def cluster(provider: str | None) -> Schema:
    """Returns the schema of this provider's clusters. With None, any provider's keys pass, with any value."""
    infos = [info for name, info in registry.known().items() if provider in (None, name)]
    keys: dict[str, Schema] = {
        key: schema if provider else {} for info in infos for key, schema in info.cluster_keys.items()
    }
    required = infos[0].required_keys if provider else ()
    return record("A cluster.", CLUSTER_KEYS | keys, ["provider", *required])


@cache
def node_type(provider: str | None) -> Schema:
    """Returns the schema of this provider's node types. With None, any provider's keys pass, with any value."""
    infos = [info for name, info in registry.known().items() if provider in (None, name)]
    keys: dict[str, Schema] = {
        key: schema if provider else {} for info in infos for key, schema in info.node_type_keys.items()
    }
    return record("A kind of node.", NODE_TYPE_KEYS | keys, ["cluster"])
