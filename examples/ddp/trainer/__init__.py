"""Fits a line, with each rank seeing only its own part of the data."""

import torch
from torch.nn.parallel import DistributedDataParallel

SLOPE, INTERCEPT = 3.0, -1.0


def shard(rank, dtype):
    """Rank 0 gets the negative inputs, and the others the positive ones."""
    inputs = torch.linspace(-1, 0, 16, dtype=dtype).unsqueeze(1)
    if rank > 0:
        inputs = inputs + rank
    return inputs, SLOPE * inputs + INTERCEPT


def train(rank, optimizer_name, dtype, steps=150):
    model = DistributedDataParallel(torch.nn.Linear(1, 1, dtype=dtype))
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=0.2)
    inputs, targets = shard(rank, dtype)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model.module.weight.item(), model.module.bias.item()
