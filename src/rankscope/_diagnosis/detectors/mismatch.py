"""Members of a group made different calls as the same collective: extra, skipped, or unequal."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankscope._base.text import plural, rank_list
from rankscope._diagnosis import errors, exits, signatures, stalls
from rankscope._diagnosis.wait_graph import WaitGraph, describe_tensors, group_name
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding
from rankscope._model.parts.collectives import Collective, CollectiveId, Group

# The other collectives take tensors that differ from rank to rank by design.
_EQUAL_SIZES = ("allreduce", "broadcast", "allgather", "reduce")
_STUCK_S = 3.0


class _Call(NamedTuple):
    """One way in which a collective was called. None for ranks that died before they could say."""

    collective: Collective | None
    ranks: list[Rank]


class _Mismatch(NamedTuple):
    group: Group
    seq: int
    calls: list[_Call]


def _elements(collective: Collective) -> int:
    return sum(map(math.prod, collective.sizes))


def _form(collective: Collective) -> tuple[object, ...]:
    op = collective.op.replace("_", "")
    if "sparse" in op or not any(name in op for name in _EQUAL_SIZES):
        return (op,)
    return op, _elements(collective), *collective.dtypes


def _histories(evidence: Evidence, keys: set[str]) -> dict[str, list[tuple[Group, list[Rank]]]]:
    """Each group's distinct records, and who has them. Nearly all ranks share one."""
    found: dict[str, list[tuple[Group, list[Rank]]]] = {}
    for rank in evidence.by_rank.values():
        for key, group in rank.collectives.groups.items():
            if key in keys:
                known = found.setdefault(key, [])
                same = (ranks for other, ranks in known[-4:] if other.recent == group.recent)
                if (ranks := next(same, None)) is None:
                    known.append((group, [rank]))
                else:
                    ranks.append(rank)
    return found


def _calls_by_seq(histories: list[tuple[Group, list[Rank]]]) -> dict[int, list[_Call]]:
    found: dict[int, dict[object, _Call]] = {}
    for group, ranks in histories:
        for seq, collective in {each.seq: each for each in group.recent}.items():
            calls = found.setdefault(seq, {})
            calls.setdefault(_form(collective), _Call(collective, [])).ranks.extend(ranks)
    return {seq: list(found[seq].values()) for seq in sorted(found)}


def _aborted_on_size(rank: Rank) -> bool:
    signature = exits.signature_of(rank.exit) if rank.exit and rank.ending == "failed" else None
    return signature is signatures.BY_NAME["gloo_sizes"]


def _find(evidence: Evidence) -> _Mismatch | None:
    waits, ranks = evidence.derive(WaitGraph).waits, evidence.by_rank
    patience = 0 if evidence.final else _STUCK_S
    # An old mismatch may have done no harm. Report only one at which a rank is stuck or failed.
    current = {
        w.collective for n, w in waits.items() if w.collective and ranks[n].idle_s >= patience
    }
    aborted = [rank for rank in ranks.values() if _aborted_on_size(rank)]
    for rank in ranks.values() if evidence.final else ():
        if (aborted or rank.ending == "failed") and (last := _last(rank)):
            current |= {CollectiveId(last.group, last.seq - back) for back in range(3)}
    fallback = None
    for key, histories in _histories(evidence, {key for key, _ in current}).items():
        group, by_seq = histories[0][0], _calls_by_seq(histories)
        lost = [rank for rank in aborted if rank.rank in group.members]
        differing = [seq for seq, calls in by_seq.items() if len(calls) > 1]
        if any((key, seq) in current for seq in differing):
            calls = by_seq[differing[0]]
            # gloo aborts the rank that is sent more than it expects.
            smallest = min(
                calls, key=lambda call: _elements(call.collective) if call.collective else 0
            )
            heard = {rank.rank for call in calls for rank in call.ranks}
            smallest.ranks.extend(rank for rank in lost if rank.rank not in heard)
            return _Mismatch(group, differing[0], calls)
        ends = [
            last.seq for _, rs in histories for r in rs if (last := _last(r)) and last.group == key
        ]
        if lost and ends and min(ends) in by_seq:
            [call] = by_seq[min(ends)][:1]
            survivors = _Call(call.collective, [rank for rank in call.ranks if rank not in lost])
            if survivors.ranks:
                fallback = _Mismatch(group, min(ends), [survivors, _Call(None, lost)])
    return fallback


def _last(rank: Rank) -> CollectiveId | None:
    return rank.collectives.oldest or rank.collectives.last


def _odd_call(mismatch: _Mismatch) -> tuple[_Call | None, bool]:
    """The call that is out of line, and whether that is more than a good guess."""
    calls = sorted(mismatch.calls, key=lambda call: len(call.ranks))
    size = len(mismatch.group.members) or math.inf
    if _is_race(mismatch):
        return None, False
    failing = [c for c in calls if all(_raised(rank) for rank in c.ranks)]
    if len(failing) == 1 and (len(failing[0].ranks) <= size / 2):
        return failing[0], True
    if len(calls) == 2 and len(calls[0].ranks) < len(calls[1].ranks):
        return calls[0], len(calls[1].ranks) > size / 2 and calls[1].collective is not None
    if len(calls) > 2 and len(calls[-1].ranks) > size / 2:
        return calls[0], False
    known = [(call, call.collective) for call in calls if call.collective]
    if len(known) == len(calls) == 2 and not _differs_in_size_alone(known[0][1], known[1][1]):
        odd = [call for call, collective in known if collective.usual is False]
        if len(odd) == 2:  # Both broke their usual order. A barrier is where ranks tend to wait.
            odd = [call for call, collective in known if "barrier" not in collective.op]
        if len(odd) == 1:
            return odd[0], False
    return None, False


