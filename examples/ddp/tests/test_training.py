import os

import pytest
import torch
import torch.distributed as dist
import trainer


@pytest.fixture
def rank():
    dist.init_process_group("gloo")
    yield dist.get_rank()
    dist.destroy_process_group()


def test_every_rank_learns_the_same_line(rank):
    line = trainer.train(rank, os.environ["OPTIMIZER"], getattr(torch, os.environ["DTYPE"]))
    print(f"rank {rank} learnt y = {line[0]:.1f}x {line[1]:+.1f}")

    lines = [None] * dist.get_world_size()
    dist.all_gather_object(lines, line)
    assert set(lines) == {line}
    assert line == pytest.approx((trainer.SLOPE, trainer.INTERCEPT), abs=0.04)
