"""Edits pod templates for jobs of every kind, and makes the documents that go with them.

A function that returns nothing changes the dicts that it is given.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from muster.agent.downloads import MOUNTED_AT
from muster.clients.kube.resources import JOBS, Object
from muster.core.ownership import RUN, digest
from muster.model.backend import Launch
from muster.platforms.kubernetes.placement import PodPlacement
from muster.platforms.kubernetes.pods import boot

# A mesh's proxy would stand between the ranks, and outlive them.
NO_INJECTION_LABELS = {"sidecar.istio.io/inject": "false"}
NO_INJECTION_ANNOTATIONS = {"linkerd.io/inject": "disabled"}

KUEUE_PREFIX = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE_PREFIX}queue-name"

SHARED_PATH = "/muster-shared"
# The name of the init container for a node type's `node-setup`.
NODE_SETUP = "node-setup"

# The mark is under /run, so a node that has been restarted is set up again.
_SET_UP_NODE = f"""\
import fcntl, json, os, shutil, subprocess, sys
mark = open("/host/run/" + sys.argv[1], "a")
fcntl.flock(mark, fcntl.LOCK_EX)
if not os.path.getsize(mark.name):
    spec = json.load(open("{boot.LAYOUT.spec}"))
    shell = ["bash", "-eo", "pipefail"] if shutil.which("bash") else ["sh", "-e"]
    os.makedirs("{boot.LAYOUT.checkout}", exist_ok=True)
    env = dict(os.environ, **dict(spec["env"], **spec["secrets"]))
    if code := subprocess.call([*shell, "-c", sys.argv[2]], cwd="{boot.LAYOUT.checkout}", env=env):
        sys.exit(code)
    print("done", file=mark, flush=True)
"""


def apply_job_keys(spec: Object, container: Object, launch: Launch) -> None:
    """Gives a pod what the job's keys and its node type ask for.

    The pod then needs its `claims` to be made, and its `node-setup` container to be sent the payload.
    """
    options = launch.cell.job.settings.options
    if resources := options.get("resources"):
        for bound in ("requests", "limits"):
            container.setdefault("resources", {}).setdefault(bound, {}).update(resources)
    if account := options.get("service-account"):
        spec["serviceAccountName"] = account
        spec.pop("automountServiceAccountToken", None)
    for name in filter(None, [*options.get("pull-secrets", ()), launch.cell.registry_logins]):
        if {"name": name} not in spec.setdefault("imagePullSecrets", []):
            spec["imagePullSecrets"].append({"name": name})
    _add_volumes(spec, container, launch)
    _add_node_setup(spec, container, launch)


def metadata(launch: Launch, name: str) -> Object:
    namespace = launch.cell.cluster.namespace
    return {"name": name, **({"namespace": namespace} if namespace else {}), "labels": dict(launch.tags)}


def pin(spec: Object, placement: PodPlacement) -> None:
    """Keeps the pod on the placement's nodes, and lets it tolerate their taints."""
    if placement.selector:
        spec["nodeSelector"] = {**spec.get("nodeSelector", {}), **placement.selector}
    tolerations = [dict(each) for each in placement.tolerations]
    if placement.gpus:
        tolerations.append({"key": placement.gpu_resource, "operator": "Exists", "effect": "NoSchedule"})
    for toleration in tolerations:
        if toleration not in spec.setdefault("tolerations", []):
            spec["tolerations"].append(toleration)


def mount(spec: Object, container: Object, volume: Object, path: str, **options: object) -> None:
    """Mounts a volume at `path`, unless the container already has something there."""
    mounts = container.setdefault("volumeMounts", [])
    if all(str(each.get("mountPath")).rstrip("/") != path for each in mounts):
        mounts.append({"name": volume["name"], "mountPath": path, **options})
        if all(each.get("name") != volume["name"] for each in spec.setdefault("volumes", [])):
            spec["volumes"].append(volume)


def add_shared_memory(spec: Object, container: Object) -> None:
    """Mounts memory at /dev/shm. The runtime's 64 MB are too few for NCCL and for data loaders."""
    mount(spec, container, {"name": "muster-shm", "emptyDir": {"medium": "Memory"}}, "/dev/shm")


def add_downloads(spec: Object, container: Object, name: str) -> None:
    """Mounts the lane's folder of downloads from the node.

    The kubelet gives a sub-path the mode of its volume, so under /var/tmp any image's user can write to it.
    """
    volume = {"name": "muster-downloads", "hostPath": {"path": "/var/tmp", "type": "DirectoryOrCreate"}}
    mount(spec, container, volume, MOUNTED_AT, subPath=name)


def run_agent(spec: Object, container: Object) -> None:
    """Makes the container wait for the payload, and then run the agent."""
    _await_payload(spec, container, boot.agent_arguments("run"))


def _await_payload(spec: Object, container: Object, python_arguments: list[str]) -> None:
    container.pop("args", None)
    container.update(command=boot.container_command(python_arguments), terminationMessagePolicy="FallbackToLogsOnError")
    mount(spec, container, {"name": f"muster-{container['name']}"[:63].rstrip("-"), "emptyDir": {}}, boot.ROOT)


def restrict(spec: Object, *, pick_user: bool = True) -> None:
    """Adds what the `restricted` Pod Security Standard asks for, wherever the template says nothing else."""
    user: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if pick_user:
        user |= {"runAsUser": 1000, "fsGroup": 1000}
    spec["securityContext"] = user | spec.get("securityContext", {})
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        given = container.get("securityContext", {})
        if not given.get("privileged"):
            unprivileged = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
            container["securityContext"] = unprivileged | given


