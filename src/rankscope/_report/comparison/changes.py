"""Setting two profiles side by side, and judging each difference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, NamedTuple

from rankscope._base import names
from rankscope._base.text import seconds, size
from rankscope._report import speed, tables
from rankscope._report.comparison import hotspots, loss_curves
from rankscope._report.comparison.estimates import Estimate, error_of_difference
from rankscope._report.comparison.profile import Profile
from rankscope._report.reading import losses
from rankscope._report.reading.losses import LossSeries
from rankscope._report.reading.moments import STEP, MetricKey

ChangeKind = Literal["step", "phase", "function", "line", "throughput", "memory", "goodput", "loss"]
ChangeVerdict = Literal["worse", "better", "noise", "unknown"]

_STANDARD_ERRORS = 3
# Two runs of one program differ by more than the scatter within either. So noise is at least the
# first share of the value, and for a phase or a function at least the second share of the step.
_OF_VALUE, _OF_STEP = 0.05, 0.02
_LEAST_S, _LEAST_BYTES = 1e-6, 64 * 2**20
_LEAST_GOODPUT, _START_UP_VARIES, _LEAST_START_UP_S = 0.02, 0.5, 2.0
_MAX_HELD_OUT = 4
_PARTS_OF_A_STEP = ("phase", "function", "line")
_ON_DEVICE = {
    names.PHASE_DURATION: names.PHASE_DEVICE_DURATION,
    names.WAITING_DURATION: names.WAITING_DEVICE_DURATION,
    names.PROF_DURATION: names.PROF_DEVICE_DURATION,
}


@dataclass
class Change:
    """Its fields are keys of `compare --json`."""

    kind: ChangeKind
    name: str
    unit: str
    a: float | None
    b: float | None
    change: float | None = None
    """B's difference from A, as a share of A."""
    noise: float | None = None
    """The largest difference that chance explains, in `unit`."""
    verdict: ChangeVerdict = "unknown"
    impact: float = 0.0
    """The difference as a share of the larger value, or for a phase or function, of the step."""
    nonfinite: str | None = None
    """`nan`, `inf` or `-inf`, if a loss ended so in one run. That run's value is then None."""

    def shown(self, value: float | None) -> str:
        if value is None:
            return self.nonfinite or ""
        if self.kind == "throughput":
            return speed.rate(value)
        if self.kind == "goodput":
            return f"{value:.0%}"
        return {"s": seconds, "By": size}.get(self.unit, "{:.4g}".format)(value)

    @property
    def percent(self) -> str:
        return "" if self.change is None else f"{round(self.change * 100):+,}%"

    @property
    def headline(self) -> str:
        if self.a is None or self.b is None:
            return (
                f"{self.name} ended as {self.shown(self.a)} in A, and as {self.shown(self.b)} in B"
            )
        label = f"{self.kind} {self.name}" if self.kind in _PARTS_OF_A_STEP else self.name
        text = f"{label} {'rose' if self.b > self.a else 'fell'}"
        text += f" from {self.shown(self.a)} to {self.shown(self.b)}"
        return f"{text} ({self.percent})" if self.percent else text


def _disturbance(a: Estimate, b: Estimate) -> float:
    """Return how large a difference a busier host or network could explain.

    Such load slows most calls but not the fastest, while a slower program slows them all. So unless
    the fastest calls moved too, the time that is lost to load may simply have doubled.
    """
    if a.fastest is None or b.fastest is None:
        return 0.0
    difference = b.value - a.value
    moved = (b.fastest - a.fastest) * math.copysign(1, difference)
    if moved > max(abs(difference) / 2, 2 * _OF_VALUE * a.value):
        return 0.0
    return min(a.value - a.fastest, b.value - b.fastest)


