"""A compiled DDP model whose gradients are reduced in half precision."""

import small_job as job
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build(gradient_as_bucket_view=True)
model.register_comm_hook(None, fp16_compress_hook)
job.train(torch.compile(model, backend="aot_eager"), optimizer, 60)
job.finish()
