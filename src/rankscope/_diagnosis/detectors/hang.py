"""Ranks wait, beyond the hang timeout, for one that does not come."""

from rankscope._base.text import rank_list
from rankscope._diagnosis import departures, stalls
from rankscope._diagnosis.absence import (
    Absence,
    awaits_answers,
    describe,
    find_absence,
    is_creating_group,
    unrecorded_backend,
)
from rankscope._diagnosis.wait_graph import WaitGraph
from rankscope._model.codec import replace
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Finding, Waits


def detect(evidence: Evidence) -> list[Finding]:
    known = next(iter(evidence.open("hang")), None)
    if evidence.final:
        return _at_the_end(evidence, known)
    timeout = evidence.hang_timeout
    if not timeout or not any(rank.idle_s >= timeout for rank in evidence.ranks):
        return []
    absence = find_absence(evidence, timeout)
    if absence is None or (known is None and awaits_answers(evidence, absence, timeout)):
        return []
    if not absence.waiters and all(map(_may_await_work, evidence.ranks)):
        return []
    if known and set(stalls.numbers(absence.suspects)) >= set(known.ranks) and known.ranks:
        return [known]
    return [_finding(evidence, absence)]


def _may_await_work(rank: Rank) -> bool:
    """A server or a rollout worker is idle while its trainers train. If it hangs, they do too."""
    return bool(rank.role) and not rank.steps and rank.condition == "running"


def _at_the_end(evidence: Evidence, known: Finding | None) -> list[Finding]:
    if all(rank.ending == "finished" for rank in evidence.ranks):
        return []
    found = known
    # A collective may give up before our own timeout does.
    gave_up = evidence.has_timed_out() or known
    if not (known and known.ranks) and gave_up and (absence := find_absence(evidence, 0)):
        found = _finding(evidence, absence)
        found = found if found.ranks or not known else known
    if found is None:
        return []
    # A rank that failed after waiting in a proven hang is a victim. Any other failure wins.
    failed = stalls.numbers(evidence.ended("failed"))
    if failed and not (known and found.certain and set(failed).isdisjoint(found.ranks)):
        return []
    silent = {rank for node in evidence.lost for rank in node.ranks}
    return [] if silent and (not found.certain or silent.issuperset(found.ranks)) else [found]


def _finding(evidence: Evidence, absence: Absence) -> Finding:
    suspects, ranks = absence.suspects, stalls.numbers(absence.suspects)
    stalled = stalls.no_progress(evidence, absence.idle_s)
    details = stalls.waits(evidence, ranks, absence.idle_s)
    waiting = stalls.who_waits(evidence, absence.waiters, ranks)
    if not suspects:
        return _without_suspect(evidence, absence, stalled, waiting, details)
    if all(rank.condition == "exited" for rank in suspects) and absence.waiters:
        return departures.blame(evidence, suspects, evidence.pick(absence.waiters), absence.idle_s)
    first, error = suspects[0], stalls.blocking_error(suspects[0])
    rivals = ranks[1:] if not error else [r.rank for r in suspects[1:] if stalls.blocking_error(r)]
    parts = [f"{first.name} {f'{error.words}, and ' if error else ''}{describe(absence, evidence)}"]
    parts += [*stalls.whereabouts(first), *waiting]
    parts += [f"{rank_list(rivals)} may equally be the cause"] if rivals else []
    if not absence.proven:
        reason = _lack_of_recorder(evidence) or "the flight recorder does not back it"
        parts.append(f"this verdict is weaker, as {reason}")
    detail = "; ".join(parts)
    kind, _, category, advice = error or ("hang", "", "unknown", _advice(absence))
    return Finding(
        kind,
        "error",
        f"{detail}; {stalled}" if error else f"{stalled}: {detail}",
        advice,
        category,
        [first.rank, *rivals],
        absence.proven and not rivals,
        replace(details, cause=kind, detail=detail),
        is_stall=True,
    )


def _lack_of_recorder(evidence: Evidence) -> str | None:
    backend = unrecorded_backend(evidence)
    return backend and f"the {backend} backend has no flight recorder that rankscope can read"


def _advice(absence: Absence) -> str:
    first = absence.suspects[0]
    if first.condition == "stopped":
        return "Send it SIGCONT, and find out who stopped it."
    if first.condition == "silent":
        return f"Check that host {first.host} is up, and can be reached."
    if absence.reason in ("gpu_behind", "gpu_not_there"):
        return "Its GPU is stuck, or has faulted. Look for Xid errors in that host's `dmesg`."
    if not first.stack.frames:
        return (
            f"Find what rank {first.rank} did instead. Look for work or a branch that only it has."
        )
    return f"Read the stack of rank {first.rank}. The other ranks are only waiting for it."


def _without_suspect(
    evidence: Evidence, absence: Absence, stalled: str, waiting: list[str], details: Waits
) -> Finding:
    waits = evidence.derive(WaitGraph).waits
    all_came = any(waits[each].awaited == [] for each in absence.waiters) and not evidence.unheard
    placed = next((rank for rank in evidence.by_rank.values() if rank.stack.place), None)
    parts = [f"{stalled}, and the evidence does not single out a rank", *waiting]
    parts += [f"rank {placed.rank} is at {placed.stack.place}"] if placed else []
    parts += filter(None, [_lack_of_recorder(evidence)])
    advice = "Compare the ranks' stacks, and look at what they all depend on."
    if any(map(is_creating_group, evidence.ranks)):
        advice = "Every rank must call new_group for every group, in the same order, member or not."
    elif all_came:
        parts.append("every member has entered it")
        advice = (
            "Suspect the network or a GPU. TORCH_NCCL_ENABLE_TIMING=1 lets a stuck GPU be named."
        )
    return Finding("hang", "error", "; ".join(parts), advice, details=details, is_stall=True)