def overlaid(template: Object, overlay: Mapping[str, Any]) -> Object:
    """Returns the template with the `pod` key merged in. What is not `metadata` or `spec` is a key of the spec."""
    sections = {key: value for key, value in overlay.items() if key in ("metadata", "spec")}
    spec_keys = {key: value for key, value in overlay.items() if key not in sections}
    merged: Object = _merged(_merged(template, sections), {"spec": spec_keys})
    return merged


def _merged(base: Any, overlay: Any, key: str = "") -> Any:
    """Returns `base` with `overlay` on top. Mappings merge, and null removes a key."""
    if isinstance(overlay, Mapping):
        result = dict(base) if isinstance(base, Mapping) else {}
        for name, value in overlay.items():
            result[name] = _merged(result.get(name), value, name)
        return {name: value for name, value in result.items() if value is not None}
    if isinstance(overlay, list | tuple):
        return _merged_list(base, overlay, key)
    return copy.copy(overlay)


def _merged_list(base: Any, overlay: Sequence[Any], key: str) -> list[Any]:
    """Appends the overlay's entries, but merges those with one name or mount path. A command is replaced whole."""
    entries = list(base) if isinstance(base, list) and key not in ("command", "args") else []
    identity = "mountPath" if key == "volumeMounts" else "name"
    for entry in overlay:
        name = entry.get(identity) if isinstance(entry, Mapping) else None
        if name is None and key == "containers" and entries and isinstance(entry, Mapping):
            name = entries[0]["name"]
        same = (index for index, each in enumerate(entries) if isinstance(each, Mapping) and each.get(identity) == name)
        if name is not None and (index := next(same, None)) is not None:
            entries[index] = _merged(entries[index], entry)
        else:
            entries.append(_merged(None, entry))
    return entries


def owned_by(job: Object, document: Mapping[str, Any], *, blocking: bool = True) -> Object:
    """Returns a copy of `document` that is deleted with `job`. The job must be as the server returned it.

    The job stays until a `blocking` document is gone.
    """
    owner = {key: job["metadata"][key] for key in ("name", "uid")}
    reference = {"apiVersion": JOBS.api_version, "kind": JOBS.kind, **owner, "blockOwnerDeletion": blocking}
    return {**document, "metadata": {**document["metadata"], "ownerReferences": [reference]}}


def add_mounts(spec: Object, container: Object, mounts: Mapping[str, Mapping[str, Any]]) -> None:
    """Adds the volumes of the `mounts` key."""
    for index, (path, written) in enumerate(mounts.items()):
        possible = {"subPath": written.get("sub-path"), "readOnly": written.get("read-only")}
        options = {key: value for key, value in possible.items() if value}
        volume = {"name": f"muster-mount-{index}", **_volume_source(written)}
        mount(spec, container, volume, path.rstrip("/"), **options)


def _add_volumes(spec: Object, container: Object, launch: Launch) -> None:
    settings = launch.cell.job.settings
    add_mounts(spec, container, settings.options.get("mounts", {}))
    if settings.shared is not None:
        volume = {"name": "muster-shared", "persistentVolumeClaim": {"claimName": _claim_name(launch)}}
        mount(spec, container, volume, SHARED_PATH)
        container.setdefault("env", []).append({"name": "MUSTER_SHARED", "value": SHARED_PATH})


def _volume_source(written: Mapping[str, Any]) -> Object:
    if "claim" in written:
        return {"persistentVolumeClaim": {"claimName": written["claim"]}}
    if "config-map" in written:
        return {"configMap": {"name": written["config-map"]}}
    if "secret" in written:
        return {"secret": {"secretName": written["secret"]}}
    if "nfs" in written:
        server, _, path = written["nfs"].partition(":/")
        return {"nfs": {"server": server, "path": f"/{path}"}}
    if share := written.get("azure-files"):
        attributes = {"shareName": share["share"], "secretName": share["secret"]}
        return {"csi": {"driver": "file.csi.azure.com", "volumeAttributes": attributes}}
    return {"hostPath": {"path": written["host-path"], "type": "Directory"}}


def _claim_name(launch: Launch) -> str:
    return f"{launch.name}-shared"


def claims(launch: Launch) -> list[Object]:
    """Returns the PersistentVolumeClaim behind `shared`, if the job has that key."""
    if (shared := launch.cell.job.settings.shared) is None:
        return []
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": shared.get("size", "10Gi")}}}
    if "storage-class" in shared:
        spec["storageClassName"] = shared["storage-class"]
    named = metadata(launch, _claim_name(launch))
    return [{"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": named, "spec": spec}]


def _add_node_setup(spec: Object, container: Object, launch: Launch) -> None:
    """Adds a node type's `node-setup`: a privileged init container, which does its work once on each node."""
    script = launch.cell.node_type.options.get("node-setup")
    if not script or any(each["name"] == NODE_SETUP for each in spec.get("initContainers", ())):
        return
    setup: Object = {
        "name": NODE_SETUP,
        **{key: container[key] for key in ("image", "imagePullPolicy", "resources") if key in container},
        "env": [{"name": "MUSTER_NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
        "securityContext": {"privileged": True, "runAsUser": 0, "runAsNonRoot": False},
    }
    mark = f"muster-node-setup-{digest(launch.tags.get(RUN, '') + script)}"
    _await_payload(spec, setup, ["-I", "-S", "-c", _SET_UP_NODE, mark, script.replace("$", "$$")])
    mount(spec, setup, {"name": "muster-host", "hostPath": {"path": "/", "type": "Directory"}}, "/host")
    spec.setdefault("initContainers", []).insert(0, setup)
