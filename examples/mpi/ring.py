"""Adds up the ranks' values by passing the sum around a ring."""


def total(comm, value):
    following, preceding = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    if comm.rank == 0:
        comm.send(value, following)
        result = comm.recv(source=preceding)
    else:
        comm.send(comm.recv(source=preceding) + value, following)
        result = None
    return comm.bcast(result)
