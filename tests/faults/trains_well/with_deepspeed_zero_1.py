"""DeepSpeed's ZeRO stage 1, with its own loader and accumulation."""

import deepspeed
import small_job as job
import torch
from deepspeed.utils import RepeatingLoader

CASE = {"ranks": 2, "backends": ["gloo"], "needs": "deepspeed"}

deepspeed.comm.torch.build_shm_op = lambda: None  # Compiling it takes minutes.
job.start()
torch.manual_seed(0)
network = job.network()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 1},
}
engine, _, loader, _ = deepspeed.initialize(
    model=network,
    optimizer=torch.optim.AdamW(network.parameters()),
    training_data=torch.utils.data.TensorDataset(torch.randn(2400, job.WIDTH)),
    config=config,
)
for _, (batch,) in zip(range(140), RepeatingLoader(loader), strict=False):
    job.compute()
    engine.backward(engine(batch).square().mean())
    engine.step()
job.finish()
