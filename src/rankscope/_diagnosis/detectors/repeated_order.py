"""A loader that should shuffle, and gives the same order in each epoch."""

from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding
from rankscope._model.parts.data import EpochOrder, RepeatedOrder


def detect(evidence: Evidence) -> list[Finding]:
    if known := evidence.open("repeated_order"):
        return known
    return [
        Finding(
            "repeated_order",
            "warning",
            f"the loader's {order.sampler} should shuffle, but each epoch has the same order"
            + ": `set_epoch` was not called with a new number" * order.lacks_set_epoch,
            "Call the sampler's `set_epoch(epoch)` before each epoch."
            if order.lacks_set_epoch
            else "Seed its generator once, or add the epoch to the seed. If you seed everything "
            "for an evaluation, restore the generators afterwards.",
            "code",
            certain=True,
            details=RepeatedOrder(order.sampler),
            began_at=order.began_at,
            step=rank.step_number(order.step),
            trial=rank.trial_of(order.step),
        )
        for rank, order in evidence.having(EpochOrder)[:1]
    ]
