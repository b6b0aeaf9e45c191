"""How long a rank's steps take, and the details of the findings about slow steps.

A rank's *own time* is its step less its waiting for peers, and less pauses such as checkpoints.
A *window* is a few steps in a row, and a *stretch* the latest dozen windows of one length.
"""

from typing import NamedTuple

from rankscope._model.codec import Struct
from rankscope._model.finding import Details, Subject
from rankscope._model.parts import Part
from rankscope._model.parts.hotspots import Hotspot


class PhaseTimes(NamedTuple):
    """Own time in a step, in seconds."""

    data: float
    forward: float
    backward: float
    optimizer: float
    other: float


class StepTotals(NamedTuple):
    """Since the rank's first step."""

    steps: int
    elapsed_s: float
    own_s: float


class Stretch(Struct):
    """Its times are means for one step."""

    own_s: list[float]
    """For each window, oldest first."""
    noise_s: float
    """By how much `own_s` usually differs from one window to the next."""
    steps: int
    period_s: float
    """From one step to the next, with waits and pauses."""
    phases_s: PhaseTimes
    waiting_s: float
    collecting_s: float
    """In Python's garbage collector."""
    cpu_wait_s: float
    """Ready to run, with no core to run on."""
    loader_s: float | None
    """The shortest step with which its prefetching loader could keep up."""
    loader_error_s: float
    """Two standard errors of `loader_s`, which comes from samples."""
    functions: dict[str, float]
    """Its costliest `@prof` functions."""
    totals: list[StepTotals] = []
    """At each edge of its windows, and at the latest step."""
    totals_at: float = 0.0
    """When the latest step ended."""


class TypicalStep(NamedTuple):
    """Medians, in seconds. The phases are own time."""

    step: float
    data: float
    forward: float
    backward: float
    optimizer: float
    other: float
    waiting: float


class SlowerSteps(Struct):
    """The rank's steps have become slower than they were at their best."""

    since: float
    for_s: float
    best_s: TypicalStep
    now_s: TypicalStep


class Timing(Part):
    name = "phases"

    first_step_at: float | None
    training_s: float
    checkpoint_s: float
    stretches: dict[int, Stretch]
    """By the length of their windows, in half seconds. Empty if its clock cannot be trusted."""
    has_queue: bool
    """It takes its batches from a queue that is not a DataLoader's."""
    upstream: int | None
    """In a pipeline, the rank of the stage before."""
    passes: int
    """Backward passes in a step."""
    slowdown: SlowerSteps | None
    iterations: int = 0
    """Those of a loop that does not train. They are timed as steps until an optimizer makes one."""
    compile_s: float = 0.0
    """In `torch.compile`. It is no part of `training_s`."""
    startup_compile_s: float = 0.0
    """The part of `compile_s` that came before the end of the first step."""


class Tally(Struct):
    """The settled part of a delay. Its finding carries it, since ranks report only recent steps."""

    began_at: float
    first_step: float
    counted: StepTotals
    """`cost_s` covers the steps up to here."""
    cost_s: float

    @property
    def lag_s(self) -> float:
        return self.cost_s / (self.counted.steps - self.first_step)


class Comparison(Struct):
    """What a straggler is measured against."""

    peer: int
    """The slowest of the ranks that were on time."""
    peer_loader_s: float
    hidden_s: float
    """How much more of its work than of the peer's fits into a pipeline's bubble."""
    usual_step_s: float
    patience_s: float
    """It must be on time for so long before the finding passes."""


class Straggling(Details):
    lag_s: float
    function: str | None
    phase: str | None
    cause: str
    detail: str
    share: float
    cost_s: float
    late_ranks: int
    comparison: Comparison | None = None
    tally: Tally | None = None
    hotspot: Hotspot | None = None
    """The line that takes longer on this rank than on its peers."""

    def subject(self) -> Subject:
        return Subject("own_time", self.function, self.phase)


class SlowInput(Details):
    data_s: float
    step_s: float
    share: float
    measured_on: int | None = None
    """The rank that was slowest when this was noticed."""
    tally: Tally | None = None
    hotspot: Hotspot | None = None
    """The line of the loader's that takes most of that time."""
    restarts: int | None = None
    """Set if the time goes to starting the loader's workers again: how often that has happened."""
    restart_s: float | None = None
    """What each of those costs."""

    def subject(self) -> Subject:
        return Subject("data_time")


class Slowdown(Details):
    since: float
    step_s: float
    best_step_s: float
    phase: str
    hotspot: Hotspot | None = None
    """The line that takes longer than it did."""

    def subject(self) -> Subject:
        return Subject("step_time", phase=self.phase)
