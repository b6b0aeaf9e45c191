"""Each rank trains its own expert outside DDP. The experts start from one seed."""

import small_job as job
import torch
from small_job import RANK
from torch.distributed.nn.functional import all_to_all_single

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
(trunk, _), expert = job.build(), job.network()
optimizer = torch.optim.SGD([*trunk.parameters(), *expert.parameters()], lr=0.01)
torch.manual_seed(RANK)
for _ in range(60):
    tokens = trunk(job.batch())
    routed = all_to_all_single(torch.empty_like(tokens), tokens)
    job.update(optimizer, expert(routed).square().mean())
job.finish()
