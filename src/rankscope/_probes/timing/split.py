"""Turning the tracker's transitions into steps, each split into its phases.

Most steps make the same calls as the one before. So a sequence of codes is interpreted once, and
the arithmetic is done for a whole group of such steps at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import add, sub
from typing import Any, NamedTuple

from rankscope._probes.timing.gaps import Gaps
from rankscope._probes.timing.tracker import (
    BACKWARD,
    BETWEEN,
    CHECKPOINT,
    DATA,
    EVALUATING,
    FIXED,
    FORWARD,
    NO_GRAD,
    OPTIMIZER,
    OTHER,
    SKIPPED,
    STATE,
    STEP,
    UPDATED,
    WAITING,
)

LONG_STEP_S = 0.5
# Finding the job's model takes a step or two, during which the forward pass has to be guessed.
_GUESSES = 2
_MAX_UNFINISHED = 4096


class StepGroup(NamedTuple):
    """Consecutive steps that made the same calls. A long step is a group of its own."""

    seconds: list[float]
    """The duration of each step."""
    phases: list[list[float]]
    """For each phase, its time in each step."""
    waiting: list[float]
    own_s: list[float]
    """For each phase, its total without the waiting."""
    pause_s: float
    """The part of `own_s[OTHER]` that went to checkpoints and evaluation."""
    times: Sequence[float]
    states: Sequence[int]
    """The state between each two of a step's `times`. It is the same for every step."""
    skipped: int
    """How many untimed steps came just before this group."""
    is_real: bool
    """False before the first optimizer step. Until then, each wait for peers ends a "step"."""


def phase_of(state: int) -> int:
    state &= WAITING - 1
    return FORWARD if state == NO_GRAD else OTHER if state == CHECKPOINT else state


@lru_cache(maxsize=64)
def _interpret(codes: tuple[int, ...], guesses_forward: bool, gaps_hold_loss: bool) -> list[int]:
    """The state between each two codes. Time in no wrapped call is judged by its neighbours."""
    states, last = [], OPTIMIZER
    for code, following in pairwise(codes):
        state, coming = code & STATE, following & STATE
        if code & FIXED:
            state |= code & EVALUATING
        elif state not in BETWEEN:
            last = last if state & WAITING else state
        elif following & UPDATED:  # A wrapping optimizer works on after its inner one.
            last = state = OPTIMIZER
        elif coming in (FORWARD, BACKWARD):
            # The loss, and the code between one module and the next, count as the forward pass.
            is_unseen = coming == BACKWARD and (last == DATA or guesses_forward)
            if last == FORWARD:
                state = FORWARD if coming == FORWARD or gaps_hold_loss else OTHER
            else:
                state = FORWARD if is_unseen else OTHER
        elif coming in (DATA, NO_GRAD):  # This holds inside an optimizer's closure too.
            state = OTHER
        states.append(state)
    passes = [at for at, state in enumerate(states) if state == NO_GRAD or state & EVALUATING]
    for at in range(passes[0], passes[-1] + 1) if passes else ():
        states[at] |= EVALUATING
    return states


@lru_cache(maxsize=64)
def _gaps_in(codes: tuple[int, ...]) -> set[int]:
    """The indexes of the intervals that lie between a forward and a backward pass."""
    pairs = zip(_interpret(codes, False, True), _interpret(codes, False, False), strict=True)
    return {at for at, (with_loss, without) in enumerate(pairs) if with_loss != without}


def _add_up(columns: Sequence[Sequence[float]], count: int) -> list[float]:
    total = columns[0] if columns else [0.0] * count
    for column in columns[1:]:
        total = list(map(add, total, column))
    return list(total)


