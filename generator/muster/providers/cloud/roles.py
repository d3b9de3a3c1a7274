"""What muster must be allowed inside a cloud's cluster, beyond what any cluster needs."""

from __future__ import annotations

from collections.abc import Sequence

import yaml

from muster.config.model import NodeType
from muster.errors import MusterError
from muster.kube.client import Client
from muster.kube.resources import Object
from muster.providers.cloud import device_plugin
from muster.providers.kubernetes import rights
from muster.providers.protocol import Check

_RBAC = "rbac.authorization.k8s.io"
_PLUGIN_RULES = [
    {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["create", "get", "list", "delete"]},
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]},
]


def manifests(
    namespace: str, node_types: Sequence[NodeType], with_plugin: Sequence[NodeType], subject: tuple[str, str]
) -> str:
    """The namespace, the roles and their bindings, as one YAML stream."""
    roles = [rights.role(namespace)]
    if any(each.machines for each in node_types):
        roles.append(rights.node_reader_role())
    for where in sorted({device_plugin.namespace(each, namespace) for each in with_plugin}):
        metadata = {"name": "muster-device-plugin", "namespace": where}
        roles.append(_dump({"apiVersion": f"{_RBAC}/v1", "kind": "Role", "metadata": metadata, "rules": _PLUGIN_RULES}))
    documents = [_dump({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})]
    for text in roles:
        documents += [text, _dump(_binding(yaml.safe_load(text), *subject))]
    return "---\n".join(documents)


def plugin_checks(client: Client, with_plugin: Sequence[NodeType]) -> list[Check]:
    checks = []
    for node_type in with_plugin:
        subject = f"device plugin for node type {node_type.name}"
        try:
            device_plugin.check(client, node_type)
            checks.append(Check(subject, True, "muster may run one where a pool has none"))
        except MusterError as error:
            checks.append(Check(subject, False, str(error)))
    return checks


def _binding(role: Object, kind: str, name: str) -> Object:
    return {
        "apiVersion": f"{_RBAC}/v1",
        "kind": f"{role['kind']}Binding",
        "metadata": role["metadata"],
        "roleRef": {"apiGroup": _RBAC, "kind": role["kind"], "name": role["metadata"]["name"]},
        "subjects": [{"apiGroup": _RBAC, "kind": kind, "name": name}],
    }


def _dump(document: Object) -> str:
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=120)
