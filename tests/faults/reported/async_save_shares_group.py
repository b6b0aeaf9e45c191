"""The thread of async_save gathers objects on the group that the main thread also uses.
The two race, so the ranks soon issue their collectives in different orders."""

import small_job as job
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

CASE = {
    "ranks": 2,
    "backends": ["gloo"],
    "blame": None,
    "says": [],
    "source": "https://github.com/KempnerInstitute/KempnerForge/issues/104",
}

job.start()
model, optimizer = job.build()
directory = job.shared_directory()
job.train(model, optimizer, 30)
for index in range(100):
    saving = dcp.async_save(model.state_dict(), checkpoint_id=directory / f"step-{index}")
    dist.barrier()
    job.train(model, optimizer, 5)
    saving.result()
job.finish()
