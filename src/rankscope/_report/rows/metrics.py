"""One row for each recorded value."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rankscope._base import names
from rankscope._base.errors import warn_once
from rankscope._base.records import Attributes
from rankscope._export.journal.layout import Category
from rankscope._model.parts.progress import Numbering
from rankscope._report.reading import values
from rankscope._report.reading.numbering import numberings
from rankscope._report.reading.processes import Process
from rankscope._report.reading.runs import Run
from rankscope._report.reading.series import Reading, SeriesTotals, TimedValue
from rankscope._report.reading.values import Chunk

Row = dict[str, Any]
FIELDS = ("name", "value", "step", "rank", "attempt", "time", "trial")
_ROLE, _THINNED = "role", "extremes_only"


class Source(NamedTuple):
    """A process, and its place in the job."""

    process: Process
    numbering: Numbering

    @property
    def role(self) -> Attributes:
        role = self.process.resource.attributes.get(names.ROLE)
        return {_ROLE: role} if role and role != "default" else {}


class Block(NamedTuple):
    """Rows that differ only in the columns of their chunk."""

    chunk: Chunk
    rank: int | None
    attempt: int | None
    extra: Attributes
    """The series' attributes, and the fields that not every row has."""

    def rows(self) -> Iterator[Row]:
        chunk, rank, attempt, extra = self
        for value, step, time, trial in zip(
            chunk.values, chunk.steps, chunk.times, chunk.trials, strict=True
        ):
            yield {
                "name": chunk.name,
                "value": value,
                "step": step,
                "rank": rank,
                "attempt": attempt,
                "time": time,
                "trial": trial,
                **extra,
            }


def sources(run: Run) -> list[Source]:
    """By world, attempt and rank. Each world's supervisors come after its workers."""
    return [source for world in run.worlds for source in _sources_in(world)]


def _sources_in(run: Run) -> list[Source]:
    processes = run.processes()
    known = numberings(processes)
    for process in processes:
        if (segments := process.segments(Category.VALUES)) and segments[0].number:
            problem = (
                "the oldest values were deleted to keep the journal within RANKSCOPE_DIR_MAX_MB"
            )
            warn_once(f"job {run.name}: {problem}")
    processes.sort(key=lambda p: (p.is_agent, p.resource.attempt, p.rank or 0, p.first_write))
    return [Source(each, known.get(each.name) or Numbering()) for each in processes]


def _block(source: Source, chunk: Chunk, rank: int | None) -> Block:
    taken = (*FIELDS, _THINNED, *source.role)
    extra = {f"attribute.{k}" if k in taken else k: v for k, v in chunk.attributes.items()}
    extra |= {_THINNED: True} if chunk.is_thinned else {}
    if source.process.is_agent:  # It outlives its attempts, and its role is not the rank's.
        return Block(chunk, rank, None, extra)
    return Block(chunk, rank, source.process.resource.attempt, source.role | extra)


def _news(reading: Reading, before: Reading | None, since: float, now: float) -> list[TimedValue]:
    """What an export adds: a gauge's values, a counter's total, or a histogram's latest mean."""
    if reading.kind == "histogram":
        count = reading.histogram.total - (before.histogram.total if before else 0)
        total = reading.histogram.sum - (before.histogram.sum if before else 0)
        return [TimedValue(now, total / count)] if count > 0 else []
    found = [each for each in reading.extremes if each.time > since]
    last = found[-1].value if found else before.value if before else None
    return found if reading.value == last else [*found, TimedValue(now, reading.value)]


def _exported(source: Source, wanted: Callable[[str], bool], logged: set[str]) -> Iterator[Block]:
    """The series of which only the periodic exports are kept, and so have no step."""
    process, totals = source.process, SeriesTotals(buckets=False)
    latest: dict[tuple[str, str], tuple[Reading, float]] = {}
    for frame in process.all_exports():
        for reading in totals.add([frame]):
            name, key = reading.label, (reading.name, repr(reading.attributes))
            if reading.name == names.STALE or reading.name.endswith(names.DISTRIBUTION_SUFFIX):
                continue  # They only restate a gauge.
            if not wanted(name) or (name in logged and reading.kind == "gauge"):
                continue
            if name in logged and name == names.STEP_DURATION:
                continue
            before, since = latest.get(key, (None, 0.0))
            news = _news(reading, before, since, totals.time)
            latest[key] = reading, totals.time
            if news:
                times, found = zip(*news, strict=True)
                unknown, attributes = [None] * len(news), reading.own_attributes(process.is_agent)
                chunk = Chunk(
                    name, attributes, found, times, unknown, unknown, bool(reading.exemplars)
                )
                yield _block(source, chunk, reading.rank if process.is_agent else process.rank)


def _blocks(found: list[Source], wanted: Callable[[str], bool]) -> Iterator[Block]:
    for source in found:
        logged = set()
        for chunk in values.chunks(*source, wanted):
            logged.add(chunk.name)
            if chunk.is_thinned:
                warn_once(f"{chunk.name!r} came too fast to keep whole; see the field {_THINNED}")
            yield _block(source, chunk, source.process.rank)
        yield from _exported(source, wanted, logged)


def blocks(run: Run, name: str | None) -> Iterator[Block]:
    """If no metric has the name, it stands for rankscope's own: `loss` for `rankscope.loss`."""
    found = sources(run)
    for wanted in [bool] if name is None else [name.__eq__, f"rankscope.{name}".__eq__]:
        has_any = False
        for block in _blocks(found, wanted):
            has_any = True
            yield block
        if has_any:
            return
