"""From which checkpoint to resume, to get back to before a trouble."""

from rankscope._base.text import plural
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.progress import Checkpoints


def advice(evidence: Evidence, rank: Rank, count: int) -> str:
    """A sentence, for a trouble that showed at the step with this count.

    A checkpoint from just before that step is left out, as it has the weights that caused it.
    """
    trial = rank.trial_of(count)
    saved = [
        each
        for peer, part in evidence.having(Checkpoints)
        if peer.role == rank.role
        for each in part.latest
        if trial in (rank.trial_of(each.count), rank.trial_of(each.count - 1))
    ]
    start = rank.numbering.start_of_trial(count)
    earlier = [e for e in saved if e.count < count and (e.count > start or not start)]
    if last := max(earlier, key=lambda each: each.count, default=None):
        steps = plural(rank.step_number(last.count), "step")
        return f"Resume from {last.path}, saved after {steps}."
    if later := min((e for e in saved if e.count >= count), key=lambda e: e.count, default=None):
        return f"Resume from a checkpoint from before that step: {later.path} is too late."
    return "Resume from a checkpoint from before that step."
