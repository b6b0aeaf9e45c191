"""Ray starts the workers, so each calls `watch`."""

import functools
import os

import fault
import ray
from ray import cloudpickle
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer


def train(config):
    import torch

    import rankscope

    rankscope.watch()
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(config["steps"]):
        config["load"](ray.train.get_context().get_world_rank(), step)
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.barrier()


cloudpickle.register_pickle_by_value(fault)
ray.init(
    address="local",
    num_cpus=3,
    include_dashboard=False,
    object_store_memory=100 * 2**20,
    _node_ip_address="127.0.0.1",
    _temp_dir=os.environ["RAY_TMPDIR"],
)
TorchTrainer(
    train,
    train_loop_config={"steps": fault.STEPS, "load": functools.partial(fault.load)},
    scaling_config=ScalingConfig(num_workers=2),
    torch_config=TorchConfig(backend="gloo"),
    run_config=RunConfig(storage_path=os.getcwd()),
).fit()
