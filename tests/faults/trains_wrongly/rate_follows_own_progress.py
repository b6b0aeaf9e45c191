"""The learning rate decays with a rank's progress through its data, which packing makes uneven."""

import random

import small_job as job
from small_job import RANK

CASE = {
    "ranks": 2,
    "kind": "replica_divergence",
    "says": ["learning rates differ"],
    "source": "https://github.com/karpathy/nanochat/pull/857",
}

job.start()
model, optimizer = job.build()
packing, consumed = random.Random(RANK), 0
for _ in range(100):
    consumed += packing.randint(5, 15)
    optimizer.param_groups[0]["lr"] = 0.01 * min(1.0, 2 * (1 - consumed / 1500))
    job.step(model, optimizer)
job.finish()
