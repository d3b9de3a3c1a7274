"""Which parts a cluster has, in the order in which they are made."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from muster.config.model import NodeType
from muster.providers.azureml.instance_types import DEFAULT_NAME, InstanceType
from muster.providers.azureml.parts.aks import AksCluster
from muster.providers.azureml.parts.compute import AttachedCompute, ComputeCluster
from muster.providers.azureml.parts.extension import ArcConnection, MlExtension
from muster.providers.azureml.parts.inside import Deployments, Inside, InstanceTypes, Namespace
from muster.providers.azureml.parts.part import Part, Site
from muster.providers.azureml.parts.workspace import ResourceGroup, Workspace
from muster.providers.azureml.setup import Attachment


def parts_of(site: Site, node_types: Sequence[NodeType]) -> list[Part]:
    attachment = site.setup.attachment
    # The workspace costs nothing, so a refusal there comes before any node is paid for.
    parts: list[Part] = [ResourceGroup(site), Workspace(site)]
    if attachment and attachment.files.amlcompute:
        parts.append(ComputeCluster(site, attachment.name, attachment.files.amlcompute))
    if not attachment or not (kubernetes := attachment.kubernetes):
        return parts
    inside, extension = Inside(site, kubernetes), MlExtension(site, kubernetes)
    if kubernetes.aks_id:
        parts.append(AksCluster(site, kubernetes.aks_id, kubernetes.aks_size))
    if kubernetes.arc_id:
        parts.append(ArcConnection(site, kubernetes, inside))
    parts.append(extension)
    if kubernetes.reachable:
        wanted = _instance_types(site, attachment, node_types)
        parts += [Deployments(inside), Namespace(site, inside, kubernetes.namespace)]
        parts.append(InstanceTypes(site, inside, wanted))
    return [*parts, AttachedCompute(site, attachment, kubernetes, extension)]


def _instance_types(site: Site, attachment: Attachment, node_types: Sequence[NodeType]) -> list[InstanceType]:
    files = attachment.files
    default = files.default.as_default() if files.default else InstanceType(DEFAULT_NAME)
    return [*files.instance_types.values(), default, *filter(None, map(site.setup.defined_by, node_types))]


def kept(parts: Sequence[Part], keep: Collection[str]) -> set[str]:
    """The names in `keep`, and those of all that they need."""
    names = set(keep)
    for part in reversed(parts):
        if part.name in names:
            names.update(part.needs)
    return names
