"""A Lightning module that returns a bare optimizer."""

import lightning
import torch


def modules(package):
    """Lightning's two packages do not accept each other's classes."""

    class Bare(package.LightningModule):
        """An epoch has 10 batches."""

        def __init__(self, lr: float = 1.0):
            super().__init__()
            self.lr, self.layer, self.batches = lr, torch.nn.Linear(1, 1), []
            torch.nn.init.ones_(self.layer.weight), torch.nn.init.ones_(self.layer.bias)

        def training_step(self, batch):
            self.batches.append(batch.flatten()[0].item())
            return self.layer(torch.ones(1)).square().sum()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(20.0), batch_size=2)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.lr)

    return Bare


class Bare(modules(lightning)):
    pass
