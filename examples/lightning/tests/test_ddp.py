import os

import lightning
import pytest
import torch
from line_fit import LineFit

DEVICES = int(os.environ.get("DEVICES_PER_NODE", "1"))
EPOCHS = 10


def test_every_rank_learns_the_same_line():
    model = LineFit()
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", num_nodes=2, devices=DEVICES, max_epochs=EPOCHS, barebones=True
    )
    trainer.fit(model)

    assert trainer.world_size == 2 * DEVICES
    assert model.samples_seen == EPOCHS * 64 // trainer.world_size
    slopes = model.all_gather(model.line.weight.detach()).flatten()
    assert torch.all(slopes == slopes[0])
    assert slopes[0].item() == pytest.approx(3, abs=0.1)
