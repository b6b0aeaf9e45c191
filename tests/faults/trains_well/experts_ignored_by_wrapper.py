"""DDP is told to ignore the expert, which starts equal on all ranks and then is each rank's own."""

import small_job as job
import torch
from small_job import RANK
from torch.nn.parallel import DistributedDataParallel

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
torch.manual_seed(0)
network = job.network()
DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["2.weight", "2.bias"])
torch.manual_seed(RANK)
job.train(*job.build(network), 60)
job.finish()
