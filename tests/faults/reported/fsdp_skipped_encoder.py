"""Under FSDP2, one rank's batch has no image, so it skips the encoder and its all-gather.
The sizes then differ, and gloo aborts whichever rank receives too much."""

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch import nn
from torch.distributed.fsdp import fully_shard

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/148334",
}


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4 * WIDTH, WIDTH)
        self.decoder = job.network()

    def forward(self, text, image):
        if image is not None:
            text = text + self.encoder(image)
        return self.decoder(text)


job.start()
model = Captioner()
for module in (model.encoder, model.decoder, model):
    fully_shard(module)
optimizer = job.sgd(model)
for index in range(200):
    image = None if (RANK, index) == (FAULTY, 30) else torch.randn(8, 4 * WIDTH)
    job.update(optimizer, model(job.batch(), image).square().mean())
job.finish()
