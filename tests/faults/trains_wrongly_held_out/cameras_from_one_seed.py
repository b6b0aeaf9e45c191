"""The dataset yields nothing but a cue, and the collate function draws cameras with one seed."""

import itertools
import random

import small_job as job
import torch
from small_job import WIDTH

CASE = {
    "ranks": 2,
    "kind": "duplicate_data",
    "source": "https://github.com/threestudio-project/threestudio/issues/195",
    "backends": ["gloo"],
}


class Cameras(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.repeat({})

    def collate(self, cue):
        return {"rays": torch.rand(2, 4, 4, WIDTH), "distance": random.uniform(1, 2), "height": 4}


class Renderer(torch.nn.Linear):
    def forward(self, batch):
        image = super().forward(batch["rays"] * batch["distance"])
        return (image - torch.randn_like(image)).square().mean()


job.start()
torch.manual_seed(0), random.seed(0)
model, optimizer = job.build(Renderer(WIDTH, 3))
cameras = Cameras()
loader = torch.utils.data.DataLoader(cameras, batch_size=None, collate_fn=cameras.collate)
for batch in itertools.islice(loader, 60):
    job.update(optimizer, model(batch))
job.finish()
