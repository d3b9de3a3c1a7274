"""The `argo` key of muster.yml."""

from __future__ import annotations

from muster.backends.kubernetes.keys import POD_KEYS
from muster.config.keys import flag, record, text

DEFAULT_SECRET = "muster"
DEFAULT_SIZE = "10Gi"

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
