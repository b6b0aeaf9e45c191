"""Early stopping reads an accuracy that was never reduced, so one rank alone leaves the loop
and waits in the closing barrier while the others train on."""

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["barrier"],
    "source": "https://github.com/Lightning-AI/pytorch-lightning/issues/379",
}


def validate(epoch):
    return 0.7 + 0.02 * epoch + (0.15 if RANK == FAULTY else 0)


job.start()
model, optimizer = job.build()
for epoch in range(10):
    job.train(model, optimizer, 15)
    if validate(epoch) > 0.9:
        break
job.finish()
