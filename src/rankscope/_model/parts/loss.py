"""Whether a rank's loss and metrics have stayed finite."""

import zlib
from typing import Literal

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, Subject
from rankscope._model.parts import Part

Weight = Literal["serious", "unsettled", "routine"]
"""An overflow that a scaler skips is routine. It is too early to judge an unsettled one."""


class NanSource(Struct):
    """Where a value first was not finite. Known only with RANKSCOPE_TRACE_NAN."""

    module: str
    """Empty if it was outside every module."""
    operation: str = ""
    """In a backward pass, autograd's name for it."""
    input_was_bad: bool = False


class Episode(Struct):
    """Values of the loss, or of one metric, that were not finite, one after another."""

    metric: str | None
    """None for the loss."""
    value: str
    step: int | None
    """That of the first value, from 0. None if no optimizer has been seen to step."""
    age_s: float
    finite_at: int | None
    """The step at which it was finite again."""
    weight: Weight
    began_at: float = 0.0
    ended_at: float | None = None
    is_ranks_own: bool = True
    """False for a value from a log, which may be any rank's, or the mean of all."""
    in_gradient: bool = False
    """At `step` the loss was finite, and the rank's own gradient was not."""
    reached_loss: bool = True
    source: NanSource | None = None


class Loss(Part):
    name = "loss"

    step: int | None
    """The latest step whose loss has been read."""
    metrics: int
    """The `metric_bit` of every metric that the rank has recorded, combined."""
    episodes: list[Episode]
    """For the loss and for the metrics: the first that is over in each of the latest trials, and
    the first that is not."""


def metric_bit(name: str) -> int:
    """A one-hash Bloom filter, so that one number says which metrics a rank may have."""
    return 1 << zlib.crc32(name.encode()) % 62


class NonFinite(Details):
    step: int | None
    value: str
    metric: str | None
    finite_at: int | None
    phase: Literal["forward", "backward"] | None = None
    module: str | None = None
    operation: str | None = None
    input_was_bad: bool | None = None

    def subject(self) -> Subject:
        return Subject("loss", metric=self.metric)
