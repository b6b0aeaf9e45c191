"""The ids of a job, as its nodes exchange them."""

import os
from typing import NamedTuple

from rankscope._base.job.identity import outer_span
from rankscope._base.job.launch import new_job_id
from rankscope._base.records import SpanRef


class JobKey(NamedTuple):
    """The ids that all nodes of a job must agree on."""

    job_id: str
    trace_id: int
    outer_span_id: int

    @staticmethod
    def new(job_id: str | None = None) -> "JobKey":
        outer = outer_span() or SpanRef(int.from_bytes(os.urandom(16), "big"), 0)
        return JobKey(job_id or new_job_id(), outer.trace_id, outer.span_id)


class RoundStart(NamedTuple):
    """What node 0 tells the others after a rendezvous, in a store that has no `compare_set`."""

    key: JobKey
    attempt: int
