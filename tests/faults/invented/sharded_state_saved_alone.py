"""One of two ranks gathers a sharded model's full state."""

import small_job as job
from small_job import FAULTY, RANK, WORLD
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

CASE = {"ranks": 2, "blame": "faulty", "says": ["alone"]}

job.start()
model = fully_shard(job.network(), mesh=init_device_mesh(job.DEVICE, (WORLD,)))
job.train(model, job.sgd(model), 10)
if RANK == FAULTY:
    state = {name: value.full_tensor() for name, value in model.state_dict().items()}
job.finish()
