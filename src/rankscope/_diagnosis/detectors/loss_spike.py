"""The loss left its course: at which step, by how much, where first, and whether it came back."""

from collections.abc import Sequence

from rankscope._base.text import rank_list
from rankscope._diagnosis import resuming
from rankscope._diagnosis.peers import ranks_of, split_by
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.spikes import LossSpike, Spike, Spikes

RankSpike = tuple[Rank, Spike]

_SAME_SPIKE_STEPS = 16
# A spike of fewer steps is one hard batch, unless it lifts the mean of all ranks far above noise.
_LASTING_STEPS, _BRIEF_OVER_NOISE = 3, 20
_PATIENCE_S = 30.0
_MAX_FINDINGS = 8


def detect(evidence: Evidence) -> list[Finding]:
    known = {finding.key: finding for finding in evidence.open("loss_spike")}
    for members in split_by(evidence.having(Spikes), lambda each: each[0].role):
        seen = ((rank, spike) for rank, part in members for spike in part.spikes)
        judged = min(part.step for _, part in members)
        for spikes in _together(sorted(seen, key=lambda each: each[1].step)):
            rank, first = spikes[0]
            key = f"{rank.role} {first.step}".strip()
            is_heard = judged >= first.step + _LASTING_STEPS and not evidence.unheard
            is_due = is_heard or evidence.final or evidence.at - first.began_at >= _PATIENCE_S
            if key in known or (is_due and _matters(spikes, len(members))):
                known[key] = _finding(evidence, spikes, len(members), is_heard, key)
    return sorted(known.values(), key=lambda finding: finding.began_at)[-_MAX_FINDINGS:]


def _together(in_order: Sequence[RankSpike]) -> list[list[RankSpike]]:
    """Join the ranks' spikes that begin soon after another, or while it lasts."""
    groups: list[list[RankSpike]] = []
    until = -1
    for each in in_order:
        spike = each[1]
        if spike.step > until:
            groups.append([])
        groups[-1].append(each)
        length = spike.steps_high if spike.recovered_at is None else spike.recovered_at - spike.step
        until = max(until, spike.step + length + _SAME_SPIKE_STEPS)
    return groups


def _matters(spikes: Sequence[RankSpike], ranks: int) -> bool:
    if any(spike.steps_high >= _LASTING_STEPS for _, spike in spikes):
        return True
    rise = sum(spike.peak - spike.level for _, spike in spikes) / ranks
    first = spikes[0][1]
    return rise > max(_BRIEF_OVER_NOISE * first.noise, abs(first.level))


def _finding(
    evidence: Evidence, spikes: Sequence[RankSpike], ranks: int, is_heard: bool, key: str
) -> Finding:
    rank, first = spikes[0]
    began = ranks_of(each for each in spikes if each[1].step == first.step)
    affected = {each.rank for each, _ in spikes}
    peak, step = max(spike.peak for _, spike in spikes), rank.step_number(first.step)
    # In a rise that all ranks share, noise decides which of them passes its limit first.
    stands_out = first.opening - first.level > 2 * _LASTING_STEPS * first.noise
    is_named = 2 * len(began) <= ranks and (stands_out or len(affected) == len(began))
    summary = f"the loss rose from {first.level:.3g} to {peak:.3g} at step {step}"
    if is_named:
        who = rank.name if len(began) == 1 else rank_list(began)
        summary += f", {'first' if len(affected) > len(began) else 'only'} on {who}"
        advice = f"Look at the batch that rank {began[0]} was given then."
    else:
        everyone = len(affected) == ranks
        summary += (" on every rank" if everyone else f" on {rank_list([*affected])}") * (ranks > 1)
        advice = (
            "Look at what changed then: the learning rate, the data, or weights that were loaded. "
            "Clipping the gradients or a lower learning rate may prevent it."
        )
    ends = [(spike.recovered_at, spike.ended_at) for _, spike in spikes if spike.recovered_at]
    recovered_at, ended_at = max(ends) if len(ends) == len(spikes) else (None, None)
    if recovered_at:
        summary += f"; it recovered at step {rank.step_number(recovered_at)}"
    else:
        is_over = evidence.final or rank.trial_of(first.step) != rank.trial
        summary += f", and {'did not recover' if is_over else 'has not recovered yet'}"
        advice += f" {resuming.advice(evidence, rank, first.step)}"
    return Finding(
        "loss_spike",
        "warning",
        summary,
        advice,
        "unknown",
        began if is_named else [],
        is_named and stands_out and is_heard and len(began) == 1,
        LossSpike(first.level, peak, bool(recovered_at), len(affected)),
        key,
        began_at=first.began_at,
        ended_at=ended_at,
        step=step,
        last_step=rank.step_number(recovered_at - 1) if recovered_at else None,
        trial=rank.trial_of(first.step),
    )