def _is_race(mismatch: _Mismatch) -> bool:
    """Two threads share the group, so which comes first on a rank is chance."""
    return len({call.collective.in_thread for call in mismatch.calls if call.collective}) > 1


def _raised(rank: Rank) -> bool:
    error = errors.own_error(rank)
    return error is not None and (error.how == "in_flight" or error.interrupted)


def _differs_in_size_alone(one: Collective, other: Collective) -> bool:
    return (one.op, one.place) == (other.op, other.place)


def _say(call: _Call) -> str:
    if not (collective := call.collective):
        return "a smaller tensor, on which gloo aborted"
    tensors = f" on {describe_tensors(collective)}" if collective.sizes else ""
    return f"{collective.op}{tensors}{f' at {_place(call)}' if _place(call) else ''}"


def _place(call: _Call) -> str:
    return (call.collective and call.collective.place) or call.ranks[0].stack.place


def _describe(mismatch: _Mismatch, odd: _Call | None) -> tuple[str, str]:
    """What happened, and what to do."""
    which = f"collective #{mismatch.seq}{group_name(mismatch.group)}"
    rest = sorted((c for c in mismatch.calls if c is not odd), key=lambda c: -len(c.ranks))[:3]
    others = "; ".join(f"{rank_list(stalls.numbers(c.ranks))} called {_say(c)}" for c in rest)
    equal_calls = "Every rank of a group must call the same collectives, in the same order."
    equal_sizes = "Ranks must give it equal sizes and types. Pad, or exchange the sizes first."
    first, second = (odd or rest[-1]).collective, rest[0].collective
    is_size = first is None or second is None or _differs_in_size_alone(first, second)
    if _is_race(mismatch):
        advice = "Give the background thread a process group of its own."
        return f"two threads race for {which}: {others}", advice
    if odd is None:
        return f"the ranks disagree on {which}: {others}", equal_sizes if is_size else equal_calls
    who = odd.ranks[0].name if len(odd.ranks) == 1 else rank_list(stalls.numbers(odd.ranks))
    if first is None or second is None or is_size:
        gave = f"{plural(_elements(first), 'element')} to {_say(odd)}" if first else _say(odd)
        return f"unequal tensors in {which}: {who} gave {gave}; {others}", equal_sizes
    if first.first_time and "barrier" not in first.op:
        return f"{who} entered {which} alone, with {_say(odd)}; {others}", equal_calls
    before = next((each for each in mismatch.group.recent if each.seq == mismatch.seq - 1), None)
    repeats = before is not None and _differs_in_size_alone(before, first)
    if first.usual and (repeats or not second.usual):
        return f"{who} made one more {_say(odd)} than the rest, as {which}; {others}", equal_calls
    return f"{who} seems to have skipped {which}, and went on to {_say(odd)}; {others}", equal_calls


def detect(evidence: Evidence) -> list[Finding]:
    known = next(iter(evidence.open("mismatch")), None)
    if all(rank.ending == "finished" for rank in evidence.ranks):
        return []
    if known and known.ranks and evidence.final:
        return [known]
    if not (evidence.final or evidence.hang_timeout) or (mismatch := _find(evidence)) is None:
        return [known] if known and evidence.final else []
    heard = sum(len(call.ranks) for call in mismatch.calls)
    idle = max(rank.idle_s for call in mismatch.calls for rank in call.ranks)
    if not evidence.final and heard < len(mismatch.group.members) and idle < 3 * _STUCK_S:
        return []  # The other members' dumps may be about to arrive.
    odd, certain = _odd_call(mismatch)
    culprits: Sequence[Rank] = odd.ranks if odd else ()
    ranks = stalls.numbers(culprits)
    if known and list(known.ranks) == ranks:
        return [known]
    involved = {rank.rank for call in mismatch.calls for rank in call.ranks}
    crashed = [rank for rank in evidence.ended("failed") if not _aborted_on_size(rank)]
    if any(rank.rank in ranks or rank.rank not in involved or not odd for rank in crashed):
        return []  # The crash is the cause: the rank's clean-up did not match, or it never came.
    summary, advice = _describe(mismatch, odd)
    stalled = not evidence.final or bool(evidence.ended("timed_out"))
    details = stalls.waits(evidence, ranks, idle if stalled else None)
    certain &= len(ranks) == 1
    if culprits and _raised(culprits[0]) and (error := errors.own_error(culprits[0])):
        assert odd
        waiting = "; ".join(stalls.who_waits(evidence, involved - set(ranks)))
        summary = (
            f"{culprits[0].name} raised {errors.describe(error)}, and is stuck in its clean-up, "
            f"in {_say(odd)}{'; ' if waiting else ''}{waiting}"
        )
        category, advice = errors.meaning(error)
        details = replace(details, cause="exception", detail=errors.detail(error))
        return [
            Finding(
                "exception",
                "error",
                summary,
                advice,
                category,
                ranks,
                certain,
                details,
                is_stall=stalled,
            )
        ]
    details = replace(details, cause="hang" if stalled else "collective_mismatch", detail=summary)
    return [
        Finding(
            "collective_mismatch",
            "error",
            summary,
            advice,
            "code",
            ranks,
            certain,
            details,
            is_stall=stalled,
        )
    ]
