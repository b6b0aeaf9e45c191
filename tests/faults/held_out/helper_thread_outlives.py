"""Every rank hands its reductions to a thread that loops for ever and is no daemon.
Training ends well, but no process can exit."""

import queue
import threading

import small_job as job
import torch.distributed as dist
from small_job import WORLD

CASE = {
    "ranks": 2,
    "blame": None,
    "says": ["thread|shut(ting)? ?down|exit"],
    "source": "https://github.com/pytorch/pytorch/issues/2520",
}


def average(gradients):
    while True:
        gradient = gradients.get()
        dist.all_reduce(gradient)
        gradient /= WORLD
        gradients.task_done()


job.start()
model = job.network()
optimizer = job.sgd(model)
gradients = queue.Queue()
threading.Thread(target=average, args=(gradients,)).start()
for _ in range(60):
    job.compute()
    model(job.batch()).square().mean().backward()
    for parameter in model.parameters():
        gradients.put(parameter.grad)
    gradients.join()
    optimizer.step()
    optimizer.zero_grad()
job.finish()
