"""Training runs in the handler of a missing checkpoint. Much later, one rank stops."""

import time

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {"ranks": 2, "blame": "faulty", "says": [r"^no progress(?!.*FileNotFound)"]}

job.start()
model, optimizer = job.build()
try:
    model.load_state_dict(torch.load("absent.pt"))
except FileNotFoundError:
    job.train(model, optimizer, 10)
    if RANK == FAULTY:
        time.sleep(600)
    job.train(model, optimizer, 10)
