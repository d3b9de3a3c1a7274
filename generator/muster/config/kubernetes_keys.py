"""Declares the keys that concern Kubernetes: what a pod is given, a cluster's `prepare` and `teardown`, `kinds`."""

from __future__ import annotations

from collections.abc import Mapping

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
    record,
    text,
)

NVIDIA_GPU = "nvidia.com/gpu"
# Kubernetes' names for whole GPUs of the two drivers that the agent can ask.
WHOLE_GPUS = (NVIDIA_GPU, "amd.com/gpu")
# The keys that place a node type's pods, and those that shape a job's. Platforms find them in `options`.
PLACEMENT_OPTIONS = ("selector", "tolerations", "gpu-resource", "autoscaled")
POD_OPTIONS = ("mounts", "pod", "resources", "service-account", "pull-secrets")

_QUANTITY: Schema = {
    "type": "string",
    "pattern": r"^[0-9]+(\.[0-9]+)?(m|k|[KMGTPE]i|[MGTPE])?$",
    "patternErrorMessage": "write a Kubernetes quantity, such as 4, 500m or 16Gi",
}
_NFS = {"pattern": r"^.+:/", "patternErrorMessage": "write SERVER:/PATH"}
_ABSOLUTE = {"pattern": r"^/.", "patternErrorMessage": "write an absolute path, such as /data"}

MOUNT_SOURCES: dict[str, Schema] = {
    "claim": text("A PersistentVolumeClaim in the namespace."),
    "config-map": text("A ConfigMap in the namespace."),
    "secret": text("A Secret in the namespace."),
    "nfs": text("An NFS export, as `SERVER:/PATH`.", **_NFS),
    "azure-files": record(
        "An Azure Files share.",
        {
            "share": text("The share's name."),
            "secret": text("A Secret with `azurestorageaccountname` and `azurestorageaccountkey`."),
        },
        required=["share", "secret"],
    ),
    "host-path": text("A folder on the node.", **_ABSOLUTE),
}

_MOUNT = record(
    "One source, and how it is mounted.",
    {**MOUNT_SOURCES, "sub-path": text("Mount only this path of the source."), "read-only": flag("Forbid writing.")},
)

POD_KEYS: dict[str, Schema] = {
    "mounts": mapping(
        "Volumes, by the path at which they appear. Outside Kubernetes, only `host-path` can be mounted.",
        _MOUNT,
        propertyNames={**WORDS, **_ABSOLUTE},
    ),
    "shared": either(
        "A read-write folder that all ranks see, named by MUSTER_SHARED. It is made and removed with the job.",
        {"type": "boolean"},
        record(
            "On Kubernetes, a ReadWriteMany claim.",
            {
                "size": {**_QUANTITY, "description": "The claim's size.", "default": "10Gi"},
                "storage-class": text("The claim's class. Default: the cluster's default class."),
            },
        ),
    ),
    "resources": mapping(
        "Each pod's requests and limits on Kubernetes, as in `{cpu: 8, memory: 32Gi}`. GPUs come from the node type.",
        _QUANTITY,
    ),
    "service-account": text("The pods' service account. Without it they get no token for the cluster."),
    "pull-secrets": listing("Secrets in the namespace that log in to the image's registry."),
}

NODE_TYPE_KEYS: dict[str, Schema] = {
    "autoscaled": flag("An autoscaler adds these nodes on demand, so pods that fit nowhere wait for `start-timeout`."),
    "node-setup": text(
        "A shell script, run once on each node before its first job. It runs in the checkout, as root in a privileged "
        "container of the job's image, with the job's `env` and `secrets` and the node's files under /host."
    ),
}

