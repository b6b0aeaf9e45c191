"""Keeping each step's times in the journal, for `read_run().steps()`."""

import time
from itertools import chain

from rankscope._base import names
from rankscope._model.values import STEP_PARTS
from rankscope._probes.timing.split import StepGroup
from rankscope._telemetry.pipeline import Pipeline
from rankscope._telemetry.value_log import ValueLog


class StepLog:
    def __init__(self, pipeline: Pipeline) -> None:
        self._log: ValueLog | None = None
        self._registry = pipeline.registry

    def add(self, group: StepGroup, first_count: int, has_phases: bool) -> None:
        """`group` has the host's times, and `first_count` is the count of its first step."""
        if not (queue := self._registry.values):
            return
        parts = [*group.phases, group.waiting] if has_phases else []
        if self._log is None:
            log = ValueLog(names.STEP_DURATION, {}, queue, len(STEP_PARTS) * has_phases)
            self._log = self._registry.feed().log = log
        size, epoch = len(group.states), time.time() - time.perf_counter()
        ends = map(epoch.__add__, group.times[size::size])
        stamps = range(~first_count, ~(first_count + len(group.seconds)), -1)
        rows = zip(group.seconds, ends, stamps, *parts, strict=True)
        self._log.rows.extend(list(chain.from_iterable(rows)))
