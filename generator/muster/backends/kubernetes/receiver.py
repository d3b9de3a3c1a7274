"""Runs in a container as `python -c`, before the agent is there: Python 3.9 and the standard library only.

It says "hungry" and reads a JSON line (size, sha256, spec) and the payload, unless it has had them. Then it says "fed",
and becomes the command in its arguments.
"""

import os
import sys


def say(word: bytes) -> None:
    os.write(1, word + b"\n")


def receive(root: str) -> None:
    import fcntl
    import hashlib
    import json
    import shutil
    import tarfile
    import tempfile

    say(b"hungry")
    order = json.loads(sys.stdin.buffer.readline())
    checksum, left = hashlib.sha256(), order["size"]

    class Checked:
        def read(self, size: int) -> bytes:
            nonlocal left
            block = sys.stdin.buffer.read(min(size, left))
            left -= len(block)
            checksum.update(block)
            return block

    # A receiver whose stream was cut may still be alive, so each one unpacks on its own.
    staging = tempfile.mkdtemp(prefix=".incoming-", dir=root)
    try:
        with tarfile.open(fileobj=Checked(), mode="r|*", bufsize=1 << 16) as archive:  # type: ignore[call-overload]
            archive.copybufsize = 1 << 20
            archive.extraction_filter = lambda member, path: member
            archive.chown = lambda *arguments, **options: None
            archive.extractall(staging)
        while Checked().read(1 << 16):
            pass
        if checksum.hexdigest() != order["sha256"]:
            sys.exit("the checkout was damaged on its way")
        unpacked = os.listdir(staging)
        with open(os.open(f"{staging}/spec.json", os.O_WRONLY | os.O_CREAT, 0o600), "w", encoding="utf-8") as spec:
            spec.write(order["spec"])
        with open(f"{root}/.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(f"{root}/.fed"):
                for name in [*unpacked, "spec.json"]:
                    os.rename(f"{staging}/{name}", f"{root}/{name}")
                open(f"{root}/.fed", "w").close()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


if __name__ == "__main__":
    if not os.path.exists(f"{sys.argv[1]}/.fed"):
        receive(sys.argv[1])
    say(b"fed")
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
