"""A generator and a critic with a DDP each. The critic takes three times as many steps."""

import small_job as job
import torch
from torch.nn.functional import softplus

CASE = {"ranks": 2, "backends": ["gloo"]}

job.start()
(generator, for_generator), (critic, for_critic) = job.build(), job.build()
for step in range(150):
    with torch.no_grad():
        fake = generator(job.batch())
    real_score, fake_score = critic(torch.cat([job.batch() + 1, fake])).chunk(2)
    job.update(for_critic, softplus(-real_score).mean() + softplus(fake_score).mean())
    if step % 3 == 2:
        job.update(for_generator, softplus(-critic(generator(job.batch()))).mean())
        for_critic.zero_grad()
job.finish()
