"""Metrics are averaged key by key, and one rank alone has met a rare class. It reduces one key
more than the others, which have gone on to broadcast the checkpoint's name."""

import small_job as job
import torch
import torch.distributed as dist
from small_job import FAULTY, RANK, WORLD

CASE = {
    "ranks": 4,
    "blame": "faulty",
    "says": [r"all_?-?reduce|extra_logged_key\.py", "one more"],
    "source": "https://github.com/Lightning-AI/pytorch-lightning/issues/19106",
}


def averaged(metrics):
    means = {}
    for key, value in metrics.items():
        total = torch.tensor(value)
        dist.all_reduce(total)
        means[key] = total.item() / WORLD
    return means


job.start()
model, optimizer = job.build()
for epoch in range(8):
    job.train(model, optimizer, 20)
    classes = ["car", "bicycle"]
    if (RANK, epoch) == (FAULTY, 2):
        classes.append("tram")
    means = averaged({f"recall/{name}": torch.rand(()).item() for name in classes})
    names = [f"epoch-{epoch}-{means['recall/car']:.2f}.pt"]
    dist.broadcast_object_list(names)
job.finish()
