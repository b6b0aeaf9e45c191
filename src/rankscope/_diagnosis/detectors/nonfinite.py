"""The loss or a metric was not finite: on which rank, and at which step, that began."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base.text import rank_list
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.loss import Episode, Loss, NonFinite, metric_bit

# How long to wait for every rank to reach the step. One may have stopped, or run at its own pace.
_PATIENCE_S = 30.0


class RankEpisode(NamedTuple):
    rank: Rank
    episode: Episode

    @property
    def step(self) -> int:
        return self.episode.step or 0


class Origin(NamedTuple):
    first: RankEpisode
    ranks: list[int]
    """Those on which it began at that step."""
    later: list[int]
    peers: list[Rank]
    """The other ranks that have this value, and on which it was still finite."""


def detect(evidence: Evidence) -> list[Finding]:
    seen = [
        RankEpisode(rank, episode)
        for rank, loss in evidence.having(Loss)
        for episode in loss.episodes
    ]
    # One that passed must not hide a later one that lasts.
    lasting = [each for each in seen if each.episode.finite_at is None]
    passed = [each for each in seen if each.episode.finite_at is not None]
    found: dict[int | None, Finding] = {}
    known = {finding.key for finding in evidence.open("nonfinite")}
    for group in (lasting, passed):
        if origin := _choose(evidence, group):
            finding = _finding(evidence, origin)
            if evidence.final or finding.key in known or _is_settled(evidence, origin):
                found.setdefault(origin.first.episode.step, finding)
    return list(found.values())


def explain(cause: Finding, others: Sequence[Finding]) -> Finding:
    """Add to an exception that the loss had stopped being finite, which may be its cause."""
    lasting = (
        f for f in others if (d := f.details_as(NonFinite)) and not d.metric and d.finite_at is None
    )
    bad = next(lasting, None)
    is_vague = cause.kind in ("exception", "common_failure") and cause.category == "code"
    if not (bad and is_vague and cause.severity == "error") or cause.includes:
        return cause
    summary = f"{cause.summary}; before that, {bad.summary}"
    advice = f"{cause.advice} The error may follow from the loss. {bad.advice}"
    return replace(cause, summary=summary, advice=advice, includes=bad.identity)


def _matters(evidence: Evidence, each: RankEpisode) -> bool:
    weight = each.episode.weight
    if weight == "serious" or not evidence.final:
        return weight == "serious"
    return weight == "unsettled" or each.rank.ending == "failed"


def _choose(evidence: Evidence, seen: list[RankEpisode]) -> Origin | None:
    """Prefer the loss, which is the rank's own. A metric may have been reduced across ranks."""
    losses = [each for each in seen if each.episode.metric is None]
    metrics = [each for each in seen if each.episode.metric and _matters(evidence, each)]
    if metrics:
        name = min(metrics, key=lambda each: each.step).episode.metric
        metric = _origin(evidence, [each for each in seen if each.episode.metric == name])
    if not any(_matters(evidence, each) for each in losses):
        # A metric can be judged before the loss that it came from.
        awaits_loss = not evidence.final and any(s.episode.weight != "routine" for s in losses)
        return metric if metrics and not awaits_loss else None
    loss = _origin(evidence, losses)
    # Bad weights spoil every rank's loss at once. A metric may show their source a step before.
    if metrics and not loss.peers and metric.peers and metric.first.step == loss.first.step - 1:
        return metric
    return loss


def _origin(evidence: Evidence, seen: list[RankEpisode]) -> Origin:
    first = min(seen, key=lambda each: each.step)
    ranks = [each.rank.rank for each in seen if each.step == first.step]
    later = [each.rank.rank for each in seen if each.step > first.step]
    metric, began = first.episode.metric, set(ranks)

    def has_value(part: Loss) -> bool:
        return part.step is not None if metric is None else bool(part.metrics & metric_bit(metric))

    peers = [r for r, part in evidence.having(Loss) if r.rank not in began and has_value(part)]
    return Origin(first, ranks, later, peers)


def _has_reached(rank: Rank, origin: Origin, step: int) -> bool:
    if origin.first.episode.metric is None:
        loss = rank.part(Loss)
        return loss is not None and loss.step is not None and loss.step >= step
    return rank.steps >= step


def _is_settled(evidence: Evidence, origin: Origin) -> bool:
    """Whether every other rank has been heard on that step."""
    age, step = origin.first.episode.age_s, origin.first.step
    if age < 4 * evidence.delay_s:
        return False
    all_reached = all(_has_reached(rank, origin, step) for rank in origin.peers)
    return age >= _PATIENCE_S or (all_reached and not evidence.unheard)


def _finding(evidence: Evidence, origin: Origin) -> Finding:
    episode, ranks, peers = origin.first.episode, origin.ranks, origin.peers
    metric, step, finite_at = episode.metric, episode.step, episode.finite_at
    what = f"metric {metric!r}" if metric else "the loss"
    summary = f"{what} became {episode.value}{'' if step is None else f' at step {step}'}"
    who = origin.first.rank.name if len(ranks) == 1 else rank_list(ranks)
    is_named = episode.is_ranks_own and (bool(peers) or evidence.world_size == 1)
    if not episode.is_ranks_own:
        advice = "Suspect the learning rate, the precision, or a bad batch just before."
    elif is_named:
        summary += f" on {who}"
        summary += f", and later on {rank_list(origin.later)}" if origin.later else ""
        advice = f"Look at what rank {ranks[0]} was given then: its batch, labels and masks."
    else:
        everyone = len(ranks) == evidence.world_size
        summary += " on every rank" if everyone else f" on {who}, and no other rank has reported it"
        advice = (
            "Look at how it is computed. If it is reduced across ranks, record each rank's own."
            if metric
            else "Suspect the gradients of the step before, the learning rate, or the precision."
        )
    if finite_at is not None:
        summary += "; it was finite again" + (f" at step {finite_at}" if step is not None else "")
    elif not metric:
        advice += " Resume from a checkpoint from before that step."
    heard = all(_has_reached(rank, origin, step or 0) for rank in peers) and not evidence.unheard
    return Finding(
        "nonfinite",
        "warning",
        summary,
        advice,
        "unknown",
        ranks if is_named else [],
        is_named and heard and len(ranks) == 1,
        NonFinite(step, episode.value, metric, finite_at),
        str(step),
        began_at=episode.began_at,
        ended_at=episode.ended_at,
        step=step,
        last_step=None if step is None or finite_at is None else max(finite_at - 1, step),
    )
