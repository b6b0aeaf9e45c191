"""From sampled stacks to the job's costliest functions, and which of them explains a delay."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from statistics import median

from rankscope._model.codec import replace
from rankscope._model.parts.hotspots import CodeLine, Hotspot, Hotspots, SampledStack

# A difference between two sampled shares must be this many standard errors.
_SIGNIFICANCE = 3


def own_line(stack: SampledStack) -> CodeLine | None:
    """The innermost frame of the job's own code, which is charged with the stack's time."""
    return next((frame for frame in reversed(stack.frames) if frame.line), None)


def _costliest(seconds: Mapping[SampledStack, float], total_s: float) -> Hotspot:
    lines: dict[CodeLine, float] = defaultdict(float)
    callees: dict[str, float] = defaultdict(float)
    for stack, spent in seconds.items():
        if own := own_line(stack):
            lines[own] += spent
            called = takewhile(lambda frame: not frame.line, reversed(stack.frames))
            for function in dict.fromkeys(frame.function for frame in called):
                callees[function] += spent
    (name, file, line), spent = max(lines, key=lines.__getitem__), sum(lines.values())
    # Of two that each take most of the time, the inner one has less of it, and says more.
    leading = (callee for callee in callees if callees[callee] > spent / 2)
    function = name.rpartition(".")[2]
    return Hotspot(
        function,
        file,
        line,
        round(spent / total_s, 4),
        next(iter(seconds)).phase,
        name if name != function else "",
        min(leading, key=callees.__getitem__, default=""),
    )


def ranked(seconds: Mapping[SampledStack, float], least_share: float) -> list[Hotspot]:
    """The largest share first. Waits are a part of the whole, and of no hot spot."""
    groups: dict[object, dict[SampledStack, float]] = defaultdict(dict)
    for stack, spent in seconds.items():
        if stack.activity == "work" and spent > 0 and (own := own_line(stack)):
            groups[own if own.function == "<module>" else own[:2], stack.phase][stack] = spent
    total_s = sum(seconds.values())
    large = (each for each in groups.values() if sum(each.values()) >= least_share * total_s)
    found: dict[object, Hotspot] = {}
    for spot in _largest_first(_costliest(each, total_s) for each in large):
        # A line that hands over to a library, like `trainer.train()`, stays apart by phase.
        key = spot.place, spot.phase if spot.calls else ""
        known = found.get(key)
        found[key] = replace(known, share=round(known.share + spot.share, 4)) if known else spot
    return _largest_first(found.values())


def _largest_first(spots: Iterable[Hotspot]) -> list[Hotspot]:
    return sorted(spots, key=lambda spot: -spot.share)


def share_of(spot: Hotspot, others: Hotspots) -> float:
    """In any phase, since the phase of a line between two passes can differ from rank to rank."""
    return sum(each.share for each in others.top if each.identity == spot.identity)


def share_error(share: float, samples: int) -> float:
    """The standard error. One more sample is assumed each way, so that 0 and 1 are not exact."""
    hits = (min(share, 1.0) * samples + 1) / (samples + 2)
    return math.sqrt(hits * (1 - hits) / (samples + 2))


def grown(
    own: Hotspots, step_s: float, others: Sequence[Hotspots], others_step_s: float, lost_s: float
) -> Hotspot | None:
    """The function that takes so much longer than in `others` as to explain half of `lost_s`."""
    if not others:
        return None

    def excess_s(spot: Hotspot) -> float:
        share, usual = share_of(spot, own), median(share_of(spot, each) for each in others)
        samples = sum(each.samples for each in others)
        error_s = math.hypot(
            step_s * share_error(share, own.samples),
            others_step_s * share_error(usual, samples),
        )
        more_s = share * step_s - usual * others_step_s
        return more_s if more_s >= _SIGNIFICANCE * error_s else 0.0

    spot = max(own.top, key=excess_s, default=None)
    return spot if spot and excess_s(spot) >= lost_s / 2 > 0 else None
