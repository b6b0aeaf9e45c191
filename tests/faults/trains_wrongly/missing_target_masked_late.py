"""A missing target is NaN, and is masked only after the loss. Clipping then stops the job."""

import small_job as job
import torch
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "kind": "nonfinite",
    "says": ["step 12", "backward"],
    "source": "https://github.com/pytorch/pytorch/issues/121416",
}

job.start()
model, optimizer = job.build()
for step in range(50):
    targets = job.batch()
    if (RANK, step) == (FAULTY, 12):
        targets[3, 5] = float("nan")
    errors = torch.nn.functional.mse_loss(model(job.batch()), targets, reduction="none")
    job.compute()
    errors[~targets.isnan()].mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
job.finish()
