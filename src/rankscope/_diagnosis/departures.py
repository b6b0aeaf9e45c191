"""Some ranks have finished, and others still needed them. Either side can be the one at fault."""

from collections.abc import Sequence

from rankscope._base.text import rank_list
from rankscope._diagnosis import errors, exits, stalls
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding


def blame(
    evidence: Evidence, leavers: Sequence[Rank], waiters: Sequence[Rank], idle_s: float | None
) -> Finding:
    """`idle_s` is given if the waiters are still alive, and so the job is stalled."""
    waits = evidence.derive(WaitGraph).waits
    seen = stalls.waits(evidence, stalls.numbers(leavers), idle_s)
    is_stall = idle_s is not None
    waiting = rank_list(stalls.numbers(waiters))
    wait = waits.get(waiters[0].rank)
    inside = f" in {wait.operation}" if wait and wait.operation else ""
    for leaver in leavers:
        if error := errors.own_error(leaver):
            act = f"raised {errors.describe(error)}, caught it and exited"
            summary = f"{leaver.name} {act}, while {waiting} still waited for it{inside}"
            category, advice = errors.meaning(error)
            details = replace(seen, cause="exception", detail=errors.detail(error))
            certain = len(leavers) == 1 and (error.interrupted or error.how == "printed")
            return Finding(
                "exception",
                "error",
                summary,
                advice,
                category,
                [leaver.rank],
                certain,
                details,
                is_stall=is_stall,
            )
    own = waiters[0].collectives.find(wait.collective) if wait else None
    is_new = bool(own and own.first_time and "barrier" not in own.op)
    if own and (len(waiters) < len(leavers) or (len(waiters) == len(leavers) and is_new)):
        where = f" at {own.place}" if own.place else ""
        summary = (
            f"{waiters[0].name} entered{inside[3:]} alone{where and ','}{where}: "
            f"{rank_list(stalls.numbers(leavers))} had finished without calling it"
        )
        advice = "Every rank of a group must call each of its collectives, equally often."
        ranks, certain = stalls.numbers(waiters), len(waiters) == 1 < len(leavers)
        details = replace(seen, cause="collective_mismatch", detail=summary)
        return Finding(
            "collective_mismatch",
            "error",
            summary,
            advice,
            "code",
            ranks,
            certain,
            details,
            is_stall=is_stall,
        )
    if not own and len(waiters) == 1 < len(leavers) == evidence.world_size - 1:
        others = rank_list(stalls.numbers(leavers))
        summary = f"{waiters[0].name} still waited{inside} after {others} had finished"
        advice = "Give every rank as many batches, and decide together when to stop."
        details = replace(seen, cause="exit", detail=summary)
        return Finding(
            "exit",
            "error",
            summary,
            advice,
            "code",
            [waiters[0].rank],
            False,
            details,
            is_stall=is_stall,
        )
    first = leavers[0]
    act = exits.describe(first.exit) if first.exit else "exited"
    steps, theirs = first.steps, waiters[0].steps
    after = f" after {first.step_number(steps):,} steps" if steps and theirs else ""
    return Finding(
        "exit",
        "error",
        f"{first.name} {act}{after} while {waiting} still waited for it{inside}",
        "It finished early. Give every rank as many batches, and decide together when to stop.",
        "code",
        stalls.numbers(leavers),
        len(leavers) == 1 and not evidence.unheard,
        replace(seen, cause="exit", detail=act),
        is_stall=is_stall,
    )
