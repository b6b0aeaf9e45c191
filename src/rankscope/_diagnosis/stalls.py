"""What the findings about a stalled job share: their evidence, and their wording."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rankscope._base.text import plural, rank_list, seconds
from rankscope._diagnosis import errors, signatures
from rankscope._diagnosis.evidence import Evidence, Rank
from rankscope._diagnosis.finding import FaultCategory
from rankscope._diagnosis.wait_graph import (
    WaitGraph,
    describe_tensors,
    find_collective,
    groups_of,
    operation_name,
)

_MAX_GROUPS = 16
_MAX_WAITS_SAID = 4
_CONDITIONS = {
    "stopped": "is stopped by a signal",
    "unresponsive": "holds the GIL or is frozen",
    "exited": "has exited",
    "silent": "is on a node that has gone silent",
    "unobserved": "cannot be observed",
}


def classes(ranks: Iterable[Rank], key: Callable[[Rank], Any]) -> list[list[Rank]]:
    """Ranks that have the same key, smallest class first."""
    found: dict[Any, list[Rank]] = {}
    for rank in ranks:
        found.setdefault(key(rank), []).append(rank)
    return sorted(found.values(), key=len)


def minority(ranks: Iterable[Rank], key: Callable[[Rank], Any]) -> list[Rank]:
    found = classes(ranks, key)
    return found[0] if len(found) > 1 and len(found[0]) < len(found[1]) else []


def numbers(ranks: Iterable[Rank]) -> list[int]:
    return [rank.rank for rank in ranks]


def no_progress(evidence: Evidence, idle_s: float) -> str:
    unheard = f" (with no word from {plural(evidence.unheard, 'rank')})" if evidence.unheard else ""
    return f"no progress for {seconds(idle_s)}{unheard}" if idle_s >= 1 else f"no progress{unheard}"


def whereabouts(rank: Rank) -> list[str]:
    found = [f"it {_CONDITIONS[rank.condition]}"] if rank.condition in _CONDITIONS else []
    if rank.condition != "exited" and rank.stack.get("place"):
        found.append(f"it is at {rank.stack['place']}")
    return found + (rank.parts.get("shortages") or [])


def blocking_error(rank: Rank) -> tuple[str, str, FaultCategory, str] | None:
    """An error that explains why a rank is missing, as a kind, words, category and advice."""
    if (error := errors.own_error(rank.parts)) and (
        error["how"] != "handled" or error["interrupted"] or rank.condition == "exited"
    ):
        return "exception", f"raised {errors.describe(error)}", *errors.meaning(error)
    if died := errors.thread_error(rank.parts):
        words = f"lost its thread {died.get('thread', '')!r} to {errors.describe(died)}"
        return "hang", words, *errors.meaning(died)
    if error:
        return "hang", f"caught {errors.describe(error)}", *errors.meaning(error)
    printed = rank.parts.get("printed") or {}
    if (signature := signatures.strongest(list(printed))) and signature.role == "cause":
        return "hang", f"printed {printed[signature.name]!r}", signature.category, signature.advice
    return None


def _wait_classes(evidence: Evidence, waiters: Iterable[int]) -> list[list[Rank]]:
    waits = evidence.derive(WaitGraph).waits

    def key(rank: Rank) -> object:
        return waits[rank.rank].operation or _call_of(rank), waits[rank.rank].collective

    return classes(evidence.pick(sorted(set(waiters) & waits.keys())), key)[::-1]


def who_waits(
    evidence: Evidence, waiters: Iterable[int], first_for: Sequence[int] = ()
) -> list[str]:
    """A clause for each operation, those that wait directly for `first_for` first."""
    waits, direct = evidence.derive(WaitGraph).waits, set(first_for)
    found = _wait_classes(evidence, waiters)
    found.sort(
        key=lambda each: (direct.isdisjoint(waits[each[0].rank].awaited or ()), each[0].rank)
    )
    clauses = []
    for each in found[:_MAX_WAITS_SAID]:
        wait, verb = waits[each[0].rank], "waits" if len(each) == 1 else "wait"
        # Sibling groups of a mesh share a name, and differ in whom they wait for.
        is_indirect = wait.collective and wait.awaited and direct.isdisjoint(wait.awaited)
        whom = f" for {rank_list(list(wait.awaited or ()))}" if is_indirect else ""
        operation = wait.operation or _call_of(each[0])
        clauses.append(f"{rank_list(numbers(each))} {verb}{whom} in {operation}")
    if rest := sum(map(len, found[_MAX_WAITS_SAID:])):
        clauses.append(f"{rest:,} more wait in other operations")
    return clauses


def _call_of(rank: Rank) -> str:
    calls = [frame for frame in rank.stack.get("frames", ()) if "distributed_c10d.py" in frame]
    return calls[0].rpartition(" in ")[2] if calls else "a collective"


def _last_collective(graph: WaitGraph, rank: Rank) -> str:
    if rank.rank in graph.waits and graph.waits[rank.rank].operation:
        return graph.waits[rank.rank].operation
    last = (rank.parts.get("collectives") or {}).get("last")
    found = find_collective(rank, *last) if last else None
    return operation_name(groups_of(rank)[last[0]], found) if last and found else ""


def _stack_groups(evidence: Evidence, suspects: Sequence[int]) -> list[dict[str, Any]]:
    """Ranks with equal stacks, suspects first."""
    graph, accused = evidence.derive(WaitGraph), set(suspects)

    def key(rank: Rank) -> tuple[Any, ...]:
        frames = (*rank.stack.get("frames", ()), *(rank.parts.get("native_stack") or ()))
        return rank.condition, rank.rank in graph.waits, _last_collective(graph, rank), frames

    found = classes(evidence.by_rank.values(), key)
    found.sort(key=lambda each: (accused.isdisjoint(numbers(each)), -len(each)))
    return [
        {"ranks": rank_list(numbers(each), most=64), "condition": condition, "waiting": waiting}
        | {"last_collective": last, "stack": "\n".join(frames)}
        for each in found[:_MAX_GROUPS]
        for condition, waiting, last, frames in [key(each[0])]
    ]


def _wait_table(evidence: Evidence) -> list[dict[str, Any]]:
    waits, rows = evidence.derive(WaitGraph).waits, []
    for each in _wait_classes(evidence, waits)[:_MAX_GROUPS]:
        wait = waits[each[0].rank]
        own = find_collective(each[0], *wait.collective) if wait.collective else None
        rows.append(
            {
                "ranks": rank_list(numbers(each), most=64),
                "operation": wait.operation or _call_of(each[0]),
                "tensors": describe_tensors(own) if own else "",
                "place": (own and own["place"]) or each[0].stack.get("place", ""),
                "waits_for": rank_list(list(wait.awaited), most=64) if wait.awaited else "",
            }
        )
    return rows


def facts(evidence: Evidence, suspects: Sequence[int], idle_s: float | None) -> dict[str, Any]:
    """A finding's evidence. With `idle_s`, it says that the job has stalled."""
    found = {"waits": _wait_table(evidence), "stacks": _stack_groups(evidence, suspects)}
    return found if idle_s is None else found | {"idle_s": idle_s}
