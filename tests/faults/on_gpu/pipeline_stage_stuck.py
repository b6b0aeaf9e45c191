"""One stage of torch's own pipeline stops. Its sends and receives go in batches."""

import time

import small_job as job
import torch
from small_job import FAULTY, RANK, WORLD
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

CASE = {"ranks": 3, "backends": ["nccl"], "blame": "faulty", "says": ["pipeline_stage_stuck.py"]}

job.start()
model, batch = job.network(), job.batch()
optimizer, stage = job.sgd(model), PipelineStage(model, RANK, WORLD, batch.device)
schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
for index in range(30):
    time.sleep(600 * ((RANK, index) == (FAULTY, 5)))
    schedule.step(*[batch][: RANK == 0], target=batch if RANK == WORLD - 1 else None)
    optimizer.step()
    torch.cuda.synchronize()
job.finish()
