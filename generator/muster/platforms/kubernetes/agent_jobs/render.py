"""Turns a launch of muster's own job into Kubernetes documents, without asking the cluster anything."""

from __future__ import annotations

from muster.clients.kube.resources import Object
from muster.core.ownership import JOB
from muster.jobfiles.kubernetes.mpi_job import MpiWorkers
from muster.model.backend import Launch
from muster.model.job import AgentJob
from muster.plan.worst_case import job_deadline
from muster.platforms.kubernetes.placement import as_pod_placement
from muster.platforms.kubernetes.pods import templates

CONTAINER = "job"
# How long a Job that muster never came back for stays after its end.
TIME_TO_LIVE = 600


def render(launch: Launch) -> list[Object]:
    """Returns the launch's documents. The Job comes first, and owns the rest."""
    written, others = _as_written(launch)
    for each in others:
        own, labels = templates.metadata(launch, each["metadata"]["name"]), each["metadata"].get("labels") or {}
        each["metadata"] |= own | {"labels": labels | own["labels"]}
    return [_job(launch, written), *others, *templates.claims(launch), _service(launch)]


def shares_downloads(launch: Launch) -> bool:
    """Says whether the pods keep the lane's downloads on their nodes. On nodes that stay, nothing would remove them."""
    return bool(launch.downloads_name) and as_pod_placement(launch.placement).disposable


def _as_written(launch: Launch) -> tuple[Object, list[Object]]:
    """Returns the pod template and the further documents of the file that the job was made from, if it has any."""
    workload = launch.cell.job.workload
    if not isinstance(workload, MpiWorkers):
        return {}, []
    template, others = workload.named_for(launch.name, launch.cell.cluster.namespace)
    # What muster's own pods do without, these have unless they say otherwise.
    usual: Object = {"automountServiceAccountToken": True, "enableServiceLinks": True}
    if not (workload.one_per_node and as_pod_placement(launch.placement).arriving):
        usual["affinity"] = {
            "podAntiAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": None,
                "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": _apart(launch)}],
            }
        }
    spec = template["spec"]
    return {
        **template,
        "spec": usual | spec | {"affinity": usual.get("affinity", {}) | spec.get("affinity", {})},
    }, others


def _apart(launch: Launch) -> Object:
    return {"labelSelector": {"matchLabels": {JOB: launch.name}}, "topologyKey": "kubernetes.io/hostname"}


def _job(launch: Launch, written: Object) -> Object:
    nodes, template = launch.cell.job.nodes.max, _template(launch, written)
    # A queue such as Kueue looks for its label on the Job.
    described = {"labels": dict(template["metadata"]["labels"]), "annotations": {"muster-cell": launch.cell.id}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": templates.metadata(launch, launch.name) | described,
        "spec": {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # When a pod fails the others live on: their files have yet to be fetched. Only an elastic job can use
            # a replacement.
            "backoffLimitPerIndex": launch.spec.restarts if launch.spec.elastic else 0,
            "activeDeadlineSeconds": job_deadline(launch.cell.job.settings),
            "ttlSecondsAfterFinished": TIME_TO_LIVE,
            "template": template,
        },
    }


def _template(launch: Launch, written: Object) -> Object:
    job, placement = launch.cell.job, as_pod_placement(launch.placement)
    assert isinstance(job.workload, AgentJob)
    container: Object = {"name": CONTAINER, "image": job.workload.image}
    if placement.gpus:
        container["resources"] = {"limits": {placement.gpu_resource: placement.gpus}}
    spec: Object = {
        "restartPolicy": "Never",
        "subdomain": launch.name,
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [_apart(launch)]}},
        # Without the right to read nodes, this is how muster learns of one that died before its pod was ready.
        "tolerations": [
            {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 30}
            for taint in ("not-ready", "unreachable")
        ],
        "containers": [container],
    }
    first = templates.overlaid({"spec": spec}, written)
    spec, container = first["spec"], first["spec"]["containers"][0]
    templates.pin(spec, placement)
    templates.run_agent(spec, container)
    templates.add_shared_memory(spec, container)
    templates.apply_job_keys(spec, container, launch)
    if shares_downloads(launch):
        templates.add_downloads(spec, container, launch.downloads_name)
    annotations = {
        **templates.NO_INJECTION_ANNOTATIONS,
        "kubectl.kubernetes.io/default-container": CONTAINER,
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    template = {"metadata": {"labels": dict(templates.NO_INJECTION_LABELS), "annotations": annotations}, "spec": spec}
    template = templates.overlaid(template, {"metadata": first.get("metadata") or {}})
    template = templates.overlaid(template, job.settings.options.get("pod", {}))
    return templates.overlaid(template, {"metadata": {"labels": launch.tags}})


def _service(launch: Launch) -> Object:
    """Returns the headless Service that makes each pod's host name resolve for the others."""
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {JOB: launch.name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": templates.metadata(launch, launch.name), "spec": spec}
