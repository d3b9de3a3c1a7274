"""Receives the payload on a node. In a container it runs as `python -c`, so it imports nothing of the agent.

It says "hungry" and reads a JSON line (size, sha256, spec, token) and the payload, unless it has had them. Then it says
"fed", and becomes the command in its arguments. If the line names a `peer`, the payload comes from there, with a dot
now and then as a sign of life. If it says `share`, "fed" is followed by the port on which peers can have it.
"""

import os
import sys
from io import BufferedRandom

_SHARING_SECONDS = 600


def say(word: bytes) -> None:
    os.write(1, word + b"\n")


def receive(root: str) -> bytes:
    """Unpacks the payload into `root`, and returns the word for the runner."""
    import fcntl
    import hashlib
    import json
    import shutil
    import socket
    import tarfile
    import tempfile
    import time

    say(b"hungry")
    order = json.loads(sys.stdin.buffer.readline())
    checksum, left, token = hashlib.sha256(), order["size"], order["token"].encode() + b"\n"
    source, last_sign = sys.stdin.buffer, time.monotonic()
    if "peer" in order:
        peer = socket.create_connection(tuple(order["peer"]), timeout=5)
        peer.sendall(token)
        source = peer.makefile("rb")
    copy = tempfile.TemporaryFile(dir=root) if "share" in order else None  # noqa: SIM115

    class Checked:
        """Reads the payload and no further, and adds it to the checksum."""

        def read(self, size: int) -> bytes:
            nonlocal left, last_sign
            block = source.read(min(size, left))
            left -= len(block)
            checksum.update(block)
            if copy:
                copy.write(block)
            if "peer" in order and time.monotonic() - last_sign > 1:
                last_sign = time.monotonic()
                os.write(1, b".")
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
    return b"fed %d" % share(copy, token) if copy else b"fed"


def share(payload: BufferedRandom, token: bytes) -> int:
    """Forks a server for whoever knows the job's token, and returns its port."""
    import contextlib
    import hmac
    import socket
    import threading

    def send(peer: socket.socket) -> None:
        with peer, contextlib.suppress(OSError):
            peer.settimeout(60)
            if hmac.compare_digest(peer.makefile("rb").readline(len(token)), token):
                peer.sendfile(payload)

    payload.flush()
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", 0), family=family, backlog=1024, dualstack_ipv6=both)
    if os.fork():
        return int(listener.getsockname()[1])
    try:
        os.setsid()
        os.closerange(0, 3)
        listener.settimeout(_SHARING_SECONDS)
        while True:
            threading.Thread(target=send, args=(listener.accept()[0],)).start()
    finally:
        os._exit(0)


if __name__ == "__main__":
    say(b"fed" if os.path.exists(f"{sys.argv[1]}/.fed") else receive(sys.argv[1]))
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
