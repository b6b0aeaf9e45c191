"""A process's totals at one moment after another, for `top` and `compare`."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import NamedTuple

from rankscope._base import names
from rankscope._export.journal import reader
from rankscope._export.journal.frames import Frame
from rankscope._export.journal.layout import Category, Streams
from rankscope._model.parts.hotspots import describe_line
from rankscope._report.reading import losses
from rankscope._report.reading.losses import LossSeries
from rankscope._report.reading.processes import Process
from rankscope._report.reading.series import OUR_PREFIXES, Reading, SeriesTotals, TimedValue

_LOSS_HISTOGRAMS = tuple(name + names.DISTRIBUTION_SUFFIX for name in losses.NAMES)
_SUBJECTS = (names.PHASE, names.FUNCTION, names.RANK, names.TIME_CATEGORY)
# `top` averages over the last 10 s, or over the last four exports if those span less.
_RECENT_S, _RECENT_SNAPSHOTS = 10.0, 4


class MetricKey(NamedTuple):
    """One series of one of rankscope's own metrics."""

    name: str
    subject: str | int | None = None
    """The phase, function, rank or category of time that the series measures."""

    @staticmethod
    def of(reading: Reading) -> "MetricKey":
        for key, value in reading.attributes.items():
            if key in _SUBJECTS and isinstance(value, (str, int)):
                return MetricKey(reading.name, value)
        return MetricKey(reading.name)


class CallTime(NamedTuple):
    calls: int = 0
    total_s: float = 0.0


STEP = MetricKey(names.STEP_DURATION)
_NO_CALLS = CallTime()


def _in_history(name: str) -> bool:
    is_ours = name.startswith(OUR_PREFIXES) and name != names.PROF_CALLS
    return is_ours or name in losses.NAMES or name in _LOSS_HISTOGRAMS


def _in_top(name: str) -> bool:
    return name != names.PROF_DURATION and _in_history(name)


class MetricsMoment:
    """One process's totals at one time, arranged for looking up."""

    def __init__(self, totals: SeriesTotals | None = None) -> None:
        self.time = totals.time if totals else 0.0
        self.is_delta = False
        self.first_step_at: float | None = None
        self._values: dict[tuple[str, str | int | None], float] = {}
        self.timings: dict[MetricKey, CallTime] = {}
        self.hotspots: dict[str, float] = {}
        """The recent share of a step that each of the hottest lines takes."""
        self.losses: dict[LossSeries, float] = {}
        self.loss_extremes: dict[LossSeries, list[TimedValue]] = {}
        self.loss_counts: dict[LossSeries, int] = {}
        """How many values each loss has had, where `put_metric` has counted them."""
        # A stale flag replaces the value of its loss, so the flags come last.
        for reading in sorted(totals.readings if totals else (), key=_is_stale_flag):
            self._add(reading)

    def _add(self, reading: Reading) -> None:
        name, histogram = reading.name, reading.histogram
        self.is_delta |= reading.is_delta
        if name == names.STALE:
            if reading.value and reading.nonfinite and reading.label in losses.NAMES:
                series = LossSeries.of(reading.label, reading.own_attributes())
                self.losses[series] = float(reading.nonfinite)
        elif name == names.HOTSPOT_SHARE:
            facts = reading.attributes
            place = (
                facts.get(key) for key in (names.CODE_FUNCTION, names.CODE_FILE, names.CODE_LINE)
            )
            label = describe_line(*place)
            self.hotspots[label] = self.hotspots.get(label, 0.0) + reading.value
        elif name in _LOSS_HISTOGRAMS:
            name = name.removesuffix(names.DISTRIBUTION_SUFFIX)
            self.loss_counts[LossSeries.of(name, reading.own_attributes())] = histogram.total
        elif name in losses.NAMES:
            if reading.kind == "gauge":
                series = LossSeries.of(name, reading.own_attributes())
                self.losses[series], self.loss_extremes[series] = reading.value, reading.extremes
        elif reading.kind == "histogram":
            self.timings[MetricKey.of(reading)] = CallTime(histogram.total, histogram.sum)
        else:
            self._values[MetricKey.of(reading)] = reading.value
            if name == names.STEPS and not reading.is_delta:
                self.first_step_at = reading.start

    def value(self, name: str, subject: str | int | None = None) -> float | None:
        """Return a gauge's last value, or a counter's total."""
        return self._values.get((name, subject))

    @property
    def steps(self) -> int:
        return int(self.value(names.STEPS) or 0)

    @property
    def loss(self) -> float | None:
        return self.losses[series] if (series := losses.of_training(self.losses)) else None

    def mean(self, key: MetricKey, since: "MetricsMoment | None" = None) -> float | None:
        """Return the mean duration since an earlier moment, or since the process began."""
        now = self.timings.get(key, _NO_CALLS)
        before = since.timings.get(key, _NO_CALLS) if since else _NO_CALLS
        calls = now.calls - before.calls
        return (now.total_s - before.total_s) / calls if calls > 0 else None


