"""Alone, the two ranks would learn 2 and 4."""

import os
import socket

import torch
import torch.distributed as dist
from trainer import fit

on_gpu = torch.cuda.is_available() and "KUBERNETES_SERVICE_HOST" in os.environ  # in a rehearsal, ranks would share one
dist.init_process_group("nccl" if on_gpu else "gloo")
weight = fit("cuda" if on_gpu else "cpu")
print(f"rank {dist.get_rank()} of {dist.get_world_size()} on {socket.gethostname()} learnt {weight:.2f}")
assert abs(weight - 3) < 0.01
dist.destroy_process_group()
