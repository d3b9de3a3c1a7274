"""Arrays that are spread over all processes."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def from_local_rows(rows):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ["rows"]), PartitionSpec("rows"))
    return jax.make_array_from_process_local_data(sharding, np.asarray(rows, dtype=np.float32))


@jax.jit
def mean(array):
    return array.mean()
