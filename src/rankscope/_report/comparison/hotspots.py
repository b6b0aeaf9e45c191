"""The functions of the job's own code that take more or less of a step in one run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rankscope._diagnosis.hotspots import share_error
from rankscope._model.parts.hotspots import Hotspot
from rankscope._report.comparison.estimates import Estimate
from rankscope._report.report import Report

_LEAST_SHARE = 0.05


class LineTimes(NamedTuple):
    """The seconds of a step that a function takes in each run."""

    place: str
    a: Estimate
    b: Estimate


def _by_function(report: Report) -> dict[tuple[str, str], list[Hotspot]]:
    """Lines move, and files are renamed, between two runs. Top-level code goes by its phase."""
    found: dict[tuple[str, str], list[Hotspot]] = {}
    for spot in report.hotspots:
        found.setdefault((spot.name, spot.phase * (spot.function == "<module>")), []).append(spot)
    return found


def _estimate(spots: list[Hotspot], report: Report, step_s: float) -> Estimate:
    share, samples = sum(s.share for s in spots), sum(s.count for s in report.stacks.values())
    return Estimate(share * step_s, share_error(share, samples) * step_s)


def times(a: Report, a_step_s: float, b: Report, b_step_s: float) -> Iterator[LineTimes]:
    if not (a.hotspots and b.hotspots):
        return
    in_a, in_b = _by_function(a), _by_function(b)
    for key in in_a | in_b:
        before, after = in_a.get(key, []), in_b.get(key, [])
        first, second = _estimate(before, a, a_step_s), _estimate(after, b, b_step_s)
        if max(first.value / a_step_s, second.value / b_step_s) >= _LEAST_SHARE:
            # Name the line, in the slower run, that has least to match it in the other.
            slower, other = (after, before) if second.value >= first.value else (before, after)
            known = {(spot.line, spot.calls) for spot in other}
            spot = max(slower, key=lambda s: s.share / (1 + ((s.line, s.calls) in known)))
            error = math.hypot(first.error, second.error) / math.sqrt(2)
            yield LineTimes(spot.place, first._replace(error=error), second._replace(error=error))