class StepSplitter:
    def __init__(self, gaps: Gaps | None = None, is_host: bool = True) -> None:
        """Only the host's splitter matches the samples in `gaps`, as they have the host's times."""
        self._gaps, self._is_host = gaps or Gaps(), is_host
        self.guesses = _GUESSES
        """For this many more steps, the time before a backward pass counts as a forward pass."""
        self.is_training = True
        """If not, passes without gradients are the job's work, and no pause from it."""
        self._times: list[float] = []
        self._codes: list[int] = []
        self._has_begun = self._has_stepped = False
        self._skipped, self._checkpoint_s = 0, 0.0
        self._evaluated_s = [0.0, 0.0]

    @property
    def checkpoint_s(self) -> float:
        """The total so far, with the unfinished step, since no step follows a last checkpoint."""
        return self._checkpoint_s + self._checkpoint_in(len(self._codes) - 1)

    def _checkpoint_in(self, end: int) -> float:
        times, codes = self._times, self._codes[:end]
        if not {CHECKPOINT, CHECKPOINT | FIXED, CHECKPOINT | WAITING} & set(codes):
            return 0.0
        within = (at for at, code in enumerate(codes) if code & (WAITING - 1) == CHECKPOINT)
        return sum(times[at + 1] - times[at] for at in within)

    def split(self, queued: Sequence[Any]) -> list[StepGroup]:
        """The steps that `queued` completes. It holds times and codes, as the tracker's queue."""
        times, codes, known = self._times, self._codes, max(len(self._codes), 1)
        times += queued[::2]
        codes += queued[1::2]
        ends = [at for at in range(known, len(codes)) if codes[at] >= STEP]
        if not self._has_stepped and (ends or (codes and codes[0] >= STEP)):
            self._has_stepped, self._has_begun = True, codes[0] >= STEP
        elif not self._has_stepped:
            ends = [at for at in range(known, len(codes)) if codes[at - 1] & ~codes[at] & WAITING]
        groups = list(self._groups([0, *ends] if self._has_begun else ends))
        if ends:
            self._has_begun = True
            self._checkpoint_s += self._checkpoint_in(ends[-1])
            del times[: ends[-1]], codes[: ends[-1]]
        if len(codes) > _MAX_UNFINISHED:
            self._shorten()
        return groups

    def _groups(self, ends: Sequence[int]) -> Iterator[StepGroup]:
        times, codes = self._times, self._codes

        def kind(step: tuple[int, int]) -> object:
            start, end = step
            return codes[start : end + 1] if times[end] - times[start] < LONG_STEP_S else start

        for _, alike in groupby(pairwise(ends), kind):
            steps = list(alike)
            start, end = steps[0]
            if codes[end] >= SKIPPED:
                self._skipped = codes[end] // SKIPPED
                continue
            pattern, moments = tuple(codes[start : end + 1]), times[start : steps[-1][1] + 1]
            if self._is_host:
                self._gaps.match(moments, _gaps_in(pattern), end - start)
            yield self._group(
                moments, _interpret(pattern, self.guesses > 0, self._gaps.hold_the_loss)
            )
            self.guesses -= len(steps) * self._has_stepped

    def _group(self, times: Sequence[float], states: Sequence[int]) -> StepGroup:
        size, intervals = len(states), list(map(sub, times[1:], times))
        seconds = list(map(sub, times[size::size], times[::size]))
        columns = [intervals[at::size] for at in range(size)]
        is_evaluation = self.is_training and self._is_evaluation(seconds, states, columns)
        by_phase: list[list[list[float]]] = [[] for _ in range(OTHER + 1)]
        waits, own_s, pause_s = [], [0.0] * (OTHER + 1), 0.0
        for state, column in zip(states, columns, strict=True):
            is_pause = state & (WAITING - 1) == CHECKPOINT or (is_evaluation and state & EVALUATING)
            phase = OTHER if is_pause else phase_of(state)
            by_phase[phase].append(column)
            if state & WAITING:
                waits.append(column)
            else:
                own_s[phase] += (total := sum(column))
                pause_s += total if is_pause else 0.0
        phases = [_add_up(each, len(seconds)) for each in by_phase]
        skipped, self._skipped = self._skipped, 0
        waiting = _add_up(waits, len(seconds))
        return StepGroup(
            seconds, phases, waiting, own_s, pause_s, times, states, skipped, self._has_stepped
        )

    def _is_evaluation(
        self, seconds: Sequence[float], states: Sequence[int], columns: Sequence[Sequence[float]]
    ) -> bool:
        """Whether unusually much ran without gradients. A frozen model runs so in every step."""
        spent = sum(sum(c) for s, c in zip(states, columns, strict=True) if s & EVALUATING)
        usual, mean = min(self._evaluated_s), spent / len(seconds)
        self._evaluated_s = [mean if len(seconds) > 1 else self._evaluated_s[1], mean]
        return len(seconds) == 1 and spent > seconds[0] / 2 and spent > 2 * usual

    def _shorten(self) -> None:
        """Bound the memory of a very long step by merging its intervals, to one for each state."""
        times, codes = self._times, self._codes
        totals: dict[int, float] = defaultdict(float)
        states = _interpret.__wrapped__(tuple(codes), self.guesses > 0, self._gaps.hold_the_loss)
        for state, (since, until) in zip(states, pairwise(times), strict=True):
            totals[state] += until - since
        self._times, self._codes = [times[0]], [*(s | FIXED for s in sorted(totals)), codes[-1]]
        for state in sorted(totals):
            self._times.append(self._times[-1] + totals[state])
