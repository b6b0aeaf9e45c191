"""Lightning adds a sampler only to a map-style dataset, so every rank reads the whole stream."""

import lightning
import small_job as job
import torch
from small_job import WIDTH, WORLD

CASE = {
    "ranks": 2,
    "kind": "duplicate_data",
    "says": ["ranks 0-1"],
    "source": "https://github.com/Lightning-AI/pytorch-lightning/issues/15734",
    "backends": ["gloo"],
}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        for row in torch.randn(400, WIDTH, generator=torch.Generator().manual_seed(0)):
            yield {"features": row, "label": row.sum()}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Sequential(job.network(), torch.nn.Dropout(0.1))

    def training_step(self, batch):
        job.compute()
        return (self.network(batch["features"]).mean(1) - batch["label"]).square().mean()

    def configure_optimizers(self):
        return job.sgd(self)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", devices=WORLD, max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(Stream(), batch_size=8))
job.finish()
