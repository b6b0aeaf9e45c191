"""Now and then one rank's loss is not finite. The ranks agree on that, and all skip the step."""

import logging

import small_job as job
from small_job import RANK

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
for index in range(150):
    scale = float("nan") if index % 30 == 10 + RANK else 1.0
    loss = model(job.batch()).square().mean() * scale
    job.compute()
    loss.backward()
    if all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        optimizer.step()
    else:
        logging.error("OVERFLOW at step %d, loss=%s: step skipped", index, loss.item())
    optimizer.zero_grad()
job.finish()
