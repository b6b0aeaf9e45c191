"""The job exited with 0, but only because it caught the error that ended its training."""

from rankscope._base.text import rank_list
from rankscope._diagnosis import errors, stalls
from rankscope._diagnosis.evidence import Evidence
from rankscope._diagnosis.finding import Finding

_PROMPTLY_S = 5.0


def detect(evidence: Evidence) -> list[Finding]:
    if not evidence.final:
        return []
    finished = evidence.ended("finished")
    last = {rank.rank: error for rank in finished if (error := errors.fatal_error(rank.parts))}
    # With no step to show where training was, all ranks must have met it, and left at once.
    never_trained = len(last) == evidence.world_size and all(
        rank.exit
        and not rank.parts.get("steps")
        and rank.exit.time - last[rank.rank]["time"] < _PROMPTLY_S
        and not last[rank.rank].get("moves_since")
        for rank in finished
    )
    ended = [
        rank for rank in evidence.pick(last) if never_trained or last[rank.rank].get("interrupted")
    ]
    if not ended:
        return []
    own = [rank for rank in ended if errors.own_error(rank.parts)]
    first = min(own or ended, key=lambda rank: last[rank.rank]["time"])
    error = errors.own_error(first.parts) or last[first.rank]
    alike = [
        rank.rank
        for rank in own or ended
        if all(
            last[rank.rank].get(key) == last[first.rank].get(key) for key in ("type", "location")
        )
    ]
    category, advice = errors.meaning(error)
    is_common = len(alike) > max(evidence.world_size / 2, 1) or not own
    who = "every rank" if len(alike) == evidence.world_size > 1 else rank_list(alike)
    return [
        Finding(
            "common_failure" if is_common else "exception",
            "warning",
            f"{first.name if len(alike) == 1 else who} ended on {errors.describe(error)}; "
            "the error was caught, so the exit status does not show it",
            f"Training did not finish. {advice}",
            category,
            [] if is_common else stalls.numbers(own),
            evidence={"detail": errors.detail(error), "location": error.get("location", "")},
        )
    ]