def _judge(
    kind: ChangeKind,
    name: str,
    unit: str,
    a: Estimate | None,
    b: Estimate | None,
    least: float = 0.0,
) -> Change:
    found = Change(kind, name, unit, a.value if a else None, b.value if b else None)
    if not (a and b):
        return found
    difference = b.value - a.value
    found.change = difference / abs(a.value) if a.value else None
    found.impact = abs(difference) / (max(abs(a.value), abs(b.value)) or 1)
    chance = _STANDARD_ERRORS * error_of_difference(a, b)
    noise = max(chance, _disturbance(a, b), _OF_VALUE * abs(a.value), least)
    if math.isfinite(noise):
        is_worse = (difference > 0) != (kind in ("goodput", "throughput"))
        found.noise = noise
        found.verdict = "noise" if abs(difference) <= noise else "worse" if is_worse else "better"
    return found


def _parts_of_steps(a: Profile, b: Profile) -> Iterator[Change]:
    steps = [each.timings[STEP].value for each in (a, b) if STEP in each.timings]
    step_s = max(steps) if len(steps) == 2 else 0.0
    order = {phase: place for place, phase in enumerate(names.PHASES)}
    keys = {key for each in (a, b) for key in each.timings if key.name in _ON_DEVICE}
    for on_host in sorted(
        keys, key=lambda k: (order.get(str(k.subject), len(order)), str(k.subject))
    ):
        on_device = MetricKey(_ON_DEVICE[on_host.name], on_host.subject)
        key = on_device if on_device in a.timings and on_device in b.timings else on_host
        kind: ChangeKind = "function" if on_host.name == names.PROF_DURATION else "phase"
        calls = 1.0
        if kind == "function" and step_s:
            calls = max(each.calls.get(on_host, 0) / each.calls[STEP] for each in (a, b))
        least = max(_OF_STEP * min(steps) / calls if step_s else 0.0, _LEAST_S)
        name = str(key.subject or "waiting")
        found = _judge(kind, name, "s", a.timings.get(key), b.timings.get(key), least)
        if step_s and found.a is not None and found.b is not None:
            found.impact = abs(found.b - found.a) * calls / step_s
        yield found


def _lines(a: Profile, b: Profile, step: Change) -> Iterator[Change]:
    """Only if the step has changed, and the same way: a busier host slows every line a little."""
    if not (step.a and step.b) or step.verdict not in ("worse", "better"):
        return
    least = max(abs(step.b - step.a) / 4, _OF_STEP * min(step.a, step.b))
    for place, first, second in hotspots.times(a.report, step.a, b.report, step.b):
        found = _judge("line", place, "s", first, second, least)
        if found.verdict == step.verdict:
            found.impact = min(abs(second.value - first.value) / max(step.a, step.b), step.impact)
            yield found


def _throughput(a: Profile, b: Profile, step: Change) -> Iterator[Change]:
    """A rate is as uncertain as the step time. If it only mirrors that, it is no news."""
    if not (step.a and step.b and step.noise):
        return
    for unit in ("samples", "tokens"):
        first, second = (getattr(run.report.throughput, f"{unit}_per_s") for run in (a, b))
        if first and second and abs(second * step.b / (first * step.a) - 1) > 2 * _OF_VALUE:
            pair = Estimate(first, 0.0), Estimate(second, 0.0)
            yield _judge("throughput", f"{unit} a second", "", *pair, first * step.noise / step.a)


def _memory(name: str, a: float | None, b: float | None) -> Change:
    first, second = (None if value is None else Estimate(value, 0.0) for value in (a, b))
    return _judge("memory", name, "By", first, second, _LEAST_BYTES)


def _goodput(a: Profile, b: Profile) -> Change:
    first, second = (
        Estimate(split.goodput, 0.0) if split and split.goodput is not None else None
        for split in (a.report.time, b.report.time)
    )
    if not (first and second and a.report.time and b.report.time):
        return _judge("goodput", "goodput", "", first, second)
    # Goodput also changes with the length of the training, and with start-up time, which varies.
    spent = (a.report.time.spent_s, b.report.time.spent_s)
    lost, training = a.report.time.wall_s - spent[0]["training"], spent[1]["training"]
    start_up = max(each["startup"] + each["other"] for each in spent)
    varies = max(_START_UP_VARIES * start_up, _LEAST_START_UP_S)
    bound = lost + varies if second.value < first.value else max(lost - varies, 0.0)
    explained = training / ((training + bound) or 1) - first.value
    noise = max(explained if second.value > first.value else -explained, _LEAST_GOODPUT)
    return _judge("goodput", "goodput", "", first, second, noise)


