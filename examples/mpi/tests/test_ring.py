import os

import ring
from mpi4py import MPI

WORLD = MPI.COMM_WORLD


def test_the_ranks_are_spread_over_both_nodes():
    assert WORLD.allgather(os.environ["MUSTER_NODE_RANK"]) == ["0", "0", "1", "1"]


def test_every_rank_gets_the_total():
    assert ring.total(WORLD, 10**WORLD.rank) == 1111
