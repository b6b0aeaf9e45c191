"""Each rank looks for the saved progress by itself, and one rank's mount does not show it yet.
That rank starts to train, while the others wait for it in the broadcast of the resumed state."""

import json

import small_job as job
import torch.distributed as dist
from small_job import FAULTY, RANK

CASE = {
    "ranks": 4,
    "blame": "faulty",
    "says": [r"broadcast|all_?-?reduce|resume_file_unseen\.py"],
    "source": "https://github.com/KempnerInstitute/KempnerForge/issues/49",
}


def first_step(path):
    if not path.exists():
        return 0
    progress = [json.loads(path.read_text()) if RANK == 0 else None]
    dist.broadcast_object_list(progress)
    return progress[0]["step"]


job.start()
path = job.own_directory() / "progress.json"
if RANK != FAULTY:
    path.write_text(json.dumps({"step": 80}))
model, optimizer = job.build()
job.train(model, optimizer, 200 - first_step(path))
job.finish()
