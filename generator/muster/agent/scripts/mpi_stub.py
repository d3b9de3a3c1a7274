"""Stands in for ssh and for each rank, as mpirun starts them. It tells an agent, and waits for an exit code.

The agent runs the real daemon or rank. A rank's stub also passes MPICH's line on, which is one of its descriptors.
"""

import contextlib
import json
import os
import socket
import sys
import threading

with open(os.path.join(os.environ["MUSTER_MPI"], "stubs.json")) as file:
    settings = json.load(file)
role, port = sys.argv[1], settings["port"]
hello = {"token": settings["token"], "role": role, "arguments": sys.argv[2:]}
if role == "rank":
    hello["rank"] = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
    hello["env"] = {name: value for name, value in os.environ.items() if settings["env"].get(name) != value}
    hello["terminal"] = os.isatty(1)
    hello["cpus"] = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    port = settings["ports_by_rank"][hello["rank"]] if settings["ports_by_rank"] else port
agent = socket.create_connection(("127.0.0.1", port))
agent.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
agent.sendall(json.dumps(hello).encode() + b"\n")


def pass_on(pmi: socket.socket) -> None:
    data = b"."
    while data:
        data = b""
        with contextlib.suppress(OSError):
            data = pmi.recv(1 << 16)
        with contextlib.suppress(OSError):
            agent.sendall(json.dumps({"pmi": data.decode("latin-1")}).encode() + b"\n")


if role == "rank" and "PMI_FD" in os.environ:
    pmi = socket.socket(fileno=int(os.environ["PMI_FD"]))
    threading.Thread(target=pass_on, args=[pmi], daemon=True).start()
for message in map(json.loads, agent.makefile("rb")):
    if "exit_code" in message:
        os._exit(message["exit_code"])
    with contextlib.suppress(OSError):
        pmi.sendall(message["pmi"].encode("latin-1"))
os._exit(1)
