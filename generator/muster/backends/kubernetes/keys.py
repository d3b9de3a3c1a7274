"""The keys of job files and node types that say what a pod is given."""

from __future__ import annotations

from muster.config.keys import WORDS, Schema, either, flag, listing, mapping, record, text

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
        "Volumes on Kubernetes, by the path at which they appear.", _MOUNT, propertyNames={**WORDS, **_ABSOLUTE}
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
    "node-setup": text(
        "A shell script, run once on each node before its first job. It runs in the checkout, as root in a privileged "
        "container of the job's image, with the job's `env` and `secrets` and the node's files under /host."
    ),
}
