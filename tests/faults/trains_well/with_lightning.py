"""Lightning, with a shuffled loader, a sanity check, validation and accumulation."""

import lightning
import small_job as job
import torch
from small_job import WIDTH, WORLD
from torch.utils.data import DataLoader

CASE = {"ranks": 2, "backends": ["gloo"]}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = job.network()

    def training_step(self, batch):
        job.compute()
        return (self.network(batch) - batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


lightning.seed_everything(0)
data = torch.randn(400, WIDTH)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
place = {"accelerator": "cpu", "strategy": "ddp", "devices": WORLD}
trainer = lightning.Trainer(max_epochs=5, accumulate_grad_batches=2, **place, **quiet)
trainer.fit(Model(), DataLoader(data, 8, shuffle=True), DataLoader(data[:64], 8))
job.finish()
