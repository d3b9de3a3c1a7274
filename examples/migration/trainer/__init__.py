"""Fits one weight to targets that are spread over the ranks."""

import torch
import torch.distributed as dist


def target() -> float:
    if dist.get_rank() == 0:
        return 2.0
    return 4.0


def fit(device: str) -> float:
    weight = torch.zeros(1, device=device, requires_grad=True)
    for _ in range(30):
        (gradient,) = torch.autograd.grad((weight - target()).square().sum(), weight)
        dist.all_reduce(gradient)
        weight.data -= 0.25 * gradient / dist.get_world_size()
    return weight.item()
