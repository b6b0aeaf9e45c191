"""Ranks wait for one another in a circle, in different groups or in sends and receives."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base.text import rank_list
from rankscope._diagnosis import errors, stalls
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.collectives import Transfers

_STUCK_S = 4.0


def _is_usual(graph: WaitGraph, rank: Rank) -> bool | None:
    if collective := graph.waits[rank.rank].collective:
        own = rank.collectives.find(collective)
        return own.usual if own else None
    return bool((transfers := rank.part(Transfers)) and transfers.usual)


def _short_counts(evidence: Evidence, graph: WaitGraph, circle: Sequence[Rank]) -> list[Rank]:
    """Ranks that have posted fewer sends or receives than is usual in the job."""
    counts = {
        rank.rank: [n for pair in (graph.posted(rank.rank) or {}).values() for n in pair if n]
        for rank in evidence.ranks
    }
    tally = Counter(count for each in counts.values() for count in each).most_common(2)
    if len(tally) < 2 or tally[0][1] < 3 or tally[1][1] == tally[0][1]:
        return []
    off = [rank for rank in circle if any(count != tally[0][0] for count in counts[rank.rank])]
    # A stage that still waits for its input is short of output through no fault of its own.
    return off if len(off) == 1 else [rank for rank in off if graph.waits[rank.rank].collective]


class _Suspects(NamedTuple):
    ranks: list[Rank]
    act: str
    broke_order: bool = False


def _suspects(evidence: Evidence, circle: Sequence[Rank]) -> _Suspects:
    graph = evidence.derive(WaitGraph)
    raised = [rank for rank in circle if errors.own_error(rank)]
    if len(raised) == 1 and (error := errors.own_error(raised[0])):
        act = f"raised {errors.describe(error)}, and its clean-up is part of a deadlock"
        return _Suspects(raised, act)
    if len(off := _short_counts(evidence, graph, circle)) == 1:
        return _Suspects(off, "has skipped a send or a receive, or made one too many")
    usual = {rank.rank: _is_usual(graph, rank) for rank in circle}
    astray = [rank for rank in circle if usual[rank.rank] is False]
    if astray and len(astray) <= list(usual.values()).count(True):
        return _Suspects(astray, "broke its usual order of calls", broke_order=True)
    behind = _out_of_step(evidence, graph, circle)
    return _Suspects(behind, "is out of step with the groups like its own")


def _out_of_step(evidence: Evidence, graph: WaitGraph, circle: Sequence[Rank]) -> list[Rank]:
    """In a mesh, the sibling groups show how many collectives a group should have had by now."""
    for waiter in circle:
        wait = graph.waits[waiter.rank]
        if wait.collective is None:
            continue
        key, seq = wait.collective
        siblings = {
            group.recent[-1].seq
            for rank in evidence.ranks
            for other, group in rank.collectives.groups.items()
            if other != key and group.label == waiter.collectives.groups[key].label
        }
        if len(siblings) == 1:
            went_on = siblings.pop() >= seq
            return evidence.pick(wait.awaited or ()) if went_on else [waiter]
    return []


def detect(evidence: Evidence) -> list[Finding]:
    known = next(iter(evidence.open("deadlock")), None)
    if evidence.final:
        if known and not all(rank.ending == "finished" for rank in evidence.ranks):
            return [known]
        if not evidence.ended("timed_out") or evidence.ended("failed"):
            return []
    elif not evidence.hang_timeout or not any(rank.idle_s >= _STUCK_S for rank in evidence.ranks):
        return []
    graph = evidence.derive(WaitGraph)
    if not (circle := evidence.pick(graph.cycle())):
        return []
    waits = [graph.waits[rank.rank] for rank in circle]
    # NCCL's hosts do not block, so one of them may yet queue what breaks the circle.
    proven = all(wait.proven and wait.backend != "nccl" for wait in waits)
    # The ranks' statuses differ in age, so allow for that to be sure that the waits overlap.
    patience = min(_STUCK_S, evidence.hang_timeout) + 2 * evidence.delay_s
    idle = min(rank.idle_s for rank in circle)
    if not evidence.final and idle < (patience if proven else evidence.hang_timeout):
        return []
    if known:
        return [known]
    suspects, act, broke_order = _suspects(evidence, circle)
    ranks = stalls.numbers(suspects)
    parts = [f"{rank_list(stalls.numbers(circle))} wait for one another"]
    if suspects:
        parts = [f"{suspects[0].name} {act}", *stalls.whereabouts(suspects[0]), *parts]
    elif place := circle[0].stack.place:
        parts.append(f"rank {circle[0].rank} is at {place}")
    summary = "; ".join([*parts, *stalls.who_waits(evidence, graph.waits, ranks)])
    return [
        Finding(
            "collective_mismatch",
            "error",
            f"deadlock: {summary}",
            "Ranks that share groups or exchange messages must make those calls in matching order.",
            "code",
            ranks,
            proven and len(ranks) == 1 and broke_order,
            replace(stalls.waits(evidence, ranks, idle), cause="hang", detail=summary),
            is_stall=True,
        )
    ]
