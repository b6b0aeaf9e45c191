"""Times when a rank's loss left its course."""

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, Subject
from rankscope._model.parts import Part


class Spike(Struct):
    step: int
    began_at: float
    level: float
    """The median loss of the steps before."""
    noise: float
    """The most by which the loss had lately exceeded its level."""
    opening: float
    """The loss at `step`."""
    peak: float
    steps_high: int = 1
    recovered_at: int | None = None
    """The step from which the loss was back at its level."""
    ended_at: float | None = None


class Spikes(Part):
    name = "spikes"

    step: int
    """The latest step that has been judged."""
    spikes: list[Spike] = []
    """The latest few."""


class LossSpike(Details):
    loss_before: float
    peak_loss: float
    has_recovered: bool
    affected_ranks: int

    def subject(self) -> Subject:
        return Subject("loss")
