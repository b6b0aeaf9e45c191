"""The job exited with 0, but only because it caught the error that ended its training."""

from collections.abc import Mapping, Sequence

from rankscope._base.text import rank_list
from rankscope._diagnosis import errors, stalls
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Failure, Finding
from rankscope._model.parts.errors import Error

_PROMPTLY_S = 5.0
_HIDDEN = "the error was caught, so the exit status does not show it"


def detect(evidence: Evidence) -> list[Finding]:
    if not evidence.final:
        return []
    finished = evidence.ended("finished")
    last = {rank.rank: error for rank in finished if (error := errors.fatal_error(rank))}
    # If no step was taken, the error counts only if every rank met it and then exited at once.
    never_trained = len(last) == evidence.world_size and all(
        rank.exit
        and not rank.steps
        and rank.exit.time - last[rank.rank].time < _PROMPTLY_S
        and not (last[rank.rank].moves_since or last[rank.rank].went_on)
        for rank in finished
    )
    ended = [
        rank
        for rank in evidence.pick(last)
        if (never_trained or last[rank.rank].interrupted) and _is_unplanned(last[rank.rank])
    ]
    if not ended:
        return []
    if own := [rank for rank in ended if errors.own_error(rank)]:
        return [_caught_error(evidence, own, last, is_own=True)]
    # These only lost a peer, so the cause is with a rank that did not.
    others = [rank for rank in finished if rank not in ended]
    if own := [rank for rank in others if errors.own_error(rank)]:
        return [_caught_error(evidence, own, last, is_own=True)]
    if leavers := [rank for rank in others if rank.rank not in last]:
        return [_left_early(leavers, ended, last[ended[0].rank])]
    return [_caught_error(evidence, ended, last, is_own=False)]


def _is_unplanned(error: Error) -> bool:
    """A program may end its training with an exception, but not with one of the known faults."""
    return not error.expected or errors.signature_of(error) is not None


def _left_early(leavers: Sequence[Rank], victims: Sequence[Rank], error: Error) -> Finding:
    timed_out = (found := errors.signature_of(error)) is not None and found.role == "timed_out"
    # After a timeout, blame the rank that left last. After a lost connection, the first.
    order = sorted(leavers, key=lambda rank: rank.exit.time if rank.exit else 0, reverse=timed_out)
    waiting = rank_list(stalls.numbers(victims))
    act = f"kept {waiting} waiting" if timed_out else f"exited while {waiting} still needed it"
    return Finding(
        "exit",
        "warning",
        f"{order[0].name} {act}, which ended their training with {errors.describe(error)}; "
        f"{_HIDDEN}",
        "Training did not finish. Look for an error that this rank hides, or why it stops early.",
        "code",
        stalls.numbers(order),
        details=Failure(detail=errors.detail(error)),
    )


def _caught_error(
    evidence: Evidence, ranks: Sequence[Rank], last: Mapping[int, Error], is_own: bool
) -> Finding:
    first = min(ranks, key=lambda rank: last[rank.rank].time)
    error = errors.own_error(first) or last[first.rank]
    alike = [
        rank.rank
        for rank in ranks
        if (last[rank.rank].type, last[rank.rank].location)
        == (last[first.rank].type, last[first.rank].location)
    ]
    category, advice = errors.meaning(error)
    is_common = len(alike) > max(evidence.world_size / 2, 1) or not is_own
    who = "every rank" if len(alike) == evidence.world_size > 1 else rank_list(alike)
    return Finding(
        "common_failure" if is_common else "exception",
        "warning",
        f"{first.name if len(alike) == 1 else who} ended on {errors.describe(error)}; {_HIDDEN}",
        f"Training did not finish. {advice}",
        category,
        [] if is_common else stalls.numbers(ranks),
        details=Failure(detail=errors.detail(error), location=error.location),
    )
