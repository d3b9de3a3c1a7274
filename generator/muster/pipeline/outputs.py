"""The files that `prepare` makes. They travel through the cluster, which is all that the lanes of a re-run share."""

from __future__ import annotations

import base64
import io
import tarfile
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from muster.agent.reasons import Reason
from muster.config.paths import matching, normalise
from muster.errors import InfrastructureError
from muster.kube.client import Client
from muster.kube.resources import SECRETS, Object
from muster.pipeline.anchor import secret_of
from muster.pipeline.scripts import StepFailed
from muster.steps.retrying import patiently

MOST_BYTES = 64 << 20
# A Secret holds 1 MiB.
_PART_BYTES = 1_000_000


def files_of(root: Path, patterns: Iterable[str]) -> list[Path]:
    """Relative to `root`."""
    found = (root / name for pattern in patterns for name in matching(root, normalise(pattern)))
    within = (each for path in found for each in (path.rglob("*") if path.is_dir() else [path]))
    return sorted({path.relative_to(root) for path in within if path.is_file()})


def store(client: Client, owner: Object, prefix: str, root: Path, files: list[Path]) -> list[str]:
    """Returns the names of the Secrets."""
    if not files:
        return []
    with tempfile.TemporaryFile() as packed:
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6, dereference=True) as archive:
            for file in files:
                archive.add(root / file, file.as_posix())
        if packed.tell() > MOST_BYTES:
            message = f"the outputs of `prepare` are over {MOST_BYTES >> 20} MiB compressed; put them in an image"
            raise StepFailed(Reason.PREPARE, message)
        packed.seek(0)
        names: list[str] = []
        while part := packed.read(_PART_BYTES):
            names.append(f"{prefix}-{len(names)}")
            patiently(partial(client.ensure, secret_of(owner, names[-1], {"part": part})))
    return names


def fetch(client: Client, names: list[str], root: Path) -> None:
    """Lanes may share a checkout, so a file is replaced whole, and only if it differs."""
    if not names:
        return
    with tarfile.open(fileobj=io.BytesIO(b"".join(_part(client, name) for name in names))) as archive:
        for member in archive:
            content = archive.extractfile(member) if member.isfile() else None
            target = root / normalise(member.name)
            data = content.read() if content else None
            if data is None or (target.is_file() and target.read_bytes() == data):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=target.parent, prefix=".", delete=False) as draft:
                draft.write(data)
            Path(draft.name).chmod(member.mode & 0o777)
            Path(draft.name).replace(target)


def _part(client: Client, name: str) -> bytes:
    if secret := patiently(partial(client.get, SECRETS, name)):
        return base64.b64decode(secret["data"]["part"])
    raise InfrastructureError(Reason.PROVIDER, f"the Secret {name}, which holds outputs of `prepare`, was deleted")
