"""Data-parallel gradient descent over plain sockets, so that the example needs no PyTorch."""

import os
import socket
import time
from functools import cache

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_PORT = int(os.environ["MASTER_PORT"])


@cache
def _peers():
    if RANK == 0:
        with socket.create_server(("", _PORT)) as server:
            return [server.accept()[0].makefile("rw") for _ in range(SIZE - 1)]
    while True:
        try:
            return [socket.create_connection((os.environ["MASTER_ADDR"], _PORT)).makefile("rw")]
        except OSError:  # rank 0 is not there yet
            time.sleep(0.05)


def average(value):
    if RANK == 0:
        value = (value + sum(float(peer.readline()) for peer in _peers())) / SIZE
    for peer in _peers():
        print(value, file=peer, flush=True)
    if RANK != 0:
        value = float(_peers()[0].readline())
    return value


def fit(target, steps):
    weight = 0.0
    for _ in range(steps):
        weight -= 0.5 * average(weight - target)
    return weight
