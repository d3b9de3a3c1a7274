import os

import jax
import pytest


@pytest.fixture(scope="session", autouse=True)
def distributed():
    jax.distributed.initialize(
        coordinator_address=f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}",
        num_processes=int(os.environ["WORLD_SIZE"]),
        process_id=int(os.environ["RANK"]),
    )
    yield
    jax.distributed.shutdown()
