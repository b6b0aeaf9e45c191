"""The process group could not form, as the ranks asked for another than was launched."""

from collections import Counter
from collections.abc import Sequence

from rankscope._base.text import plural, rank_list
from rankscope._diagnosis import errors, exits, stalls
from rankscope._model.evidence import Evidence, Rank
from rankscope._model.finding import Failure, Finding
from rankscope._model.parts.membership import Membership

_STUCK_S = 3.0
_JOIN_TIMEOUT = "rendezvous_timeout"
_ADVICE = (
    "Compare world_size with the ranks launched. Check that every node started, with the same "
    "address and port, and can reach that port."
)


def detect(evidence: Evidence) -> list[Finding]:
    members = evidence.having(Membership)
    if not members or any(rank.steps or rank.ending == "finished" for rank in evidence.ranks):
        return []
    idle_s = min(rank.idle_s for rank, _ in members)
    if evidence.final:
        if known := evidence.open("setup"):
            return known
        if not evidence.ended("failed", "lost_peer", "timed_out"):
            return []
    elif not evidence.hang_timeout or idle_s < _STUCK_S:
        return []
    is_late = evidence.final or idle_s >= evidence.hang_timeout
    found = _wrong_size(evidence, members, is_late) or _given_twice(evidence, members)
    if found is None and evidence.final:
        found = _all_gave_up(evidence, members)
    if found is None:
        return []
    details = Failure("setup") if evidence.final else stalls.waits(evidence, [], idle_s)
    is_proven = all(part.world_size for _, part in members)
    summary = f"the job could not form: {found[0]}"
    return [
        Finding(
            "setup",
            "error",
            summary,
            found[1],
            "code",
            [],
            is_proven,
            details,
            is_stall=not evidence.final,
        )
    ]


_Members = Sequence[tuple[Rank, Membership]]


def _wrong_size(evidence: Evidence, members: _Members, is_late: bool) -> tuple[str, str] | None:
    """Elsewhere than at torchrun's store, processes from another launch may be about to join."""
    launched = evidence.world_size
    wrong = [
        (rank, part.world_size)
        for rank, part in members
        if part.world_size not in (None, 1, launched)
        and (part.at_launchers_store or (is_late and not part.has_joined))
    ]
    if not wrong:
        return None
    size = wrong[0][1]
    askers = [rank.rank for rank, asked in wrong if asked == size]
    who = "every rank" if len(askers) == launched else rank_list(askers)
    words = f"{who} asked init_process_group for a world of {size}, and {launched} were launched"
    return words, "Leave out world_size and rank, so that they are taken from the launcher."


def _given_twice(evidence: Evidence, members: _Members) -> tuple[str, str] | None:
    size = evidence.world_size
    whole = [part for _, part in members if part.world_size == size and part.rank is not None]
    counts = Counter((part.address, part.rank) for part in whole)
    twice = sorted({rank for (_, rank), times in counts.items() if times > 1 and rank is not None})
    if not twice or (len(whole) < size and not evidence.final):
        return None
    verb = "was" if len(twice) == 1 else "were"
    words = f"{rank_list(twice)} {verb} passed to init_process_group by several processes"
    if len(whole) == size:
        words += f", and {rank_list(sorted(set(range(size)) - {p.rank for p in whole}))} by none"
    return words, "Pass RANK, which is unique in the job, and not LOCAL_RANK. Or leave it out."


def _has_timed_out(rank: Rank) -> bool:
    known = exits.signature_of(rank.exit) if rank.exit else None
    return rank.ending == "timed_out" or (known is not None and known.name == _JOIN_TIMEOUT)


def _all_gave_up(evidence: Evidence, members: _Members) -> tuple[str, str] | None:
    """Every rank that is known came to `init_process_group`, and waited there in vain."""
    joining = [rank for rank, part in members if not part.has_joined]
    timed_out = list(filter(_has_timed_out, joining))
    waited = {rank.rank for rank in joining if rank.ending != "failed" or _has_timed_out(rank)}
    waited |= {r.rank for r in evidence.ended("stopped") if _JOIN_TIMEOUT in r.printed}
    if len(waited) < len(evidence.ranks) or not (timed_out and (ended := timed_out[0].exit)):
        return None
    words = (
        f"{plural(len(waited), 'rank')} waited in init_process_group for a rank that never came "
        f"({errors.gist(ended.message)})"
    )
    return words, _ADVICE
