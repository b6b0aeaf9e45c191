"""The adapters are wrapped in DDP, but the base model calls them, so the wrapper never runs."""

import small_job as job
from small_job import WIDTH
from torch import nn

CASE = {
    "ranks": 2,
    "kind": "replica_divergence",
    "says": ["around the DDP wrapper"],
    "source": "https://github.com/kohya-ss/sd-scripts/pull/989",
}

job.start()
base = job.network().requires_grad_(False)
adapter = nn.Sequential(nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))
plain_forward = base[0].forward
base[0].forward = lambda inputs: plain_forward(inputs) + adapter(inputs)
wrapped, optimizer = job.build(adapter)
job.train(base, optimizer, 60)
job.finish()
