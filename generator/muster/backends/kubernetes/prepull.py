"""Pulls the image of a lane's next cell while this one runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from muster.backends.kubernetes.pods import NO_INJECTION_LABELS
from muster.backends.kubernetes.render import CONTAINER
from muster.backends.protocol import Launch
from muster.errors import MusterError
from muster.kube.client import Client
from muster.kube.inventory import owned_by
from muster.kube.resources import Object
from muster.ownership import JOB

_POD_KEYS = ("nodeName", "tolerations", "imagePullSecrets", "serviceAccountName", "securityContext")
_RESOURCES = {"cpu": "10m", "memory": "32Mi"}


def pull_next_image(client: Client, launch: Launch, job: Object, pods: Sequence[Object]) -> None:
    """Starts a pod that does nothing beside each of `pods`. Whatever goes wrong only costs the head start."""
    # Without the job's own label, nothing mistakes these for its pods, or waits for them.
    labels = {key: value for key, value in launch.tags.items() if key != JOB}
    for pod in pods:
        main = next(each for each in pod["spec"]["containers"] if each["name"] == CONTAINER)
        if main["image"] == launch.next_image:
            return
        container = {
            "name": "pull",
            "image": launch.next_image,
            "command": ["sh", "-c", ":"],
            "resources": {"limits": _RESOURCES},
            "securityContext": main.get("securityContext"),
        }
        spec = {key: pod["spec"][key] for key in _POD_KEYS if key in pod["spec"]}
        spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "automountServiceAccountToken": False}
        metadata = {"name": f"pull-{pod['metadata']['name']}", "labels": labels | NO_INJECTION_LABELS}
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | {"containers": [container]}}
        with suppress(MusterError):
            client.ensure(owned_by(job, document))
