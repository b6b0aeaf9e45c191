"""Under Join, rank 0 runs out of data and shadows the others' collectives for about 10 s."""

import small_job as job
from small_job import RANK
from torch.distributed.algorithms.join import Join

CASE = {"ranks": 3}

job.start()
model, optimizer = job.build()
with Join([model]):
    job.train(model, optimizer, (20, 200, 420)[RANK])
job.finish()
