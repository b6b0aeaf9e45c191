"""From marks to steps, each split into its phases."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rankscope._probes.timing.marks import (
    BACKWARD,
    BETWEEN,
    CHECKPOINT,
    COLLECTED,
    DATA,
    FORWARD,
    NO_GRAD,
    OPTIMIZER,
    OTHER,
    STATE,
    STEP,
    UPDATED,
    WAITING,
    Mark,
)

_MAX_PARTS = 256
# Finding the job's model takes a step or two.
_GUESSES = 2


class Step(NamedTuple):
    began: float
    seconds: float
    own: list[float]
    """By phase, without the waiting."""
    waiting: list[float]
    """For peers, by phase."""
    pause_s: float
    """The part of `own[OTHER]` that went to a checkpoint or an evaluation."""
    collecting_s: float
    parts: list[Mark]
    """When each ended, and what it was."""
    stands_for: int
    is_real: bool
    """Until an optimizer steps, each wait for peers is taken for the end of a step."""


class Splitter:
    def __init__(self) -> None:
        self.checkpoint_s = 0.0
        self.guesses = _GUESSES
        """For so many steps, what leads up to a backward pass is taken for a forward pass."""
        self._state = self._last = OTHER
        self._since = self._began = 0.0
        self._has_begun = self._has_stepped = False
        self._collected = self._collected_before = 0.0
        self._stands_for = 1
        self._passes_before = [0, 0]
        self._reset()

    def _reset(self) -> None:
        self._spent, self._parts = [0.0] * (STATE + 1), list[Mark]()
        self._passes = 0
        self._around_passes: list[list[float]] = []

    def split(self, marks: Iterable[Mark]) -> Iterator[Step]:
        for at, code in marks:
            if code < 0:
                self._take(at, code)
                continue
            state = self._state
            if state in BETWEEN:
                state = self._between(state, code)
            elif state < WAITING:
                self._last = state
            if self._since:
                self._spent[state] += at - self._since
                if state & ~WAITING == CHECKPOINT:
                    self.checkpoint_s += at - self._since
                if len(self._parts) < _MAX_PARTS:
                    self._parts.append((at, state))
            self._since, self._state = at, code & STATE
            if state == NO_GRAD or code == NO_GRAD:
                self._note_pass(state)
            is_real = code >= STEP
            if is_real or (state & WAITING and not (code & WAITING or self._has_stepped)):
                if self._has_begun and is_real == self._has_stepped:
                    yield self._step(at, is_real)
                self._has_begun, self._has_stepped, self._began = True, is_real, at
                self._collected_before = self._collected
                self._reset()

    def _take(self, number: float, code: int) -> None:
        if code == COLLECTED:
            self._collected = number
        else:  # Some steps were not timed. The next mark ends the last of them.
            self._has_begun, self._since, self._stands_for = False, 0.0, int(number)

    def _between(self, state: int, code: int) -> int:
        """What the time was that no wrapped call covers, going by what lies on either side."""
        last, following = self._last, code & STATE
        if code & UPDATED:  # An optimizer that wraps another goes on after the inner one.
            self._last = OPTIMIZER
            return OPTIMIZER
        if following in (FORWARD, BACKWARD):
            # The loss, and what joins one module to the next, belong to the forward pass.
            is_unseen = following == BACKWARD and (last == DATA or self.guesses > 0)
            return FORWARD if last == FORWARD or is_unseen else OTHER
        return OTHER if following in (DATA, NO_GRAD) else state  # In an optimizer's closure.

    def _note_pass(self, state: int) -> None:
        """Keeps the totals before the first pass without gradients, and after the last."""
        self._passes += state == NO_GRAD
        self._around_passes[1:] = [self._spent[:]]

    def _step(self, at: float, is_real: bool) -> Step:
        spent, seconds = self._spent, at - self._began
        pause = spent[CHECKPOINT] + self._move_evaluation(seconds)
        own, waiting = spent[: OTHER + 1], spent[WAITING : WAITING + OTHER + 1]
        for totals, offset in ((own, 0), (waiting, WAITING)):
            totals[FORWARD] += spent[offset + NO_GRAD]
            totals[OTHER] += spent[offset + CHECKPOINT]
        collecting = self._collected - self._collected_before
        stands_for, self._stands_for = self._stands_for, 1
        self.guesses -= is_real
        return Step(
            self._began,
            seconds,
            own,
            waiting,
            pause,
            collecting,
            self._parts,
            stands_for,
            is_real,
        )

    def _move_evaluation(self, step_s: float) -> float:
        """Into `other`. A frozen model also runs without gradients, but does so in every step."""
        usual = min(self._passes_before)
        self._passes_before = [self._passes_before[1], self._passes]
        if self._passes <= 2 * usual or len(self._around_passes) < 2:
            return 0.0
        within: list[float] = [
            after - before for before, after in zip(*self._around_passes, strict=True)
        ]
        if sum(within) < step_s / 2:
            return 0.0
        for state in (DATA, FORWARD, NO_GRAD):
            for offset in (0, WAITING):
                self._spent[state + offset] -= within[state + offset]
                self._spent[OTHER + offset] += within[state + offset]
        return within[DATA] + within[FORWARD] + within[NO_GRAD] + within[OTHER]