def _loss(a: Profile, b: Profile, series: LossSeries, name: str) -> Change:
    ends = a.nonfinite(series), b.nonfinite(series)
    if ends.count(None) == 1:
        last_a, last_b = (
            None if end else max(run.losses[series].last_values, default=(0, None))[1]
            for run, end in zip((a, b), ends, strict=True)
        )
        verdict: ChangeVerdict = "worse" if ends[1] else "better"
        return Change(
            "loss", name, "", last_a, last_b, None, None, verdict, 1.0, ends[0] or ends[1]
        )
    found = []
    for each in loss_curves.levels(a.losses[series], b.losses[series]):
        steps = f" at steps {each.first_step:,}-{each.last_step:,}" if each.last_step else ""
        found.append(_judge("loss", name + steps, "", each.a, each.b, each.progress))
    real = (each for each in found if each.verdict in ("worse", "better"))
    return next(chain(real, found), Change("loss", name, "", None, None))


def _losses(a: Profile, b: Profile) -> Iterator[Change]:
    """Compare the training loss, and then each validation or test loss."""
    shared = [series for series in a.losses if series in b.losses]
    if training := losses.of_training(shared):
        yield _loss(a, b, training, "loss")
    for series in [each for each in shared if each.is_held_out][:_MAX_HELD_OUT]:
        yield _loss(a, b, series, tables.series_label(series.name, dict(series.attributes)))


def changes(a: Profile, b: Profile) -> list[Change]:
    step = _judge("step", "step time", "s", a.timings.get(STEP), b.timings.get(STEP), _LEAST_S)
    found = [
        step,
        *sorted(_parts_of_steps(a, b), key=lambda each: each.kind == "function"),
        *_lines(a, b, step),
        *_throughput(a, b, step),
        _memory("peak memory", a.memory, b.memory),
        _memory("GPU memory", a.highest(names.GPU_MEMORY), b.highest(names.GPU_MEMORY)),
        _goodput(a, b),
        *_losses(a, b),
    ]
    return [each for each in found if each.a is not None or each.b is not None]


class Difference(NamedTuple):
    a: str | None
    b: str | None


def differences(a: Profile, b: Profile) -> dict[str, Difference]:
    """Return where the runs' set-up differs, as in the command, the size or a version."""
    pairs = {key: Difference(a.facts.get(key), b.facts.get(key)) for key in a.facts | b.facts}
    return {key: pair for key, pair in pairs.items() if pair.a != pair.b}


def headlines(a: Profile, b: Profile, found: Sequence[Change]) -> list[str]:
    """List the changes, the largest first. An error that only one run had comes before all."""
    real = sorted((c for c in found if c.verdict in ("worse", "better")), key=lambda c: -c.impact)
    lines = [change.headline for change in real]
    for label, run, other in (("A", a, b), ("B", b, a)):
        known = {each.kind for each in other.report.findings}
        only = {f.kind: f for f in run.report.findings if f.severity != "info"}
        for finding in (each for kind, each in only.items() if kind not in known):
            place = 0 if finding.severity == "error" else len(lines)
            lines.insert(place, f"only in {label}: {finding.summary}")
    return lines


def regressions(a: Profile, b: Profile, found: Sequence[Change], limit: float) -> list[str]:
    """List what is worse by more than the share `limit`.

    Where both runs have a step time, phases and functions are left out, as they are parts of it.
    """
    has_steps = any(each.kind == "step" and each.verdict != "unknown" for each in found)
    lines = [
        each.headline
        for each in found
        if each.verdict == "worse"
        and (each.change is None or abs(each.change) > limit)
        and not (has_steps and each.kind in _PARTS_OF_A_STEP)
    ]
    errors = [
        {each.kind for each in run.report.findings if each.severity == "error"}
        | ({"failure"} if run.report.status in ("failed", "lost") else set())
        for run in (a, b)
    ]
    return [
        f"B has an error that A has not: {kind}" for kind in sorted(errors[1] - errors[0])
    ] + lines
