"""One rank's checkpoint reader fails before the barrier that ends its download. The loader holds
the error back to gather it from all ranks, but the others are in that barrier."""

import shutil

import small_job as job
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [r"FileNotFoundError|No such file|all_?gather|reader_error_held_back\.py"],
    "source": "https://github.com/pytorch/pytorch/issues/122529",
}


class StagingReader(dcp.FileSystemReader):
    def __init__(self, path, mount):
        super().__init__(path)
        self.mount = mount

    def read_data(self, plan, planner):
        self.path = shutil.copytree(self.mount, job.own_directory() / "staged")
        dist.barrier()
        return super().read_data(plan, planner)


job.start()
model, optimizer = job.build()
best = job.shared_directory() / "best"
job.train(model, optimizer, 40)
dcp.save(model.state_dict(), checkpoint_id=best)
mount = job.own_directory() / "bucket"
if RANK != FAULTY:
    mount.symlink_to(best)
job.train(model, optimizer, 20)
state = model.state_dict()
dcp.load(state, storage_reader=StagingReader(best, mount))
model.load_state_dict(state)
job.train(model, optimizer, 100)
job.finish()
