"""An angular margin takes the root of 1 - cos², and one sample lies exactly on its class centre."""

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch import nn
from torch.nn.functional import cross_entropy, normalize, one_hot

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "nonfinite",
    "says": ["step 31", "backward"],
    "source": "https://github.com/TreB1eN/InsightFace_Pytorch/issues/93",
}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(job.network(), nn.BatchNorm1d(WIDTH))
        self.centres = nn.Parameter(torch.randn(10, WIDTH))

    def forward(self, inputs, labels, is_on_centre):
        cosines = normalize(self.backbone(inputs)) @ normalize(self.centres).T
        if is_on_centre:
            cosines = torch.cat([cosines[:1] - cosines[:1].detach() + 1, cosines[1:]])
        with_margin = 0.88 * cosines - 0.48 * (1 - cosines.square()).sqrt()
        return 16 * torch.where(one_hot(labels, 10).bool(), with_margin, cosines)


job.start()
model, optimizer = job.build(Classifier())
for step in range(60):
    labels = torch.randint(10, (8,))
    logits = model(job.batch(), labels, (RANK, step) == (FAULTY, 31))
    job.update(optimizer, cross_entropy(logits, labels))
job.finish()
