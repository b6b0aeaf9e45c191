"""A further argument is the strategy."""

import sys

import fault
import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, index):
        fault.load(self.global_rank, index)
        loss = self.layer(batch).square().mean()
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.layer(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[3] if sys.argv[3:] else "ddp",
        max_epochs=1,
        log_every_n_steps=5,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(torch.ones(2 * fault.STEPS, 8)), DataLoader(torch.ones(4, 8)))
    print("callback_metrics", float(trainer.callback_metrics["val_loss"]))