_WAIT_TARGET: Schema = {
    **WORDS,
    "pattern": r"^(deployments|(deployment|statefulset|daemonset|job)/[a-z0-9]([a-z0-9.-]*[a-z0-9])?)$",
    "patternErrorMessage": "write `deployments`, or deployment/NAME, statefulset/NAME, daemonset/NAME or job/NAME",
}
_ANY_STEP: dict[str, Schema] = {
    "name": text("Shown in the log."),
    "run": text("A shell script, run in the repository's root on the runner, with KUBECONFIG set."),
    "env": mapping("Environment variables for `run`.", propertyNames=VARIABLE),
    "secrets": listing("Names of secrets for `run`. Their values come from the caller's environment.", VARIABLE),
    "namespace": text("The namespace to work in. Default: the cluster's."),
    "retries": integer("More tries after a failure, with growing pauses.", maximum=20, default=0),
    "timeout": duration("How long one try may take.", default="15m"),
}
_PREPARE_ONLY: dict[str, Schema] = {
    "manifests": listing("Files or globs to apply, with the run's images in them.", minItems=1),
    "wait": listing("What must become ready: `deployments`, or such as `deployment/NAME`.", _WAIT_TARGET, minItems=1),
    "outputs": listing("Files, folders or globs that the step makes. Every cell gets them in its checkout."),
}
_TEARDOWN_ONLY: dict[str, Schema] = {"delete": listing("Files or globs of manifests to delete.", minItems=1)}

PREPARE_KEYS: dict[str, Schema] = {
    "prepare": listing(
        "Steps that run once per cluster and run, before any node is requested.",
        record("A step, with one of `run`, `manifests` and `wait`.", _ANY_STEP | _PREPARE_ONLY),
    ),
    "teardown": listing(
        "Steps that run at the end of a run, whatever happened.",
        record("A step, with either `run` or `delete`.", _ANY_STEP | _TEARDOWN_ONLY),
    ),
}


def _string(description: str) -> Schema:
    """Declares a key whose text may be empty, which `text` does not allow."""
    return {**STRING, "description": description}


def _status_tests(description: str) -> Schema:
    """Declares a list of tests on a job's status or on a pod's labels."""
    return listing(description, {"type": "object", "minProperties": 1})


def _rows(description: str, keys: Mapping[str, Schema], *required: str) -> Schema:
    """Declares a list of mappings that have these keys and no others."""
    row = {"type": "object", "properties": dict(keys), "additionalProperties": False, "required": list(required)}
    return listing(description, row)


_POD_GROUP = {
    "each": _string("Path of the groups of pods; `*` matches every key or item."),
    "template": _string("Path of the pod template within a group."),
    "count": listing("Paths within a group whose product is its number of pods. A missing one counts as 1.", STRING),
    "at-most": _string("Path within a group that caps that number."),
    "no-node": listing("Names of groups, such as a launcher, that do not add to the pool's size.", STRING),
}
_KIND = {
    "group": _string("The API group: `apiVersion` without the version."),
    "kind": _string("The `kind` of its documents."),
    "operator": _string("What to install where a cluster does not serve it."),
    "pods": _rows("Where the kind's pod templates are.", _POD_GROUP, "template"),
    "container": _string("The container that does the work. Default: the first."),
    "name-label": _string(
        "The pod label that holds the job's name. Needed only for pods that do not get their template's labels."
    ),
    "name-limit": integer("The longest name.", minimum=12, default=63),
    "succeeded": _status_tests("It has succeeded when one of these holds: `{condition: TYPE}` or `{PATH: VALUE}`."),
    "failed": _status_tests("It has failed when one of these holds. They are looked at first."),
    "false-success": _status_tests("A success does not count when one of these holds."),
    "failure-counts": listing("Paths that count failed pods. Above 0, a success does not count.", STRING),
    "retries": listing("Paths of retry limits. Where one is set, a failed container may be tried again.", STRING),
    "tolerates": listing("Where one of these paths is set, the controller decides about failed pods.", STRING),
    "ends-early": listing("Where one of these paths is set, the job may succeed before all its pods have.", STRING),
    "servers": _status_tests("Labels of pods that serve the others and never end by themselves."),
    "keep-pods": {"type": "object", "description": "Fields to set, or to remove with `null`, so that ended pods stay."},
}
KINDS = _rows(
    "Further kinds of Kubernetes job. An entry for a kind that muster knows changes only its keys.",
    _KIND,
    "group",
    "kind",
)
