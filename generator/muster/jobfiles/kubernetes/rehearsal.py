"""Turns plain Jobs into processes on this machine: one for each pod, which reach each other over loopback."""

from __future__ import annotations

import copy
import re
import shlex
from collections.abc import Mapping, Sequence

from muster.agent.spec import Role
from muster.jobfiles import fields
from muster.jobfiles.fields import Document
from muster.jobfiles.kubernetes.kinds import Kinds, kind_key
from muster.jobfiles.kubernetes.names import HostNames, name_of, rewrite_text
from muster.jobfiles.kubernetes.pods import whole_number
from muster.model.job import AgentJob

BATCH_JOB = ("batch", "Job")

_LOOPBACK = "127.0.0.1"
# The `plain` launcher is used for its free port alone: a pod has only the variables that its manifest gives it.
_PROLOGUE = (
    'export MUSTER_PORT="$MASTER_PORT"\n'
    "unset RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK GROUP_RANK MASTER_ADDR MASTER_PORT"
)
_PORT = "$(MUSTER_PORT)"


def rehearse(documents: Sequence[Document], kinds: Kinds) -> tuple[AgentJob, list[str]]:
    """Returns a job that stands for the documents, and notes on what it leaves out.

    Raises ValueError if there is nothing to run.
    """
    documents = copy.deepcopy(documents)
    hosts = HostNames(documents, kinds)
    jobs = [each for each in documents if kind_key(each) == BATCH_JOB]
    config_maps = {name_of(each): each for each in documents if each["kind"] == "ConfigMap"}
    ignored = ["the image"]
    roles = []

    def localise(text: str, introduced_by: str) -> str:
        text = re.sub(r"(--rdzv[-_]backend[= ])etcd(-v2)?", r"\1c10d", text)
        text = re.sub(r"(--rdzv[-_]endpoint[= ])[^\s\"']+", rf"\g<1>{_LOOPBACK}:{_PORT}", text)
        local = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": f"{_LOOPBACK}:{_PORT}"}
        local |= {"MASTER_PORT": _PORT, "PET_MASTER_PORT": _PORT}
        return local.get(introduced_by) or hosts.replace(text, introduced_by, lambda *_: _LOOPBACK)

    for document in [*jobs, *config_maps.values()]:
        rewrite_text(document, localise)
    for job in jobs:
        spec, pod = job["spec"], job["spec"]["template"]["spec"]
        container = pod["containers"][0]
        if not container.get("command"):
            raise ValueError(
                "its container has no `command`, and there is no image here whose entrypoint could run. "
                "Give it one, in the file or with `set`"
            )
        at_once = whole_number(spec, "parallelism", 1)
        pods = whole_number(spec, "completions", at_once)
        if pods > at_once:
            ignored.append(f"all but the first {at_once} of {pods} completions")
        for index in range(min(pods, at_once)):
            indexed = {"JOB_COMPLETION_INDEX": str(index)} if spec.get("completionMode") == "Indexed" else {}
            env = container_environment(container, indexed, f"{name_of(job)}-{index}", config_maps, ignored)
            roles.append(Role(1, script=_script(container, env)))
        parts = {"volumes": pod.get("volumes"), "init containers": pod.get("initContainers")}
        parts |= {"further containers": pod["containers"][1:], "resources": container.get("resources")}
        parts |= {"workingDir (commands run in the checkout)": container.get("workingDir")}
        ignored += [name for name, value in parts.items() if value]
    unused = (each for each in documents if each not in jobs and each["kind"] not in ("Service", "ConfigMap"))
    ignored += [f"{each['kind']} {name_of(each)}" for each in unused]
    note = f"Rehearsed as processes, with host names as {_LOOPBACK}. Ignored: {', '.join(dict.fromkeys(ignored))}."
    return AgentJob(tuple(roles), launcher="plain", processes=1), [note]


def container_environment(
    container: Document, given: Mapping[str, str], pod: str, config_maps: Mapping[str, Document], ignored: list[str]
) -> dict[str, str]:
    """Returns the container's variables in the order of definition, which decides what a $(REFERENCE) can see.

    Sources that do not exist on this machine are added to `ignored`.
    """
    env = dict(given)
    for entry in container.get("envFrom") or []:
        config_map = config_maps.get(fields.get(entry, "configMapRef.name"))
        if config_map is None:
            ignored.append("envFrom")
        for key, value in (fields.get(config_map, "data") or {}).items():
            env[(entry.get("prefix") or "") + key] = str(value)
    for entry in container.get("env") or []:
        origin = entry.get("valueFrom") or {}
        field = fields.get(origin, "fieldRef.fieldPath", "")
        data = fields.get(config_maps.get(fields.get(origin, "configMapKeyRef.name")), "data", {})
        known = {"metadata.name": pod, "status.podIP": _LOOPBACK, "status.hostIP": _LOOPBACK}
        value = entry.get("value", "") if not origin else known.get(field)
        if "job-completion-index" in field:
            value = given.get("JOB_COMPLETION_INDEX")
        value = data.get(fields.get(origin, "configMapKeyRef.key"), value)
        if value is None:
            ignored.append(f"the source of {entry.get('name')} (it keeps this shell's value)")
        else:
            env[str(entry.get("name"))] = str(value)
    return env


def _script(container: Document, env: Mapping[str, str]) -> str:
    """Returns a shell script that sets the variables and runs the container's command."""
    defined = {"MUSTER_PORT"}
    lines = [_PROLOGUE]
    for name, value in env.items():
        if re.fullmatch(r"[A-Za-z_]\w*", name):
            lines.append(f"export {name}={_shell_word(value, defined)}")
            defined.add(name)
    words = [str(each) for each in (*container["command"], *(container.get("args") or []))]
    words = [in_checkout(each, container.get("workingDir", "")) for each in words]
    return "\n".join([*lines, "exec " + " ".join(_shell_word(each, defined) for each in words)])


def in_checkout(text: str, working_dir: str) -> str:
    """Returns the text with the paths under a container's `workingDir` starting at the checkout instead."""
    folder = str(working_dir).rstrip("/")
    return re.sub(rf"(?<![\w./-]){re.escape(folder)}(?![\w.-])", ".", text) if folder else text


def _shell_word(text: str, defined: set[str]) -> str:
    """Returns the text as one shell word, in which $(NAME) and $$ mean what they do to the kubelet."""
    word = ""
    for at, part in enumerate(re.split(r"(\$\$|\$\(\w+\))", text)):
        is_syntax = at % 2 == 1  # split puts the separators at the odd indexes
        if is_syntax and part[2:-1] in defined:
            word += f'"${part[2:-1]}"'
        elif part:
            word += shlex.quote("$" if is_syntax and part == "$$" else part)
    return word or "''"
