"""Puts muster's agent between a container and its command."""

from __future__ import annotations

import shlex

from muster.agent.spec import Role
from muster.backends.kubernetes import boot, pods
from muster.jobfiles.fields import Document
from muster.jobfiles.kubernetes.pods import Worker

# The command stays in the manifest, where controllers and the kubelet fill in their placeholders, and it reaches
# the agent through variables. A container that is restarted in place finds its last run's folder, and clears it.
_PROLOGUE = f"""\
[ ! -e {boot.LAYOUT.spec} ] || rm -rf {boot.ROOT}/.fed {boot.ROOT}/*
export MUSTER_COMMAND=exec
count=0
for word do
  count=$((count + 1))
  export "MUSTER_WORD_$count=$word"
  MUSTER_COMMAND="$MUSTER_COMMAND \\"\\$MUSTER_WORD_$count\\""
done
"""

ROLE = Role(1, argv=["sh", "-c", 'eval "$MUSTER_COMMAND"'])


def wrap(worker: Worker, *, as_one_string: bool) -> None:
    """`as_one_string` is for Katib, which joins a command's words without quoting them."""
    container = worker.container
    script = f"{_PROLOGUE}exec {shlex.join(boot.container_command(boot.agent_arguments('run')))}"
    container["command"] = ["sh", "-c", script, "muster", *container["command"]]
    if as_one_string:
        container["command"] = ["sh", "-c", shlex.join([*container["command"], *(container.pop("args", None) or [])])]
    if "name" in container:  # else it is a kind's own record, which may lack this field
        container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    pods.mount(worker.pod, container, {"name": "muster", "emptyDir": {}}, boot.ROOT)


def is_wrapped(container: Document) -> bool:
    """Of a pod as it runs. A helper that a controller adds may share the mount or quote the command, but not both."""
    mounted = any(each.get("mountPath") == boot.ROOT for each in container.get("volumeMounts", ()))
    return mounted and any(
        "MUSTER_COMMAND" in each for each in (*container.get("command", ()), *container.get("args", ()))
    )
