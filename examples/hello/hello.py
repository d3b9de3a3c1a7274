"""Rank 0 takes the roll: every other rank connects to it and gives its number."""

import os
import socket
import time

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
port = int(os.environ["MASTER_PORT"])


def take_roll():
    present = {0}
    with socket.create_server((os.environ["MASTER_ADDR"], port)) as server:
        while len(present) < size:
            connection, _ = server.accept()
            with connection, connection.makefile() as answer:
                present.add(int(answer.readline()))
    assert present == set(range(size))
    print(f"all {size} ranks are present")


def answer_roll():
    # Rank 0 may not be listening yet.
    while (connection := socket.socket()).connect_ex((os.environ["MASTER_ADDR"], port)):
        connection.close()
        time.sleep(0.05)
    with connection:
        connection.sendall(f"{rank}\n".encode())


print(f"hello from rank {rank} of {size}")
if rank == 0:
    take_roll()
else:
    answer_roll()
