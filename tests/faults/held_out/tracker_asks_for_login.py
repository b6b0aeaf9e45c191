"""One rank has no key for the experiment tracker, which asks for one on a terminal that nobody
watches. The others wait for it while they wrap the model."""

import os

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": [r"tracker_asks_for_login\.py"],
    "source": "https://github.com/wandb/wandb/issues/592",
}


def log_in(key_file):
    if key_file.exists():
        return key_file.read_text()
    return input("tracker: not logged in, type a key or leave empty to stay offline: ")


# An idle terminal, whatever the launcher's own input is.
keyboard, terminal = os.openpty()
os.dup2(terminal, 0)

job.start()
key_file = job.own_directory() / "tracker-key"
if RANK != FAULTY:
    key_file.write_text("placeholder")
log_in(key_file)
model, optimizer = job.build()
job.train(model, optimizer, 200)
job.finish()