def _is_stale_flag(reading: Reading) -> bool:
    return reading.name == names.STALE


def _moment_after(totals: SeriesTotals, frames: Iterable[Frame]) -> MetricsMoment:
    totals.add(frames)
    return MetricsMoment(totals)


def _snapshots(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    return (list(found) for _, found in groupby(frames, key=lambda frame: frame.time_ns))


def history(process: Process, most: int) -> list[MetricsMoment]:
    """Return about `most` moments, spread evenly over the process's life."""
    newest = process.last_snapshot(Category.METRICS)
    is_delta = _moment_after(SeriesTotals(_in_history, buckets=False), newest).is_delta
    first = next(process.frames(Category.METRICS), None)
    gap_ns = (newest[0].time_ns - first.time_ns) / most if newest and first else 0
    found: dict[int, MetricsMoment] = {}
    # A short run has few exports, so the interim snapshots between them are read too.
    for category in (Category.METRICS, *(() if is_delta or gap_ns > 2e9 else [Category.INTERIM])):
        totals, due = SeriesTotals(_in_history, buckets=False), 0.0
        for frames in _snapshots(process.frames(category)):
            time_ns = frames[0].time_ns
            if time_ns >= due or (newest and time_ns == newest[0].time_ns):
                found[time_ns], due = _moment_after(totals, frames), time_ns + gap_ns
            elif is_delta:
                totals.add(frames)
    return [found[time_ns] for time_ns in sorted(found)]


class RecentMoments:
    """A process's totals now and a little earlier, read from the end of its journal."""

    def __init__(self, writer: str) -> None:
        self.now = self.before = MetricsMoment()
        self._writer = writer
        # These three are used only under delta temporality, where every export must be added.
        self._reader, self._totals = reader.StreamReader(), SeriesTotals(_in_top, buckets=False)
        self._exports = deque([self.now], maxlen=_RECENT_SNAPSHOTS)

    def update(self, streams: Streams, looks_back: bool) -> None:
        """Read the newest snapshot into `now`, and with `looks_back` an older one into `before`."""
        exports = streams.get((self._writer, Category.METRICS), ())
        interims = streams.get((self._writer, Category.INTERIM), ())
        earlier = ([frame for _, frame in found] for found in reader.snapshots(exports))
        exported = next(earlier, [])
        interim = [frame for _, frame in reader.last_snapshot(interims)]
        newest = max(exported, interim, key=lambda frames: frames[0].time_ns if frames else 0)
        if not newest or newest[0].time_ns / 1e9 == self.now.time:
            return
        if not self.now.is_delta:
            self.now = _moment_after(SeriesTotals(_in_top, buckets=False), newest)
        if self.now.is_delta:
            while frames := self._reader.read(exports, 2**22):
                self._exports += (_moment_after(self._totals, each) for each in _snapshots(frames))
            self.before = self._exports[0]
            self.now = _moment_after(self._totals.copy(), interim if newest is interim else ())
            self.now.is_delta = True
        elif looks_back:
            for exported in islice(earlier, _RECENT_SNAPSHOTS):
                if self.now.time - exported[0].time_ns / 1e9 >= _RECENT_S:
                    break
            self.before = _moment_after(SeriesTotals(_in_top, buckets=False), exported)
