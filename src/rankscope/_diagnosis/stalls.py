"""What the findings about a stalled job share: their evidence, and their wording."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from rankscope._base.text import plural, rank_list, rank_ranges, seconds
from rankscope._diagnosis import errors, signatures
from rankscope._diagnosis.wait_graph import (
    WaitGraph,
    describe_tensors,
    operation_name,
)
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import FaultCategory, StackRow, WaitRow, Waits

_MAX_GROUPS = 16
_MAX_RANGES = 64
_MAX_WAITS_SAID = 4
_CONDITIONS = {
    "stopped": "is stopped by a signal",
    "unresponsive": "holds the GIL or is frozen",
    "exited": "has exited",
    "silent": "is on a node that has gone silent",
    "unobserved": "cannot be observed",
}


def classes(ranks: Iterable[Rank], key: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    """Ranks that have the same key, smallest class first."""
    found: dict[Hashable, list[Rank]] = {}
    for rank in ranks:
        found.setdefault(key(rank), []).append(rank)
    return sorted(found.values(), key=len)


def minority(ranks: Iterable[Rank], key: Callable[[Rank], Hashable]) -> list[Rank]:
    found = classes(ranks, key)
    return found[0] if len(found) > 1 and len(found[0]) < len(found[1]) else []


def numbers(ranks: Iterable[Rank]) -> list[int]:
    return [rank.rank for rank in ranks]


def no_progress(evidence: Evidence, idle_s: float) -> str:
    unheard = f" (with no word from {plural(evidence.unheard, 'rank')})" if evidence.unheard else ""
    return f"no progress for {seconds(idle_s)}{unheard}" if idle_s >= 1 else f"no progress{unheard}"


def whereabouts(rank: Rank) -> list[str]:
    found = [f"it {_CONDITIONS[rank.condition]}"] if rank.condition in _CONDITIONS else []
    if rank.condition != "exited" and rank.stack.place:
        found.append(f"it is at {rank.stack.place}")
    return found + rank.shortages


class BlockingError(NamedTuple):
    kind: str
    """That of the finding which it leads to."""
    words: str
    category: FaultCategory
    advice: str


def blocking_error(rank: Rank) -> BlockingError | None:
    """An error that explains why a rank is missing."""
    if (error := errors.own_error(rank)) and (
        error.how != "handled" or error.interrupted or rank.condition == "exited"
    ):
        return BlockingError(
            "exception", f"raised {errors.describe(error)}", *errors.meaning(error)
        )
    if died := errors.thread_error(rank):
        words = f"lost its thread {died.thread!r} to {errors.describe(died)}"
        return BlockingError("hang", words, *errors.meaning(died))
    if error:
        return BlockingError("hang", f"caught {errors.describe(error)}", *errors.meaning(error))
    printed = rank.printed
    if (signature := signatures.strongest(list(printed))) and signature.role == "cause":
        return BlockingError(
            "hang", f"printed {printed[signature.name]!r}", signature.category, signature.advice
        )
    return None


def _wait_classes(evidence: Evidence, waiters: Iterable[int]) -> list[list[Rank]]:
    by_rank = evidence.derive(WaitGraph).waits

    def key(rank: Rank) -> Hashable:
        return by_rank[rank.rank].operation or _call_of(rank), by_rank[rank.rank].collective

    return classes(evidence.pick(sorted(set(waiters) & by_rank.keys())), key)[::-1]


def who_waits(
    evidence: Evidence, waiters: Iterable[int], first_for: Sequence[int] = ()
) -> list[str]:
    """A clause for each operation. Those that wait directly for `first_for` come first."""
    by_rank, direct = evidence.derive(WaitGraph).waits, set(first_for)
    found = _wait_classes(evidence, waiters)
    found.sort(
        key=lambda each: (direct.isdisjoint(by_rank[each[0].rank].awaited or ()), each[0].rank)
    )
    clauses = []
    for each in found[:_MAX_WAITS_SAID]:
        wait, verb = by_rank[each[0].rank], "waits" if len(each) == 1 else "wait"
        # Sibling groups of a mesh share a name, and differ in whom they wait for.
        is_indirect = wait.collective and wait.awaited and direct.isdisjoint(wait.awaited)
        whom = f" for {rank_list(list(wait.awaited or ()))}" if is_indirect else ""
        operation = wait.operation or _call_of(each[0])
        clauses.append(f"{rank_list(numbers(each))} {verb}{whom} in {operation}")
    if rest := sum(map(len, found[_MAX_WAITS_SAID:])):
        clauses.append(f"{rest:,} more wait in other operations")
    return clauses


def _call_of(rank: Rank) -> str:
    calls = [frame for frame in rank.stack.frames if "distributed_c10d.py" in frame]
    return calls[0].rpartition(" in ")[2] if calls else "a collective"


def _last_collective(graph: WaitGraph, rank: Rank) -> str:
    if rank.rank in graph.waits and graph.waits[rank.rank].operation:
        return graph.waits[rank.rank].operation
    found = rank.collectives.find(last := rank.collectives.last)
    return operation_name(rank.collectives.groups[last.group], found) if last and found else ""


def _listed(ranks: Sequence[Rank]) -> tuple[str, list[tuple[int, int]]]:
    return rank_list(numbers(ranks), _MAX_RANGES), rank_ranges(numbers(ranks))[:_MAX_RANGES]


def _stack_rows(evidence: Evidence, suspects: Sequence[int]) -> list[StackRow]:
    """Ranks with equal stacks, suspects first."""
    graph, accused = evidence.derive(WaitGraph), set(suspects)

    def state(rank: Rank) -> tuple[str, bool, str, str]:
        stack = "\n".join([*rank.stack.frames, *(rank.native_stack or ())])
        return rank.condition, rank.rank in graph.waits, _last_collective(graph, rank), stack

    found = classes(evidence.by_rank.values(), state)
    found.sort(key=lambda each: (accused.isdisjoint(numbers(each)), -len(each)))
    return [
        StackRow(*_listed(each), condition, is_waiting, last, stack)
        for each in found[:_MAX_GROUPS]
        for condition, is_waiting, last, stack in [state(each[0])]
    ]


def _wait_rows(evidence: Evidence) -> list[WaitRow]:
    graph, rows = evidence.derive(WaitGraph), []
    for each in _wait_classes(evidence, graph.waits)[:_MAX_GROUPS]:
        wait = graph.waits[each[0].rank]
        own = each[0].collectives.find(wait.collective)
        row = WaitRow(
            *_listed(each),
            operation=wait.operation or _call_of(each[0]),
            tensors=describe_tensors(own) if own else "",
            place=(own and own.place) or each[0].stack.place,
            waits_for=rank_list(list(wait.awaited), _MAX_RANGES) if wait.awaited else "",
        )
        rows.append(row)
    return rows


def waits(evidence: Evidence, suspects: Sequence[int], idle_s: float | None) -> Waits:
    """Who waits for whom, and where each rank is."""
    return Waits(waits=_wait_rows(evidence), stacks=_stack_rows(evidence, suspects), idle_s=idle_s)
