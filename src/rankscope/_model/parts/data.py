"""Hashes of what a rank trains on. No value from a batch is in them."""

from typing import NamedTuple

from rankscope._model.finding import Details, RankRow, Subject
from rankscope._model.parts import Part
from rankscope._model.parts.replicas import PeerGroup

STEPS_SAMPLED = 5


class DataSample(NamedTuple):
    """Hashes over `STEPS_SAMPLED` steps in a row, whose inputs were not constant."""

    step: int
    inputs: int
    """Of the model's arguments."""
    losses: int
    """It is 0 for a model with dropout, whose losses may differ although its data does not."""
    batches: int
    """Of the loader's batches. It is 0 unless the model was given a tensor of their shape."""
    began_at: float = 0.0


class DataSamples(Part):
    name = "data"

    group: PeerGroup
    """The rank's data-parallel peers."""
    samples: list[DataSample]
    sampler: str = ""
    """The class of the loader's sampler, or empty if the job has no DataLoader."""
    is_iterable: bool = False


class EpochOrder(Part):
    """Sent once a loader that should shuffle has begun two epochs with the same batches."""

    name = "order"

    sampler: str
    """The class that should have shuffled."""
    step: int
    """Where the repeat began."""
    began_at: float
    lacks_set_epoch: bool


class DuplicateData(Details):
    wasted_share: float
    """The share of the ranks whose batches another rank has too."""
    same_batches: list[RankRow]

    def subject(self) -> Subject:
        return Subject("loss")


class RepeatedOrder(Details):
    sampler: str

    def subject(self) -> Subject:
        return Subject("loss")
