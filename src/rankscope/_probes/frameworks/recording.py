"""Recording a trainer's values as metrics, and its evaluations and checkpoints as spans."""

import time
from collections.abc import Mapping
from numbers import Real

from rankscope._base import names
from rankscope._instruments.meter import record_value
from rankscope._telemetry import runtime

_GROUP = "trainer"


def record_values(values: Mapping[str, object]) -> None:
    for name, value in values.items():
        if isinstance(value, Real) or getattr(value, "ndim", None) == 0:
            record_value(f"{names.TRAINER_PREFIX}{name}", value, _GROUP, "gauge")


def record_span(name: str, start_ns: int, step: int) -> None:
    """Record a span that has just ended. Not every trainer has a callback for its start."""
    if pipeline := runtime.current():
        pipeline.tracer.start(name, {names.TRAINER_STEP: int(step)}, start_ns).end(time.time_ns())
