"""A learner and two rollout workers, as Ray actors with no process group. Worker 1 is slow."""

import os
import time

import ray
import torch

import rankscope


@ray.remote
class Rollouts:
    def __init__(self, rank):
        rankscope.watch(role="rollout", rank=rank, world_size=2)
        self.model, self.took_s = torch.nn.Linear(8, 8), 0.2 if rank == 1 else 0.02

    def generate(self):
        with torch.no_grad():
            time.sleep(self.took_s)
            return self.model(torch.randn(4, 8))


@ray.remote
class Learner:
    def train(self, workers, steps):
        with rankscope.watch(role="learner"):
            model = torch.nn.Linear(8, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(steps):
                batches = ray.get([each.generate.remote() for each in workers])
                model(torch.cat(batches)).square().mean().backward()
                optimizer.step()


ray.init(
    address="local",
    num_cpus=3,
    include_dashboard=False,
    object_store_memory=100 * 2**20,
    _node_ip_address="127.0.0.1",
    _temp_dir=os.environ["RAY_TMPDIR"],
)
workers, learner = [Rollouts.remote(rank) for rank in range(2)], Learner.remote()
ray.get([each.generate.remote() for each in workers])
ray.get(learner.train.remote(workers, 100))
