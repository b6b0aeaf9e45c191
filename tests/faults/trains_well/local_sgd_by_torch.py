"""torch's own post-local SGD, which averages the weights every fifth step."""

import small_job as job
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
model, optimizer = job.build()
state = local.PostLocalSGDState(None, None, 10, post_local_gradient_allreduce=False)
model.register_comm_hook(state, local.post_localSGD_hook)
job.train(model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(5, warmup_steps=10)), 63)
job.finish()
