"""Declares the keys of a login, and refuses the job keys that only Kubernetes can honour."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from muster.config.container_keys import check_container_args
from muster.config.keys import VARIABLE, Schema, integer, text
from muster.config.kubernetes_keys import PLACEMENT_OPTIONS
from muster.core.context import on_github
from muster.core.errors import BadInput, Place, Problem
from muster.core.files import read_text
from muster.core.paths import normalise
from muster.core.secrets import require_secrets
from muster.model.registry import Login

if TYPE_CHECKING:
    from muster.model.config import ClusterConfig, NodeType
    from muster.model.plan import Cell


def matching(pattern: str, advice: str) -> dict[str, Any]:
    """Returns the part of a schema that admits only this pattern."""
    return {"pattern": f"^({pattern})$", "patternErrorMessage": advice}


# None begins with a hyphen or holds white space, so none can become an option or a line of ssh's configuration.
_HOST = r"[A-Za-z0-9_:][A-Za-z0-9_.:-]*"
_USER = r"[A-Za-z0-9_][A-Za-z0-9_.@-]*"
_HOP = f"({_USER}@)?{_HOST}"
_PATH_CHARACTER = r"([A-Za-z0-9_./+@=-]|\$[A-Za-z_]|\$\{[A-Za-z_][A-Za-z0-9_]*\})"
HOST = matching(
    r"[A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*",
    "give a host's name or address alone; the cluster's `user` and `port` hold the rest",
)

LOGIN_KEYS: dict[str, Schema] = {
    "user": text("The user to log in as.", **matching(_USER, "give a user's name")),
    "port": integer("The port of sshd. Default: 22.", minimum=1, maximum=65535),
    "jump": text(
        "A host to log in through, as `[USER@]HOST[:PORT]`. Commas separate several.",
        **matching(f"{_HOP}(,{_HOP})*", "write [USER@]HOST[:PORT], with commas between several"),
    ),
    "key-secret": {
        **VARIABLE,
        "description": "The repository secret that holds the private key. Away from GitHub, where no variable of this "
        "name is set, ssh uses your own keys.",
    },
    "known-hosts": text("A file in the repository with the keys of all hosts. Default: ssh's own files."),
    "workdir": text(
        "The folder on the nodes in which jobs get theirs. It may hold `~` and variables such as `$SCRATCH`.",
        default="/tmp",
        **matching(
            rf"(~(?=/|$)|(?=[/$])){_PATH_CHARACTER}*",
            "write an absolute path without spaces, as in /scratch/ci, ~/ci or $SCRATCH/ci",
        ),
    ),
    "init": text("Lines for bash that run after each login, such as `module load python`. Jobs get their variables."),
}


def login(cluster: ClusterConfig) -> Login:
    secret = cluster.options.get("key-secret")
    return Login(secrets={secret: secret} if secret else {})


def check_login(cluster: ClusterConfig) -> None:
    """Raises BadInput if a workflow's step lacks the key."""
    if on_github():
        require_secrets(login(cluster).secrets, f"cluster {cluster.name}")


def known_hosts(cluster: ClusterConfig) -> str | None:
    """Returns the text of the cluster's `known-hosts` file, if it names one. Raises BadInput."""
    if not (file := cluster.options.get("known-hosts")):
        return None
    assert cluster.root
    try:
        return read_text(cluster.root, normalise(file, cluster.place or Place(file)), limit=16 << 20)
    except BadInput as error:
        message = f"`known-hosts`: {error}. Write it with `ssh-keyscan HOST > {file}`, check the keys, and commit it"
        raise BadInput(Problem(message, cluster.place)) from error


def validate(cluster: ClusterConfig, node_type: NodeType) -> None:
    """Raises BadInput for a `known-hosts` that cannot be read, and for keys that would choose nodes on Kubernetes."""
    known_hosts(cluster)
    check_container_args(cluster, node_type)
    for key in (key for key in PLACEMENT_OPTIONS if key in node_type.options):
        raise BadInput(Problem(f"`{key}` chooses nodes only on Kubernetes; remove it", node_type.place))


def check_cell(cell: Cell) -> None:
    """Raises BadInput if the job asks for what these machines cannot give it."""
    if not cell.job.workload.on_runner and (messages := list(_refusals(cell))):
        place = Place(cell.job.file) if cell.job.file else cell.node_type.place
        raise BadInput(*(Problem(message, place) for message in messages))


def _refusals(cell: Cell) -> Iterator[str]:
    settings, where = cell.job.settings, f"node type {cell.node_type.name}"
    if settings.shared is not None and "workdir" not in cell.cluster.options and cell.job.nodes.max > 1:
        yield f"`shared` needs a folder that all nodes see; name one as the `workdir` of cluster {cell.cluster.name}"
    for path, mount in settings.options.get("mounts", {}).items():
        if "host-path" not in mount:
            yield f"the mount at {path} needs Kubernetes; {where} can mount only a `host-path`"
        elif not cell.node_type.container and (mount["host-path"] != path or len(mount) > 1):
            yield f"the mount at {path} needs a container; add `container: true` to {where}, or use the host's own path"
