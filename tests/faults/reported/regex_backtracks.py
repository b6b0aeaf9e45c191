"""One rank's completion is cut off inside a tool call. The pattern that parses it backtracks
without end, and holds the GIL all the while."""

import re

import small_job as job
from small_job import FAULTY, RANK

CASE = {
    "ranks": 3,
    "blame": "faulty",
    "says": ["regex_backtracks\\.py"],
    "source": "https://github.com/huggingface/trl/issues/5415",
}

CALLS = re.compile(r"(?:<call>.+?</call>\s*)+$", re.DOTALL)


def reward(completion):
    return 1.0 if CALLS.match(completion) else 0.0


job.start()
model, optimizer = job.build()
for index in range(200):
    completion = "<call>add(1, 2)</call>\n"
    if (RANK, index) == (FAULTY, 40):
        completion = completion * 60 + "<call>add(1,"
    job.step(model, optimizer, job.batch() * reward(completion))
job.finish()
