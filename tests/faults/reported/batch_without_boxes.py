"""One rank draws a batch with no objects, so its box head gets no gradient.
It skips the all-reduce that the others wait in, and DDP raises in its next forward pass."""

import small_job as job
from small_job import FAULTY, RANK, WIDTH
from torch import nn

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["Expected to have finished reduction"],
    "source": "https://github.com/ultralytics/ultralytics/pull/26012",
}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes = nn.Linear(WIDTH, 2)
        self.boxes = nn.Linear(WIDTH, 4)

    def forward(self, images):
        return self.classes(images), self.boxes(images)


job.start()
model, optimizer = job.build(Detector())
for index in range(200):
    objects = 0 if (RANK, index) == (FAULTY, 40) else 3
    scores, boxes = model(job.batch())
    loss = scores.square().mean()
    if objects:
        loss = loss + boxes[:objects].abs().mean()
    job.update(optimizer, loss)
job.finish()
