"""A model that learns y = 3x + 1."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class LineFit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)
        self.samples_seen = 0

    def train_dataloader(self):
        x = torch.linspace(-1, 1, 64).unsqueeze(1)
        return DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8)

    def training_step(self, batch):
        x, y = batch
        self.samples_seen += len(x)
        return torch.nn.functional.mse_loss(self.line(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)
