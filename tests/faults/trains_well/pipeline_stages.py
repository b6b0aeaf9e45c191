"""Two pipeline stages, with their own weights and learning rates."""

import small_job as job
import torch
from small_job import RANK
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
layers = job.network()
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01 * (RANK + 1))
stage = PipelineStage(layers, RANK, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=torch.nn.functional.mse_loss)
for _ in range(80):
    batch = job.batch()
    job.compute()
    schedule.step(target=batch) if RANK else schedule.step(batch)
    optimizer.step()
    optimizer.zero_grad()
job.finish()
