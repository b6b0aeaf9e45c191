"""What the job, and each featured rank, was doing at each moment."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from rankscope._base.text import seconds
from rankscope._model.codec import Struct, replace
from rankscope._report.attempts import AttemptSummary
from rankscope._report.page.cards import Card
from rankscope._report.report import Report

JOB, OTHERS = "job", "other ranks"
_MAX_ATTEMPTS = 50
RowName = int | str


class Bar(Struct):
    since: float
    until: float
    state: str
    text: str
    label: str


class TimelineRow(Struct):
    row: RowName
    bars: list[Bar]


class FindingMark(Struct):
    number: int
    at: float
    title: str
    step: int | None
    row: RowName


class ResumeMark(Struct):
    attempt: int
    step: int
    reached: int
    """The step that the attempt before would have taken next."""


class TrialMark(Struct):
    trial: int
    at: float


class ShownTimeline(Struct):
    """The timeline as timeline.js gets it."""

    rows: list[TimelineRow]
    marks: list[FindingMark]
    resumes: list[ResumeMark]
    trials: list[TrialMark]
    counts_from_attempt: bool


def _state_during(card: Card, row: RowName) -> str | None:
    finding, period = card.finding, card.period
    if not (period.is_stall or period.is_failure):
        if row in finding.ranks or (row == JOB and not finding.cost_s):
            return "warning"
        return "slowed" if finding.cost_s else None
    if row == JOB:
        return "hung" if period.is_stall else "failed"
    if row in finding.ranks:
        return "culprit" if finding.certain else "suspect"
    return "waiting" if period.is_stall else "victim" if finding.ranks else "failed"


def _layers(
    attempt: AttemptSummary, end: float, cards: Sequence[Card], row: RowName
) -> Iterator[Bar]:
    """Yield one row's bars for one attempt. A later bar is drawn over an earlier one."""
    name, start = f"attempt {attempt.attempt}", attempt.started_at
    yield Bar(start, end, "running", f"{name}: {attempt.status}", name if row == JOB else "")
    if attempt.training_at:
        yield Bar(
            start, min(attempt.training_at, end), "starting", f"{name}, before its first step", ""
        )
    for card in sorted(cards, key=lambda c: (c.period.is_stall or c.period.is_failure, -c.number)):
        if card.finding.attempt == attempt.attempt and (state := _state_during(card, row)):
            since, until = max(card.period.since, start), min(card.period.until, end)
            is_named = row == JOB or state in ("culprit", "suspect")
            label = f"{state} {seconds(until - since)}" if row == JOB else state
            yield Bar(since, until, state, card.title, label if is_named else "")


def _flattened(layers: Sequence[Bar]) -> Iterator[Bar]:
    """Cut the bars so that none overlap, and the pointer is only ever on one."""
    edges = sorted({edge for bar in layers for edge in (bar.since, bar.until)})

    def on_top(piece: tuple[float, float]) -> Bar | None:
        covering = (bar for bar in reversed(layers) if bar.since <= piece[0] < bar.until)
        return next(covering, None)

    for bar, group in groupby(pairwise(edges), on_top):
        if bar:
            pieces = list(group)
            yield replace(bar, since=pieces[0][0], until=pieces[-1][1])


def _bars(report: Report, cards: Sequence[Card], row: RowName) -> Iterator[Bar]:
    now = report.started_at + report.duration_s
    reached = report.started_at if len(report.attempts) <= _MAX_ATTEMPTS else None
    for attempt in report.attempts[-_MAX_ATTEMPTS:]:
        if row == JOB and reached and reached < attempt.started_at:
            text = f"before attempt {attempt.attempt}"
            layers = [Bar(reached, attempt.started_at, "starting", text, "")]
            for launch in report.launches:
                if launch.queued_s and reached <= launch.started_at <= attempt.started_at:
                    since = max(launch.started_at - launch.queued_s, reached)
                    layers.append(Bar(since, launch.started_at, "queued", text, "queued"))
            yield from _flattened(layers)
        reached = attempt.ended_at or now
        if isinstance(row, str) or row < attempt.world_size:
            yield from _flattened(list(_layers(attempt, reached, cards, row)))


def build(report: Report, cards: Sequence[Card], featured: Sequence[int]) -> ShownTimeline:
    size = max((attempt.world_size for attempt in report.attempts), default=0)
    others = [OTHERS] if size > len(featured) else []
    ranks = featured if others else sorted(featured)
    rows: list[RowName] = [JOB, *ranks, *others] if size else []
    marks = []
    for card in cards:
        row = next((rank for rank in card.finding.ranks if rank in featured), JOB)
        marks.append(
            FindingMark(card.number, card.period.since, card.title, card.finding.step, row)
        )
    trained = [each for each in report.attempts if each.first_step is not None]
    return ShownTimeline(
        [TimelineRow(row, list(_bars(report, cards, row))) for row in rows],
        marks,
        [
            ResumeMark(after.attempt, after.first_step or 0, (before.last_step or 0) + 1)
            for before, after in pairwise(trained)
            if "attempt" not in (before.steps_from, after.steps_from)
        ],
        [TrialMark(each.trial, each.started_at) for each in report.trials],
        any(each.steps_from == "attempt" for each in trained),
    )
