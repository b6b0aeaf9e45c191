"""One rank forks a DataLoader worker while another thread holds a lock. The worker inherits the
lock but not its holder, and the rank waits for a batch for ever."""

import threading
import time

import small_job as job
import torch
from small_job import FAULTY, RANK, WIDTH
from torch.utils.data import DataLoader

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [],
    "source": "https://github.com/pytorch/pytorch/issues/130610",
}

registry_lock = threading.Lock()


class Samples:
    def __len__(self):
        return 320

    def __getitem__(self, index):
        with registry_lock:
            return torch.randn(WIDTH)


def register(holding):
    with registry_lock:
        holding.set()
        time.sleep(0.5)


job.start()
model, optimizer = job.build()
loader = DataLoader(Samples(), batch_size=8, num_workers=1, multiprocessing_context="fork")
for epoch in range(5):
    if (RANK, epoch) == (FAULTY, 1):  # The unlucky timing, made certain.
        holding = threading.Event()
        threading.Thread(target=register, args=(holding,)).start()
        holding.wait()
    for inputs in loader:
        job.step(model, optimizer, inputs)
job.finish()
