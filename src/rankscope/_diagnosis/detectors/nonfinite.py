"""The loss or a metric was not finite: on which rank, and at which step, that began."""

from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base.text import rank_list
from rankscope._diagnosis import resuming
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.loss import Episode, Loss, NanSource, NonFinite, metric_bit

# How long to wait for every rank to reach the step. One may have stopped, or run at its own pace.
_PATIENCE_S = 30.0


class RankEpisode(NamedTuple):
    rank: Rank
    episode: Episode

    @property
    def step(self) -> int:
        return self.episode.step or 0

    @property
    def trial(self) -> int:
        return self.rank.trial_of(self.step)

    @property
    def has_recovered(self) -> bool:
        """The next trial's loss is another model's."""
        finite_at = self.episode.finite_at
        return finite_at is not None and self.rank.trial_of(finite_at) == self.trial


class Origin(NamedTuple):
    first: RankEpisode
    ranks: list[int]
    """Those on which it began at that step."""
    later: list[int]
    peers: list[Rank]
    """The other ranks that have this value, and on which it was still finite."""


def detect(evidence: Evidence) -> list[Finding]:
    groups: dict[tuple[bool, str, int], list[RankEpisode]] = {}
    for rank, loss in evidence.having(Loss):
        for each in (RankEpisode(rank, episode) for episode in loss.episodes):
            # One that passed must not hide a later one that lasts.
            groups.setdefault((each.has_recovered, rank.role, each.trial), []).append(each)
    found: dict[int | None, Finding] = {}
    known = {finding.key for finding in evidence.open("nonfinite")}
    for _, group in sorted(groups.items()):
        if origin := _choose(evidence, group):
            finding = _finding(evidence, origin)
            if evidence.final or finding.key in known or _is_settled(evidence, origin):
                found.setdefault(origin.first.episode.step, finding)
    return list(found.values())


def explain(cause: Finding, others: Sequence[Finding]) -> Finding:
    """Add to an exception that the loss had stopped being finite, which may be its cause."""
    lasting = (
        f for f in others if (d := f.details_as(NonFinite)) and not d.metric and not f.ended_at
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
    # A bad gradient that left the loss finite was skipped, and says nothing of a bad loss.
    losses = [each for each in losses if each.episode.reached_loss] or losses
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

    others = (r for r, part in evidence.having(Loss) if r.rank not in began and has_value(part))
    peers = [rank for rank in others if rank.role == first.rank.role]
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


def _place(source: NanSource | None, in_gradient: bool) -> str:
    """Where in the step it began, as a clause of the summary."""
    if in_gradient:
        operation = f" of {source.operation}" if source else ""
        module = f" in `{source.module}`" if source and source.module else ""
        return f"; it began in the backward pass{operation}{module}, while the loss was finite"
    if source is None:
        return "; it began in the forward pass"
    if not source.module:
        return "; it began in the forward pass, outside every module"
    was = "was already not finite" if source.input_was_bad else "was finite"
    return f"; it began in the forward pass of `{source.module}`, whose input {was}"


def _what_to_look_at(episode: Episode, who: str) -> str:
    source = episode.source
    if episode.in_gradient:
        advice = (
            "Look for a root, norm, logarithm or division at zero, also where it is masked out."
        )
    elif source and source.module and not source.input_was_bad:
        return f"Look at the arithmetic and the weights of `{source.module}`."
    elif source and not source.module:
        return f"Look at how the loss is computed, and at the labels and masks of {who} then."
    else:
        advice = f"Look at what {who} was given then: its batch, labels and masks."
    can_trace = source is None and episode.metric is None
    return advice + " RANKSCOPE_TRACE_NAN=1 names the layer." * can_trace


def _finding(evidence: Evidence, origin: Origin) -> Finding:
    first, ranks, peers = origin.first, origin.ranks, origin.peers
    episode, rank = first.episode, first.rank
    metric, source = episode.metric, episode.source
    step = None if episode.step is None else rank.step_number(episode.step)
    what = (
        f"metric {metric!r}" if metric else f"the {'gradient' if episode.in_gradient else 'loss'}"
    )
    summary = f"{what} became {episode.value}{'' if step is None else f' at step {step}'}"
    who = rank.name if len(ranks) == 1 else rank_list(ranks)
    is_named = episode.is_ranks_own and (bool(peers) or evidence.world_size == 1)
    # If every rank's loss goes at once, the step before may have spoilt the weights.
    is_placed = not metric and bool(peers or source or episode.in_gradient)
    place = _place(source, episode.in_gradient) if is_placed else ""
    if not episode.is_ranks_own:
        advice = "Suspect the learning rate, the precision, or a bad batch just before."
    elif is_named:
        summary += f" on {who}"
        summary += f", and later on {rank_list(origin.later)}" if origin.later else ""
        summary += place
        advice = _what_to_look_at(episode, f"rank {ranks[0]}")
    else:
        everyone = len(ranks) == evidence.world_size
        summary += " on every rank" if everyone else f" on {who}, and no other rank has reported it"
        summary += place
        advice = (
            "Look at how it is computed. If it is reduced across ranks, record each rank's own."
            if metric
            else "Suspect the gradients of the step before, the learning rate, or the precision."
        )
        advice += f" {_what_to_look_at(episode, 'each rank')}" if is_placed else ""
    details = NonFinite(step, episode.value, metric, None)
    if first.has_recovered and episode.finite_at is not None:
        details.finite_at = rank.step_number(episode.finite_at)
        summary += "; it was finite again"
        summary += "" if step is None else f" at step {details.finite_at}"
    elif not metric and episode.reached_loss:
        advice += f" {resuming.advice(evidence, rank, first.step + episode.in_gradient)}"
    if is_placed:
        details.phase = "backward" if episode.in_gradient else "forward"
    if source:
        details.module, details.operation = source.module or None, source.operation or None
        details.input_was_bad = None if episode.in_gradient else source.input_was_bad
    heard = all(_has_reached(each, origin, first.step) for each in peers) and not evidence.unheard
    last = None if step is None or episode.finite_at is None else episode.finite_at - 1
    return Finding(
        "nonfinite",
        "warning",
        summary,
        advice,
        "unknown",
        ranks if is_named else [],
        is_named and heard and len(ranks) == 1,
        details,
        str(episode.step),
        began_at=episode.began_at,
        ended_at=episode.ended_at,
        step=step,
        last_step=None if last is None else rank.step_number(max(last, first.step)),
        trial=first.trial,
    )
