"""A killed run left a lock file in one rank's extension cache. That rank waits for it to go
and never reaches init_process_group."""

import time

import small_job as job
from small_job import FAULTY, RANK
from torch.utils.file_baton import FileBaton

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/189245",
}


def load_extension(cache):
    """Take turns as cpp_extension.load does, which would need a compiler."""
    baton = FileBaton(cache / "lock")
    if baton.try_acquire():
        time.sleep(0.2)
        baton.release()
    else:
        baton.wait()


cache = job.own_directory()
if RANK == FAULTY:
    (cache / "lock").touch()
load_extension(cache)
job.start()
job.train(*job.build(), 200)
job.finish()
