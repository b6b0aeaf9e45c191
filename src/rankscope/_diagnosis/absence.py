"""Which ranks a stalled job is waiting for: the roots of its wait-for graph."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rankscope._diagnosis import stalls
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.parts.collectives import Collectives
from rankscope._model.parts.stack import Stack

_FROZEN = ("stopped", "silent", "unresponsive")
_MIN_PAUSE_S, _TIMES_LONGEST = 20.0, 5
# Stacks and dumps are requested only once a timeout has passed. They get this long to arrive.
_ANSWER_S = 4.0


Reason = Literal["absent", "likely_absent", "stuck", "outlives", "gpu_behind", "gpu_not_there"]
_WORDS: dict[Reason, str] = {
    "absent": "did not arrive",
    "likely_absent": "seems to hold up the others",
    "stuck": "is stuck",
    "outlives": "is still running after the others have exited",
    "gpu_behind": "has a GPU that is still in {}, which its peers have completed",
    "gpu_not_there": "has queued a collective that its GPU never reached",
}


class Absence(NamedTuple):
    suspects: Sequence[Rank]
    reason: Reason
    """Why the first suspect is one."""
    proven: bool
    waiters: Sequence[int]
    idle_s: float


def describe(absence: Absence, evidence: Evidence) -> str:
    """What the first suspect did, in words that follow its name."""
    operation = evidence.derive(WaitGraph).left_behind.get(absence.suspects[0].rank)
    return _WORDS[absence.reason].format(operation)


def longest_pause_s(evidence: Evidence) -> float:
    return max((rank.longest_pause_s for rank in evidence.ranks), default=0.0)


def unusual_pause_s(evidence: Evidence) -> float:
    """How long a pause must be to count as far longer than this job's usual ones."""
    return max(_MIN_PAUSE_S, _TIMES_LONGEST * longest_pause_s(evidence))


def awaits_answers(evidence: Evidence, absence: Absence, patience: float) -> bool:
    """Whether an idle rank's dump, or a suspect's stack, may be about to arrive."""

    def lacks_stack(rank: Rank) -> bool:
        is_asked = not rank.part(Stack) or rank.native_stack is None
        return is_asked and rank.condition in ("running", "unresponsive")

    def lacks_dump(rank: Rank) -> bool:
        return bool(rank.part(Collectives)) and not rank.collectives.is_dumped

    idle = (r for r in evidence.ranks if r.condition == "running" and r.idle_s >= patience / 2)
    is_incomplete = any(map(lacks_stack, absence.suspects)) or any(map(lacks_dump, idle))
    return is_incomplete and absence.idle_s < patience + _ANSWER_S


def find_absence(evidence: Evidence, patience: float) -> Absence | None:
    """None unless some ranks have waited for `patience` seconds, for ranks that are idle too."""
    if {rank.condition for rank in evidence.ranks} - {"exited"} == {"stopped"}:
        return None  # The job is suspended, as by Ctrl-Z.
    graph, ranks = evidence.derive(WaitGraph), evidence.by_rank

    def is_idle(rank: Rank) -> bool:
        return rank.idle_s >= patience or rank.condition in ("exited", "unobserved")

    stuck = [number for number in graph.waits if ranks[number].idle_s >= patience]
    traced = [number for number in stuck if graph.waits[number].awaited is not None]
    roots = graph.roots(traced)
    busy = [root for root in roots if root in ranks and not is_idle(ranks[root])]
    idle_roots = evidence.pick(sorted(set(roots) - set(busy)))
    # A root that is itself inside torch.distributed may only be waiting in a way that we miss.
    if free := [rank for rank in idle_roots if rank.rank not in graph.waits]:
        waiters = sorted(graph.behind(stalls.numbers(free)))
        idle = min((ranks[number].idle_s for number in waiters), default=0.0)
        longest = max((ranks[number].idle_s for number in waiters), default=0.0)
        all_heard = all(root in ranks for root in roots)
        seen = all(rank.condition != "unobserved" for rank in free)
        free.sort(
            key=lambda rank: (stalls.blocking_error(rank) is None, rank.condition not in _FROZEN)
        )
        proven = seen and all_heard and len(free) == len(idle_roots) and not busy
        proven &= unrecorded_backend(evidence) is None
        return Absence(
            free, _reason(free[0], graph), proven, waiters, idle if idle >= patience else longest
        )
    everyone = list(ranks.values())
    if not all(map(is_idle, everyone)):
        held_up = graph.behind(busy)
        if not (stuck := [number for number in traced if number not in held_up]):
            return None
        everyone = evidence.pick(stuck)
    elif not stuck and (
        any(rank.condition == "unobserved" for rank in everyone)
        or not any(rank.has_begun and rank.condition != "exited" for rank in everyone)
    ):
        return None
    idle = min((rank.idle_s for rank in everyone if rank.idle_s >= patience), default=patience)
    suspects, reason, proven = _by_elimination(evidence, everyone, idle_roots, bool(traced))
    return Absence(
        suspects, reason, proven, sorted(graph.waits.keys() - stalls.numbers(suspects)), idle
    )


def unrecorded_backend(evidence: Evidence) -> str | None:
    named = (rank.collectives.unrecorded for rank in evidence.ranks)
    return next(filter(None, named), None)


def is_creating_group(rank: Rank) -> bool:
    return any(frame.endswith(" in new_group") for frame in rank.stack.frames)


def _reason(rank: Rank, graph: WaitGraph) -> Reason:
    if rank.rank in graph.left_behind:
        return "gpu_behind"
    recent = [each for group in rank.collectives.groups.values() for each in group.recent]
    if any(each.pending and each.started is False for each in recent):
        return "gpu_not_there"
    return "absent"


def _by_elimination(
    evidence: Evidence, stalled: Sequence[Rank], roots: Sequence[Rank], traced: bool
) -> tuple[Sequence[Rank], Reason, bool]:
    """The suspects, the reason and whether it is proven, where the wait graph shows no root."""
    waits = evidence.derive(WaitGraph).waits
    if evidence.world_size == 1:
        return stalled, "stuck", True
    if evidence.unheard:  # A rank that has not been heard from may be the one awaited.
        outside = [rank for rank in stalled if rank.rank not in waits]
        return outside if len(outside) < len(stalled) else [], "likely_absent", False
    if roots:
        if all(map(is_creating_group, roots)):  # They wait for ranks that made another call.
            return [], "absent", False
        return roots, "absent", False
    if traced:
        return [], "absent", False

    def some(chosen: list[Rank]) -> list[Rank]:
        """What all ranks have in common singles out none."""
        return chosen if len(chosen) < len(stalled) else []

    if frozen := some([rank for rank in stalled if rank.condition in ("stopped", "silent")]):
        return frozen, "absent", True
    if not waits and (left := some([rank for rank in stalled if rank.condition != "exited"])):
        return left, "outlives", True
    outside = some([rank for rank in stalled if rank.rank not in waits])
    suspects = (
        some([rank for rank in outside or stalled if stalls.blocking_error(rank)])
        or some([rank for rank in stalled if rank.condition == "unresponsive"])
        or outside
        or stalls.minority(stalled, lambda rank: tuple(rank.stack.frames))
    )
    # Ranks that died of a timeout have said themselves that they were waiting.
    all_timed_out = bool(outside) and all(
        evidence.by_rank[number].ending == "timed_out" for number in waits
    )
    return suspects, "absent" if all_timed_out else "likely_absent", False
